"""Turns a run of the reference into frozen cases, and its BF16 drift into gates."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from s1rt.export.reference_run import Prompt, ReferenceRun, States, prompts_of
from s1rt.export.source import Contents
from s1rt.runtime.documents import Json
from s1rt.runtime.errors import CheckpointError
from s1rt.runtime.frozen import FrozenCase, Recording, first_tokens, token_ids_of
from s1rt.runtime.gates import ROTARY, Gate, Gates, heads_alone_limit, magnitudes
from s1rt.runtime.plan import Plan
from s1rt.runtime.timeline import Timeline
from s1rt.scoring.arrays import Floats, Ints

_KEPT_TOKENS = 512
"""Of a longer case, this many evenly spread tokens are recorded at each stage but the last."""


@dataclass(eq=False)
class _Case:
    name: str
    request: Json
    plan: Plan
    recordings: dict[str, Recording] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.prompts = prompts_of(self.plan.trees)
        numbers = [
            np.r_[prefix : prefix + len(p.tree.prefix), block : block + len(p.branch.ids)]
            for p, (prefix, block) in zip(self.prompts, first_tokens(self.plan.trees), strict=True)
        ]
        self._numbers = np.concatenate(numbers).astype(np.int32)
        """The case's token at each row of its prompts, laid end to end. Prefix tokens come many times."""
        self._read = np.concatenate(
            [own[_read_rows(p)] for p, own in zip(self.prompts, numbers, strict=True)]
        )

    def rows(self, read_only: bool) -> tuple[Ints, Ints]:
        """The tokens to record, and the first row of each."""
        tokens, rows = np.unique(self._numbers, return_index=True)
        if read_only:
            kept = np.searchsorted(tokens, np.unique(self._read))
        else:
            kept = np.linspace(0, len(tokens) - 1, min(len(tokens), _KEPT_TOKENS)).round().astype(np.intp)
        return tokens[kept], rows[kept].astype(np.int32)


def record(
    contents: Contents, planned: Mapping[str, tuple[Json, Plan]], timeline: Timeline
) -> tuple[list[FrozenCase], Gates]:
    cases = [_Case(name, request, plan) for name, (request, plan) in planned.items()]
    prompts = [prompt for case in cases for prompt in case.prompts]
    run = ReferenceRun(contents, prompts, timeline)
    last_stage = list(contents.config.stages())[-1]
    drift: dict[str, float] = defaultdict(float)

    def keep(case: _Case, name: str, states: Sequence[States], rows: tuple[Ints, Ints] | None) -> None:
        fp32, bf16 = (
            torch.cat(side).numpy()[slice(None) if rows is None else rows[1]]
            for side in zip(*states, strict=True)
        )
        if not (np.isfinite(fp32).all() and np.isfinite(bf16).all()):
            raise CheckpointError(
                f"The model itself overflows in {name} on request {case.name!r}. Check its weights."
            )
        case.recordings[name] = Recording(fp32, None if rows is None else rows[0])
        drift[name] = max(drift[name], float((np.abs(bf16 - fp32) / magnitudes(fp32)).max()))

    outputs: dict[Prompt, States] = {}
    for graph, states in run.graphs():
        outputs = {prompt: pair for prompt, pair in zip(prompts, states, strict=True) if pair}
        for case in cases:
            if graph.role != "encoder":
                keep(
                    case, graph.name, [outputs[p] for p in case.prompts], case.rows(graph.name == last_stage)
                )
            elif by_tree := {p.tree: outputs[p] for p in case.prompts if p in outputs}:
                keep(case, graph.name, list(by_tree.values()), None)
    for case in cases:
        # transformers repeats each angle for the two channels that it turns.
        angles = [
            torch.cat([x[0].chunk(2, -1)[0] for x in run.reference.rotary(p.positions)], -1)
            for p in case.prompts
        ]
        keep(case, ROTARY, [States(each, each) for each in angles], case.rows(read_only=False))

    with torch.inference_mode():
        logits = {
            p: [
                run.reference.logits(p.branch.block.readout, outputs[p][bf16], bool(bf16)).numpy()
                for bf16 in (0, 1)
            ]
            for p in prompts
        }
    frozen = []
    for case in cases:
        exact = [logits[prompt][0] for prompt in case.prompts]
        ids = token_ids_of(case.plan.trees)
        frozen.append(
            FrozenCase(case.name, case.request, case.plan.respond(exact), ids, case.recordings, exact)
        )
    return frozen, _gates(cases, drift, logits)


def _gates(
    cases: Sequence[_Case], state_drift: Mapping[str, float], logits: Mapping[Prompt, list[Floats]]
) -> Gates:
    largest: dict[str, float] = defaultdict(float)
    drift: dict[str, float] = defaultdict(float)
    for prompt, (fp32, bf16) in logits.items():
        head = prompt.branch.calls[0].graph
        largest[head] = max(largest[head], float(np.abs(fp32).max()))
        drift[head] = max(drift[head], float(np.abs(bf16 - fp32).max()))

    answers: dict[str, Gate] = {}
    for case in cases:
        sides = (case.plan.decisions([logits[prompt][side] for prompt in case.prompts]) for side in (0, 1))
        for exact, rounded in zip(*sides, strict=True):
            earlier = answers[exact.kind].drift if exact.kind in answers else 0.0
            gate = Gate.for_words if exact.kind == "span" else Gate.for_probabilities
            answers[exact.kind] = gate(float(np.abs(rounded.scores - exact.scores).max(initial=earlier)))

    return Gates(
        tensors={name: Gate.for_states(e) for name, e in state_drift.items()}
        | {head: Gate.for_logits(e, largest[head]) for head, e in drift.items()},
        heads_alone={head: heads_alone_limit(value) for head, value in largest.items()},
        answers=answers,
    )


def _read_rows(prompt: Prompt) -> Ints:
    return np.concatenate([rows for call in prompt.branch.calls for rows in call.rows.values()])
