"""Derives the gates from the reference's own BF16 drift."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from s1rt.export.reference.run import States, TokenPath
from s1rt.runtime.plan import Plan, SpanDecision
from s1rt.scoring.arrays import Array, Floats
from s1rt.store.frozen.gates import (
    ROTARY,
    Drift,
    GateByPrecision,
    Gates,
    gate_for_head_alone,
    gate_for_logits,
    gate_for_probabilities,
    gate_for_states,
    gate_for_words,
)

_ENOUGH_QUESTIONS = 32

Cases = Sequence[tuple[Plan, Sequence[TokenPath]]]


def gates_from(
    graphs: Sequence[str],
    state_drifts: Sequence[Mapping[str, Drift]],
    cases: Cases,
    logits: Mapping[TokenPath, States],
) -> Gates:
    """Derive every gate from how far the reference's BF16 run lies from its FP32 run.

    `state_drifts` has each case's drift in `graphs`, which are in running order.
    """
    # A graph's drift is the largest seen there or in any earlier graph, because the last stage records too
    # few tokens to show how far one can drift.
    tensors, seen = {ROTARY: gate_for_states(Drift())}, Drift()
    for graph in graphs:
        seen = Drift.largest([seen, *(drifts[graph] for drifts in state_drifts if graph in drifts)])
        tensors[graph] = gate_for_states(seen)

    heads_alone, errors = {}, {}
    for head in dict.fromkeys(path.trimmed.head for path in logits):
        own = [pair for path, pair in logits.items() if path.trimmed.head == head]
        by_block = [(pair.bf16 - pair.fp32).numpy() for pair in own]
        errors[head] = np.concatenate([block.ravel() for block in by_block])
        largest = max(float(pair.fp32.abs().max()) for pair in own)
        tensors[head] = gate_for_logits(_largest(by_block), largest)
        heads_alone[head] = gate_for_head_alone(largest)
    return Gates(tensors, heads_alone, _answer_gates(cases, logits, errors))


def gates_for_traffic(built_in: Gates, own: Mapping[str, Gates]) -> Gates:
    """Derive the gates on a user's requests from each one's `own`, so that an odd one widens only its own.

    All share the gates of the built-in requests, or if that is wider, what nine in ten of the user's stay
    within. That never is the largest drift.
    """
    usual = Gates.combined([*own.values()], lambda limits: float(np.quantile(limits, 0.9, method="lower")))
    shared = Gates.combined([built_in, usual], max)
    widened = {name: Gates.combined([shared, gates], max) for name, gates in own.items()}
    return replace(shared, cases={name: gates for name, gates in widened.items() if gates != shared})


def _answer_gates(
    cases: Cases, logits: Mapping[TokenPath, States], errors: Mapping[str, Floats]
) -> dict[str, GateByPrecision]:
    """Derive the gates on each kind of question's scores.

    The drift of a few questions may be small by chance, and a gate of twice that would reject a correct
    engine. So a kind with few questions is scored again, with errors drawn from those that the reference made
    on the same head, until its drift rests on enough of them.
    """
    random = np.random.default_rng(0)
    drifts: dict[str, list[Array]] = defaultdict(list)

    def redrawn(path: TokenPath) -> Floats:
        fp32 = logits[path].fp32.numpy()
        drifted: Floats = fp32 + random.choice(errors[path.trimmed.head], fp32.shape)
        return drifted

    def measure(some: Cases, drifted: Callable[[TokenPath], Floats]) -> Iterator[tuple[str, Array]]:
        for plan, paths in some:
            for before, after in zip(in_fp32[id(plan)], plan.decisions([*map(drifted, paths)]), strict=True):
                yield before.kind, after.scores - before.scores

    in_fp32 = {
        id(plan): plan.decisions([logits[path].fp32.numpy() for path in paths]) for plan, paths in cases
    }
    for kind, drift in measure(cases, lambda path: logits[path].bf16.numpy()):
        drifts[kind].append(drift)
    words = drifts.pop(SpanDecision.kind, None)  # even one span question has many words
    while few := {kind for kind, seen in drifts.items() if len(seen) < _ENOUGH_QUESTIONS}:
        wanted = [case for case in cases if any(decision.kind in few for decision in in_fp32[id(case[0])])]
        for kind, drift in measure(wanted, redrawn):
            if kind in few:
                drifts[kind].append(drift)
    gates = {kind: gate_for_probabilities(_largest(seen).worst) for kind, seen in drifts.items()}
    return gates | ({SpanDecision.kind: gate_for_words(_largest(words))} if words else {})


def _largest(errors: Sequence[Array]) -> Drift:
    return Drift.largest(map(Drift.of, errors))
