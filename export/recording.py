"""Turns a run of the reference into frozen cases."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from s1rt.export.gating import gates_from
from s1rt.export.reference_run import Prompt, ReferenceRun, States, prompts_of
from s1rt.export.source import Contents
from s1rt.runtime.documents import Json
from s1rt.runtime.errors import CheckpointError
from s1rt.runtime.frozen import FrozenCase, Recording, first_tokens, spread, token_ids_of
from s1rt.runtime.gates import ROTARY, Gates, magnitudes
from s1rt.runtime.plan import Plan
from s1rt.runtime.timeline import Timeline
from s1rt.scoring.arrays import Floats, Ints


class _Case:
    """Collects what is kept of one request's tensors."""

    def __init__(self, name: str, request: Json, plan: Plan) -> None:
        self.name, self.request, self.plan = name, request, plan
        self.prompts = prompts_of(plan.trees)
        self.recordings: dict[str, Recording] = {}
        self.drifts: dict[str, tuple[float, float]] = {}
        """The largest and the mean."""
        numbers = [
            np.r_[prefix : prefix + len(p.tree.prefix), block : block + len(p.branch.ids)].astype(np.int32)
            for p, (prefix, block) in zip(self.prompts, first_tokens(plan.trees), strict=True)
        ]
        # With the prompts laid end to end, a prefix's tokens come many times. The first of each is kept.
        self.tokens, self._rows = np.unique(np.concatenate(numbers), return_index=True)
        read = [own[rows] for p, own in zip(self.prompts, numbers, strict=True) for rows in _read_rows(p)]
        self.read_tokens = np.unique(np.concatenate(read))

    def keep(self, name: str, states: Sequence[States], tokens: Ints | None) -> None:
        rows = slice(None) if tokens is None else self._rows[np.searchsorted(self.tokens, tokens)]
        fp32, bf16 = (torch.cat(side).numpy()[rows] for side in zip(*states, strict=True))
        if not (np.isfinite(fp32).all() and np.isfinite(bf16).all()):
            raise CheckpointError(
                f"The model overflows in {name} on request {self.name!r}. Check its weights."
            )
        errors = np.abs(bf16 - fp32) / magnitudes(fp32)
        self.recordings[name] = Recording(fp32, tokens)
        self.drifts[name] = float(errors.max()), float(errors.mean())

    def frozen(self, logits: Sequence[Floats]) -> FrozenCase:
        ids = token_ids_of(self.plan.trees)
        return FrozenCase(self.name, self.request, self.plan.respond(logits), ids, self.recordings, logits)


@torch.inference_mode()
def record(
    contents: Contents, planned: Mapping[str, tuple[Json, Plan]], timeline: Timeline
) -> tuple[list[FrozenCase], Gates]:
    cases = [_Case(name, request, plan) for name, (request, plan) in planned.items()]
    run = ReferenceRun(contents, [prompt for case in cases for prompt in case.prompts], timeline)
    *_, last_stage = contents.config.stages()
    for graph, outputs in run.graphs():
        for case in cases:
            if graph.role != "encoder":
                tokens = case.read_tokens if graph.name == last_stage else spread(case.tokens)
                case.keep(graph.name, [outputs[prompt] for prompt in case.prompts], tokens)
            elif by_tree := {prompt.tree: outputs[prompt] for prompt in case.prompts if prompt in outputs}:
                case.keep(graph.name, list(by_tree.values()), None)
    for case in cases:
        case.keep(ROTARY, [run.rotary(prompt) for prompt in case.prompts], spread(case.tokens))

    logits = {prompt: run.logits(prompt, states) for prompt, states in outputs.items()}
    frozen = [case.frozen([logits[prompt].fp32.numpy() for prompt in case.prompts]) for case in cases]
    graphs = [graph.name for graph in contents.graphs if graph.role != "head"]
    gates = gates_from(
        graphs, [case.drifts for case in cases], [(case.plan, case.prompts) for case in cases], logits
    )
    return frozen, gates


def _read_rows(prompt: Prompt) -> list[Ints]:
    return [rows for call in prompt.branch.calls for rows in call.rows.values()]
