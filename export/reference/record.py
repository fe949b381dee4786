"""Turns a run of the reference into frozen cases."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from s1rt.export.families.contract import ExportableModel
from s1rt.export.reference.drift import gates_for_traffic, gates_from
from s1rt.export.reference.run import ReferenceRun, States, TokenPath, paths_of
from s1rt.runtime.errors import CheckpointError
from s1rt.runtime.files.text import Json
from s1rt.runtime.plan import Plan
from s1rt.runtime.progress import Timeline
from s1rt.scoring.arrays import Floats, Ints
from s1rt.store.frozen.format import FrozenCase, Recording, block_starts, sample_tokens, token_ids_of
from s1rt.store.frozen.gates import ROTARY, Drift, Gates, error_scale

_GROUP_VALUES = 1 << 27
"""Of one layer's output: 2 GB in both precisions, with the next layer's beside it."""


class _Case:
    """Collects what is kept of one request's tensors."""

    def __init__(self, name: str, request: Json, plan: Plan) -> None:
        self.name, self.request, self.plan = name, request, plan
        self.paths = paths_of(plan.trees)
        self.recordings: dict[str, Recording] = {}
        self.drifts: dict[str, Drift] = {}
        numbers = [
            np.r_[prefix : prefix + len(p.tree.prefix), block : block + len(p.trimmed.ids)].astype(np.int32)
            for p, (prefix, block) in zip(self.paths, block_starts(plan.trees), strict=True)
        ]
        # With the paths laid end to end, a prefix's tokens come many times. The first of each is kept.
        self.tokens, self._rows = np.unique(np.concatenate(numbers), return_index=True)
        read = [own[rows] for p, own in zip(self.paths, numbers, strict=True) for rows in _read_rows(p)]
        self.read_tokens = np.unique(np.concatenate(read))

    def keep(self, name: str, states: Sequence[States], tokens: Ints | None) -> None:
        rows = slice(None) if tokens is None else self._rows[np.searchsorted(self.tokens, tokens)]
        fp32, bf16 = (torch.cat(side).numpy()[rows] for side in zip(*states, strict=True))
        if not (np.isfinite(fp32).all() and np.isfinite(bf16).all()):
            raise CheckpointError(
                f"The model overflows in {name} on request {self.name!r}. Check its weights."
            )
        errors = np.abs(bf16 - fp32) / error_scale(fp32)
        self.recordings[name] = Recording(fp32, tokens)
        self.drifts[name] = Drift.of(errors)

    def frozen(self, logits: Sequence[Floats]) -> FrozenCase:
        ids = token_ids_of(self.plan.trees)
        return FrozenCase(self.name, self.request, self.plan.respond(logits), ids, self.recordings, logits)


@torch.inference_mode()
def record(
    model: ExportableModel,
    planned: Mapping[str, tuple[Json, Plan]],
    timeline: Timeline,
    built_in: Gates | None,
) -> tuple[list[FrozenCase], Gates]:
    """Run the reference on some requests. For a user's own, give the gates of the `built_in` ones."""
    cases = [_Case(name, request, plan) for name, (request, plan) in planned.items()]
    logits: dict[TokenPath, States] = {}
    groups = _groups(cases, _GROUP_VALUES // model.backbone.record().hidden_size)
    for group in groups:
        paths = [path for case in group for path in case.paths]
        logits |= _record(ReferenceRun(model, paths, timeline, keep=len(groups) == 1), group, len(cases))
    frozen = [case.frozen([logits[path].fp32.numpy() for path in case.paths]) for case in cases]
    graphs = [graph.name for graph in model.graphs if graph.role != "head"]

    def gates_of(some: Sequence[_Case]) -> Gates:
        own = {path: logits[path] for case in some for path in case.paths}
        return gates_from(graphs, [case.drifts for case in some], [(c.plan, c.paths) for c in some], own)

    if built_in is None:
        return frozen, gates_of(cases)
    return frozen, gates_for_traffic(built_in, {case.name: gates_of([case]) for case in cases})


def _groups(cases: Sequence[_Case], most_tokens: int) -> list[list[_Case]]:
    """Group consecutive cases whose states fit in memory together."""
    groups: list[list[_Case]] = []
    room = 0
    for case in cases:
        tokens = sum(len(path.token_ids) for path in case.paths)
        if tokens > room:
            groups.append([])
            room = most_tokens
        groups[-1].append(case)
        room -= tokens
    return groups


def _record(run: ReferenceRun, group: Sequence[_Case], case_count: int) -> dict[TokenPath, States]:
    """Fill in the cases' recordings, and return their logits."""
    for graph, outputs in run.graphs():
        for case in group:
            if graph.role != "encoder":
                tokens = (
                    case.read_tokens
                    if graph.name == run.last_stage
                    else sample_tokens(case.tokens, case_count)
                )
                case.keep(graph.name, [outputs[path] for path in case.paths], tokens)
            elif by_tree := {path.tree: outputs[path] for path in case.paths if path in outputs}:
                case.keep(graph.name, list(by_tree.values()), None)
    for case in group:
        if angles := [States(each, each) for each in map(run.rotary, case.paths) if each is not None]:
            case.keep(ROTARY, angles, sample_tokens(case.tokens, case_count))
    return {path: run.logits(path, states) for path, states in outputs.items()}


def _read_rows(path: TokenPath) -> list[Ints]:
    return [rows for call in path.trimmed.calls for rows in call.rows.values()]
