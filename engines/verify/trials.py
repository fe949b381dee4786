"""Has the bundle's own runtime plan and pack the frozen cases, and finds their tokens in the passes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from s1rt.export.frozen.format import FrozenCase, Recording, first_tokens, token_ids_of
from s1rt.export.frozen.gates import ROTARY
from s1rt.runtime.bundle.manifest import Graph, GraphFile, Manifest
from s1rt.runtime.errors import RequestError
from s1rt.runtime.execution.packing import Piece, Size, TrimmedBlock, branches_of, split
from s1rt.runtime.execution.passes import Pass
from s1rt.runtime.plan import Image, Plan, Planner, Tree
from s1rt.scoring.arrays import Floats, Ints


class MismatchError(Exception):
    """The runtime makes something else of a case than what was frozen."""


def columns_of(graph: Graph, manifest: Manifest) -> dict[str, slice]:
    """The parts of a graph's output that are recorded. Stages pass the input graph's rotary columns on."""
    width = manifest.backbone.hidden_size
    return {graph.name: slice(width)} | ({ROTARY: slice(width, None)} if graph.role == "input" else {})


@dataclass(frozen=True, eq=False)
class Trial:
    case: FrozenCase
    plan: Plan
    trees: Sequence[Tree]

    @classmethod
    def of(cls, case: FrozenCase, planner: Planner, manifest: Manifest) -> "Trial":
        try:
            plan = planner.plan(case.request)
        except RequestError as error:
            raise MismatchError(f"The bundle refuses the request of {case.name}: {error}") from error
        blocks, ids = sum(len(tree.blocks) for tree in plan.trees), token_ids_of(plan.trees)
        if blocks != len(case.logits):
            raise MismatchError(f"In {case.name}, {len(case.logits)} blocks are frozen, but {blocks} run.")
        if not np.array_equal(ids, case.token_ids):
            raise MismatchError(
                f"In {case.name}, its {len(ids)} tokens are not the {len(case.token_ids)} frozen ones."
            )
        trees = [
            replace(tree, image=Image(tree.image.tokens, case.features))
            if tree.image and case.features is not None
            else tree
            for tree in plan.trees
        ]
        trial = cls(case, plan, trees)
        if absent := {branch.head for branch in trial.branches} - {graph.name for graph in manifest.graphs}:
            raise MismatchError(f"{case.name} needs the graph {min(absent)}, which the bundle lacks.")
        for branch in trial.branches:
            if not np.isfinite(case.logits[branch.index]).all():
                raise MismatchError(f"In {trial.label(branch)}, the frozen logits are not finite.")
        try:
            plan.respond(case.logits)
        except (ValueError, IndexError) as error:
            raise MismatchError(f"In {case.name}, the frozen logits have the wrong shape.") from error
        return trial

    @property
    def branches(self) -> list[TrimmedBlock]:
        return [branch for _, branches in branches_of(self.trees) for branch in branches]

    def label(self, branch: TrimmedBlock) -> str:
        return f"{self.case.name}, block {branch.block.name}"


class Replay:
    """The passes that run one trial alone, and what they have put out so far."""

    def __init__(
        self, trial: Trial, capacity: Size, manifest: Manifest, graphs: Mapping[str, GraphFile]
    ) -> None:
        self.trial = trial
        self.pieces = split(trial.trees, capacity)
        self.passes: dict[Pass, dict[str, Floats]] = {Pass([p], manifest, graphs): {} for p in self.pieces}

    def tokens(self, read_only: bool) -> Ints:
        """The numbers of the tokens that are computed, or of those that a head reads."""
        return np.unique(np.concatenate([numbers for _, numbers in self._numbered(read_only)]))

    def rows(self, graph: str, tokens: Ints | None, read_only: bool) -> Floats | None:
        """A graph's output for those of `tokens` that it computed. With None, an encoder's whole output."""
        if tokens is None:
            by_tree = {
                p.tree: out[graph]
                for p, out in zip(self.pieces, self.passes.values(), strict=True)
                if graph in out
            }
            return np.concatenate(list(by_tree.values())) if by_tree else None
        numbered = list(self._numbered(read_only))
        numbers, first = np.unique(np.concatenate([numbers for _, numbers in numbered]), return_index=True)
        values = np.concatenate([self.passes[packed][graph] for packed, _ in numbered])
        return values[first[np.searchsorted(numbers, tokens[np.isin(tokens, numbers)])]]

    def supply(self, graph: str, recording: Recording) -> None:
        """Let frozen rows stand in for the last stage's output."""
        values, tokens = recording.values, recording.tokens
        for packed, numbers in self._numbered(read_only=True):
            if tokens is None or len(tokens) != len(values) or not np.isin(numbers, tokens).all():
                raise MismatchError(f"In {self.trial.case.name}, a head reads tokens that are not frozen.")
            self.passes[packed][graph] = values[np.searchsorted(tokens, numbers)]

    def logits(self) -> list[Floats]:
        return [logits for packed, outputs in self.passes.items() for _, logits in packed.logits(outputs)]

    def _numbered(self, read_only: bool) -> Iterator[tuple[Pass, Ints]]:
        firsts = first_tokens(self.trial.trees)
        for piece, packed in zip(self.pieces, self.passes, strict=True):
            runs = [(firsts[piece.branches[0].index][0], len(piece.tree.prefix))]
            runs += [(firsts[branch.index][1], len(branch.ids)) for branch in piece.branches]
            numbers = np.concatenate(
                [np.arange(first, first + count, dtype=np.int32) for first, count in runs]
            )
            yield packed, numbers[packed.read_rows] if read_only else numbers


def passes_of(replays: Iterable[Replay]) -> dict[Pass, dict[str, Floats]]:
    return {packed: outputs for replay in replays for packed, outputs in replay.passes.items()}


def shared_passes(replays: Sequence[Replay], capacity: Size) -> list[list[Piece]]:
    """Groups of two or more pieces. A piece that can share with no other is paired with its own text."""
    groups: list[list[Piece]] = []
    for piece in (piece for replay in replays for piece in replay.pieces):
        fitting = (group for group in groups if sum((p.size for p in group), piece.size).within(capacity))
        if (group := next(fitting, None)) is None:
            groups.append([piece])
        else:
            group.append(piece)
    for group in (group for group in groups if len(group) == 1):
        (alone,) = group
        neighbour = Piece(replace(alone.tree, image=None), alone.branches, replace(alone.size, images=0))
        if (neighbour.size + alone.size).within(capacity):
            group.insert(0, neighbour)
    return [group for group in groups if len(group) > 1]
