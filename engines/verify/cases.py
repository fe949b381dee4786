"""The cases of a verification, planned and packed by the bundle's own runtime, and what they leave out."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from s1rt.engines.verify.run import GraphOutputs, graphs_of, run_on_cpu
from s1rt.runtime.backends.contract import Backend
from s1rt.runtime.backends.ort.cpu import CpuBackend
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.bundle.manifest import Graph, Manifest
from s1rt.runtime.errors import RequestError
from s1rt.runtime.execution.packing import Piece, Size, TrimmedBlock, split, trimmed_blocks
from s1rt.runtime.execution.passes import Pass
from s1rt.runtime.families.registry import family_named
from s1rt.runtime.files.text import Json
from s1rt.runtime.plan import Image, Plan, Planner, SpanDecision, Tree
from s1rt.scoring.arrays import Floats, Ints
from s1rt.store.frozen.format import (
    FINAL,
    Frozen,
    FrozenCase,
    Recording,
    block_starts,
    sample_tokens,
    token_ids_of,
)
from s1rt.store.frozen.gates import ROTARY


class MismatchError(Exception):
    """The runtime plans a case differently from how it was frozen."""


@dataclass(frozen=True, eq=False)
class PlannedCase:
    """A frozen case, with the plan that the bundle makes of its request."""

    frozen: FrozenCase
    plan: Plan
    trees: Sequence[Tree]
    """The plan's trees, with frozen image features in place of the encoder if the case has them."""

    @classmethod
    def of(cls, case: FrozenCase, planner: Planner, manifest: Manifest) -> "PlannedCase":
        """Plan a case, or raise `MismatchError` if the plan does not fit what was frozen."""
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
        planned = cls(case, plan, trees)
        if absent := {block.head for block in planned.blocks} - {graph.name for graph in manifest.graphs}:
            raise MismatchError(f"{case.name} needs the graph {min(absent)}, which the bundle lacks.")
        for block in planned.blocks:
            if not np.isfinite(case.logits[block.index]).all():
                raise MismatchError(f"In {planned.label(block)}, the frozen logits are not finite.")
        try:
            plan.respond(case.logits)
        except (ValueError, IndexError) as error:
            raise MismatchError(f"In {case.name}, the frozen logits have the wrong shape.") from error
        return planned

    @property
    def name(self) -> str:
        return self.frozen.name

    @property
    def blocks(self) -> list[TrimmedBlock]:
        return [block for _, blocks in trimmed_blocks(self.trees) for block in blocks]

    def label(self, trimmed: TrimmedBlock) -> str:
        return f"{self.name}, block {trimmed.block.name}"


@dataclass(frozen=True, eq=False)
class PackedCase:
    """The passes that run one case alone on a backend, one for each piece. It finds tokens in their outputs.

    Tokens have the numbers that frozen tensors give them. The last stage puts out only the rows that a head
    reads, so `head_rows_only` is true for it.
    """

    planned: PlannedCase
    pieces: Sequence[Piece]
    passes: Sequence[Pass]

    @classmethod
    def of(cls, case: PlannedCase, manifest: Manifest, backend: Backend) -> "PackedCase":
        pieces = split(case.trees, Size.capacity(backend.limits))
        return cls(case, pieces, [Pass([piece], manifest, graphs_of(backend)) for piece in pieces])

    def tokens(self, head_rows_only: bool) -> Ints:
        """List the tokens that have a row in a graph's output."""
        return np.unique(np.concatenate(self._tokens_by_pass(head_rows_only)))

    def rows(
        self, outputs: GraphOutputs, graph: str, tokens: Ints | None, head_rows_only: bool
    ) -> Floats | None:
        """Gather a graph's rows for those of `tokens` that it computed. None takes an encoder's every row."""
        own = [outputs.by_pass[packed] for packed in self.passes]
        if tokens is None:
            by_tree = {p.tree: out[graph] for p, out in zip(self.pieces, own, strict=True) if graph in out}
            return np.concatenate(list(by_tree.values())) if by_tree else None
        numbers, first = np.unique(np.concatenate(self._tokens_by_pass(head_rows_only)), return_index=True)
        values = np.concatenate([tensors[graph] for tensors in own])
        return values[first[np.searchsorted(numbers, tokens[np.isin(tokens, numbers)])]]

    def frozen_rows(self, last_stage: str) -> dict[Pass, Floats]:
        """Arrange the last stage's frozen rows as that stage would put them out in each pass."""
        recording = self.planned.frozen.recordings[last_stage]
        values, tokens, rows = recording.values, recording.tokens, {}
        for packed, numbers in zip(self.passes, self._tokens_by_pass(head_rows_only=True), strict=True):
            if tokens is None or len(tokens) != len(values) or not np.isin(numbers, tokens).all():
                raise MismatchError(f"In {self.planned.name}, a head reads tokens that are not frozen.")
            rows[packed] = values[np.searchsorted(tokens, numbers)]
        return rows

    def logits(self, outputs: GraphOutputs) -> list[Floats]:
        return [logits for packed in self.passes for logits in outputs.logits(packed)]

    def _tokens_by_pass(self, head_rows_only: bool) -> list[Ints]:
        starts, by_pass = block_starts(self.planned.trees), []
        for piece, packed in zip(self.pieces, self.passes, strict=True):
            runs = [(starts[piece.blocks[0].index][0], len(piece.tree.prefix))]
            runs += [(starts[block.index][1], len(block.ids)) for block in piece.blocks]
            numbers = np.concatenate(
                [np.arange(first, first + count, dtype=np.int32) for first, count in runs]
            )
            by_pass.append(numbers[packed.read_rows] if head_rows_only else numbers)
        return by_pass


def plan_cases(
    frozen: Iterable[FrozenCase], planner: Planner, manifest: Manifest
) -> tuple[list[PlannedCase], list[str]]:
    """Plan the cases that can be planned, and say why each of the others cannot."""
    cases, faults = [], []
    for case in frozen:
        recordings = {
            manifest.last_stage if name == FINAL else name: each for name, each in case.recordings.items()
        }
        try:
            cases.append(PlannedCase.of(replace(case, recordings=recordings), planner, manifest))
        except MismatchError as error:
            faults.append(str(error))
    return cases, faults


def fits(case: PlannedCase, backend: Backend) -> bool:
    """Say whether each block of a case fits the backend's largest pass."""
    try:
        split(case.trees, Size.capacity(backend.limits))
    except RequestError:
        return False
    return True


def recorded_columns(graph: Graph, manifest: Manifest) -> dict[str, slice]:
    """Name the parts of a graph's first output that are recorded.

    The rotary columns are recorded only at the input graph, since the stages pass them on unchanged.
    """
    width = manifest.backbone.hidden_size
    if graph.role in ("split", "mixer"):
        return {graph.stage: slice(width)} if graph.stage else {}
    has_rotary = graph.role == "input" and next(iter(graph.variants.values())).outputs[0].shape[1] != width
    return {graph.name: slice(width)} | ({ROTARY: slice(width, None)} if has_rotary else {})


def shared_groups(cases: Sequence[PackedCase], capacity: Size) -> list[list[Piece]]:
    """Group the cases' pieces, two or more to a pass.

    A piece that fits beside no other gets a copy of itself as its neighbour. The copy has no image, since a
    pass holds only one.
    """
    groups: list[list[Piece]] = []
    for piece in (piece for case in cases for piece in case.pieces):
        fitting = (group for group in groups if sum((p.size for p in group), piece.size).within(capacity))
        if (group := next(fitting, None)) is None:
            groups.append([piece])
        else:
            group.append(piece)
    for group in (group for group in groups if len(group) == 1):
        (alone,) = group
        neighbour = Piece(replace(alone.tree, image=None), alone.blocks, replace(alone.size, images=0))
        if (neighbour.size + alone.size).within(capacity):
            group.insert(0, neighbour)
    return [group for group in groups if len(group) > 1]


def unfrozen_audit_requests(bundle: Bundle, planner: Planner, frozen: Frozen) -> dict[str, Json]:
    """Find the requests that an audit adds to the standard ones, and that were not frozen."""
    samples = family_named(bundle.manifest.family).samples
    standard, known = samples("standard", planner), [case.request for case in frozen.cases]
    audit = samples("audit", planner)
    return {name: body for name, body in audit.items() if name not in standard and body not in known}


def cases_from_cpu_graphs(
    bundle: Bundle, planner: Planner, requests: Mapping[str, Json]
) -> list[PlannedCase]:
    """Make cases of requests that were not frozen, with the CPU graphs standing in for the reference.

    The CPU graphs have their own forms of the delta rule, the convolution and attention, and
    those are what chunk edges and long passes put to the test.
    """
    manifest = bundle.manifest
    with contextlib.closing(CpuBackend(bundle)) as backend:
        recordings: dict[PackedCase, list[tuple[str, Recording]]] = {}
        for name, request in requests.items():
            plan = planner.plan(request)
            blank = FrozenCase(name, request, None, token_ids_of(plan.trees), {}, [])
            recordings[PackedCase.of(PlannedCase(blank, plan, plan.trees), manifest, backend)] = []

        outputs = GraphOutputs.at_start(packed for case in recordings for packed in case.passes)
        for graph in manifest.graphs:
            outputs = run_on_cpu(bundle, backend, [graph], outputs)
            for case, own in recordings.items() if graph.role != "head" else ():
                own += _record(case, outputs, graph, manifest, len(requests))
    return [
        replace(
            case.planned,
            frozen=replace(case.planned.frozen, recordings=dict(own), logits=case.logits(outputs)),
        )
        for case, own in recordings.items()
    ]


def _record(
    case: PackedCase, outputs: GraphOutputs, graph: Graph, manifest: Manifest, case_count: int
) -> Iterator[tuple[str, Recording]]:
    head_rows_only = graph.name == manifest.last_stage
    tokens = None if graph.role == "encoder" else sample_tokens(case.tokens(head_rows_only), case_count)
    if (rows := case.rows(outputs, graph.name, tokens, head_rows_only)) is not None:
        for name, columns in recorded_columns(graph, manifest).items():
            yield name, Recording(rows[:, columns], tokens)


def missing_recordings(cases: Sequence[PlannedCase], frozen: Frozen, manifest: Manifest) -> Iterator[str]:
    """Find recordings of outputs that the bundle lacks, and in our own format, outputs with no recording."""
    if not cases:
        yield "There is no case to check."
    for case in cases:
        has_image = any(tree.image for tree in case.trees)
        graphs = [g for g in manifest.graphs if g.role != "head" and (has_image or g.role != "encoder")]
        expected = {name for graph in graphs for name in recorded_columns(graph, manifest)}
        recorded = case.frozen.recordings.keys()
        for name in sorted(recorded - expected):
            yield f"In {case.name}, {name} is frozen, but the bundle has no such output."
        for name in sorted(expected - recorded) if frozen.gates else ():
            yield f"In {case.name}, {name} is not frozen."


def blind_spots(cases: Sequence[PlannedCase], manifest: Manifest) -> Iterator[str]:
    """Say what a pass on these cases does not show."""
    reached = {block.head for case in cases for block in case.blocks}
    if idle := [
        graph.name for graph in manifest.graphs if graph.role == "head" and graph.name not in reached
    ]:
        yield f"No case reaches {' or '.join(idle)}, so nothing was checked there."
    decisions = (decision for case in cases for decision in case.plan.decisions(case.frozen.logits))
    spans = [decision for decision in decisions if isinstance(decision, SpanDecision)]
    if not spans:
        return
    if not any(decision.spans for decision in spans):
        yield "No case has a positive span, so span decoding was not checked."
    elif not any(decision.windowed for decision in spans):
        yield (
            "No frozen case has windows, so their merging was not checked. "
            "`s1rt freeze --mode audit` adds one."
        )
    elif not any(decision.spans for decision in spans if decision.windowed):
        yield "No windowed case has a positive span, so the merging of windows was not checked."
