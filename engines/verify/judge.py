"""The chained checks, from tokens to answers. Each runs something on the cases, and yields what it finds."""

import contextlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from s1rt.engines.verify import targets
from s1rt.engines.verify.answers import (
    answer_differences,
    change_of,
    judged,
    response_differences,
    tolerance_of,
)
from s1rt.engines.verify.cases import (
    MismatchError,
    PackedCase,
    PlannedCase,
    fits,
    missing_recordings,
    recorded_columns,
    shared_groups,
)
from s1rt.engines.verify.compare import Pair, compare_or_fail, grouped
from s1rt.engines.verify.results import Change, Check, Finding
from s1rt.engines.verify.run import (
    GraphError,
    GraphOutputs,
    RunGraphs,
    frozen_groups,
    graphs_of,
    run_on_cpu,
    running_order,
)
from s1rt.runtime.backends.contract import Backend
from s1rt.runtime.backends.ort.cpu import CpuBackend
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.bundle.manifest import Graph, Manifest
from s1rt.runtime.bundle.precision import Precision
from s1rt.runtime.bundle.shapes import shared_limits
from s1rt.runtime.execution.packing import Piece, Size
from s1rt.runtime.execution.passes import Pass
from s1rt.runtime.plan import Mode, Planner
from s1rt.runtime.progress import Timeline
from s1rt.store.frozen.format import Frozen
from s1rt.store.frozen.gates import INT8_BUDGET, Gates, PrecisionGates, coarsest


@dataclass(frozen=True, eq=False)
class Setup:
    """What every check of one verification starts from."""

    bundle: Bundle
    planner: Planner
    frozen: Frozen
    gates: Gates
    mode: Mode
    timeline: Timeline
    tighten: float
    """The factor that `gates` have been multiplied by."""

    def factor(self, precision: Precision) -> float:
        """Return what the gates of one precision have been multiplied by."""
        return self.tighten * (self.gates.int8_budget / INT8_BUDGET if precision is Precision.INT8 else 1)


@dataclass(frozen=True, eq=False)
class _Loaded:
    """One target that is ready to run, with the cases that fit it and the gates that it must meet."""

    name: str
    backend: Backend
    run: RunGraphs
    cases: Sequence[PackedCase]
    all_gates: Gates
    choose: Callable[[Gates], PrecisionGates]

    def gates(self, case: PlannedCase | None = None) -> PrecisionGates:
        return self.choose(self.all_gates.of_case(case.name) if case else self.all_gates)


def check_scoring(setup: Setup, cases: Sequence[PlannedCase], unplanned: Sequence[str]) -> Iterator[Finding]:
    """Check that each request gives the frozen tokens, and the frozen logits the frozen response.

    `unplanned` says why the other cases could not be planned.
    """
    name, tolerance = targets.SCORING.name, setup.gates.scoring
    yield Check.from_faults(name, "structure", "tokens", unplanned)
    missing = missing_recordings(cases, setup.frozen, setup.bundle.manifest)
    yield Check.from_faults(name, "structure", "recordings", missing)
    faults = []
    for case in cases:
        frozen, response = case.frozen.response, case.plan.respond(case.frozen.logits)
        found = [f"In {case.name}, {each}." for each in response_differences(frozen, response, tolerance)]
        questions = (
            [decision.question for decision in case.plan.decisions(case.frozen.logits)] if found else []
        )
        for question in questions:
            if first := next(
                answer_differences(frozen or {}, response, question, questions, tolerance), None
            ):
                yield Change(name, case.name, question, False, f"From the frozen logits, {first}.")
        faults += found
    cause = (
        "The calibration has changed since freezing, or the scoring has: the same logits give other answers."
    )
    if cases:
        yield Check.from_faults(name, "answers", "responses", [cause, *faults] if faults else [])


def check_heads_alone(setup: Setup, cases: Sequence[PlannedCase]) -> Iterator[Finding]:
    """Check the heads on the frozen hidden states, so that no stage's error reaches them."""
    name, manifest = targets.HEADS.name, setup.bundle.manifest
    last, precision = manifest.last_stage, setup.frozen.reference_precision
    with contextlib.closing(CpuBackend(setup.bundle)) as backend:
        usable = [case for case in cases if last in case.frozen.recordings and fits(case, backend)]
        if not (packed := [PackedCase.of(case, manifest, backend) for case in usable]):
            return
        try:
            given = {each: {last: rows} for case in packed for each, rows in case.frozen_rows(last).items()}
        except MismatchError as error:
            yield Check.from_faults(name, "structure", "inputs", [str(error)])
            return
        target = _Loaded(
            name, backend, run_on_cpu, packed, setup.gates, lambda g: g.for_heads_alone(precision)
        )
        heads = [graph for graph in manifest.graphs if graph.role == "head"]
        if outputs := (yield from _check_graphs(setup, target, heads, GraphOutputs(given))):
            yield from _check_logits(target, outputs)


def check_model(
    setup: Setup, name: str, backend: Backend, run: RunGraphs, cases: Sequence[PlannedCase]
) -> Iterator[Finding]:
    """Check one target from tokens to answers: each graph's states, then the logits, then the answers."""
    manifest = setup.bundle.manifest
    packed = [PackedCase.of(case, manifest, backend) for case in cases]
    capacity = Size.capacity(shared_limits(manifest, backend.limits["tokens"]))
    groups = shared_groups(packed, capacity) if setup.mode == "audit" else []
    shared = {Pass(group, manifest, graphs_of(backend)): group for group in groups}
    start = GraphOutputs.at_start([*(each for case in packed for each in case.passes), *shared])

    precision = coarsest(backend.precision, setup.frozen.reference_precision)
    target = _Loaded(name, backend, run, packed, setup.gates, lambda gates: gates.at(precision))
    if outputs := (yield from _check_graphs(setup, target, running_order(manifest, backend), start)):
        yield from _check_logits(target, outputs)
        yield from _check_answers(target, outputs, setup.factor(precision))
        yield from _check_shared_passes(target, outputs, shared)


def _check_graphs(
    setup: Setup, target: _Loaded, graphs: Iterable[Graph], outputs: GraphOutputs
) -> Generator[Finding, None, GraphOutputs | None]:
    """Run the graphs in turn from `outputs` on, and check each frozen output as it comes.

    Returns the outputs after the last graph, or None if one of them failed to run.
    """
    for group in frozen_groups(graphs):
        graph = group[-1]
        place = graph.stage or graph.name
        with setup.timeline.activity(f"verify {target.name} {place}") as activity:
            try:
                outputs = target.run(setup.bundle, target.backend, group, outputs)
            except GraphError as error:
                yield Check.from_faults(target.name, "structure", place, [str(error)])
                return None
            activity.cached = graph.name in outputs.cached
            if target.name in (targets.FP32.name, targets.STAGES.name):
                yield from outputs.inputs
            if graph.role != "head":
                yield from _check_states(target, outputs, graph, setup.bundle.manifest)
    return outputs


def _check_states(
    target: _Loaded, outputs: GraphOutputs, graph: Graph, manifest: Manifest
) -> Iterator[Finding]:
    head_rows_only = manifest.last_stage in (graph.name, graph.stage)
    for name, columns in recorded_columns(graph, manifest).items():
        pairs = {}
        for case in target.cases:
            if recording := case.planned.frozen.recordings.get(name):
                rows = case.rows(outputs, graph.name, recording.tokens, head_rows_only)
                own = target.gates(case.planned).tensors.get(name)
                pairs[case.planned.name] = Pair(
                    recording.values, None if rows is None else rows[:, columns], own
                )
        if pairs:  # `check_scoring` has already failed a case that lacks a recording
            gate = target.gates().tensors.get(name)
            yield from compare_or_fail(target.name, "states", name, pairs, gate, graph.name in outputs.cached)


def _check_logits(target: _Loaded, outputs: GraphOutputs) -> Iterator[Finding]:
    labelled = []
    for case in target.cases:
        planned, gates = case.planned, target.gates(case.planned).tensors
        for block, logits in zip(planned.blocks, case.logits(outputs), strict=True):
            pair = Pair(planned.frozen.logits[block.index], logits, gates.get(block.head))
            labelled.append((block.head, planned.label(block), pair))
    for head, pairs in grouped(labelled):
        gate = target.gates().tensors.get(head)
        yield from compare_or_fail(target.name, "logits", head, pairs, gate, head in outputs.cached)


def _check_answers(target: _Loaded, outputs: GraphOutputs, factor: float) -> Iterator[Finding]:
    """Check the scores of each kind of question, the responses, and that outcomes change only as they may."""
    labelled, faults = [], []
    for case in target.cases:
        frozen, plan, gates = case.planned.frozen, case.planned.plan, target.gates(case.planned)
        if frozen.response is None:
            continue
        logits = case.logits(outputs)
        if not all(np.isfinite(each).all() for each in logits):
            faults.append(f"In {frozen.name}, the logits are not finite, so there is no answer.")
            continue
        response, decisions, found = plan.respond(logits), plan.decisions(frozen.logits), list[str]()
        questions, heads = (
            [each.question for each in decisions],
            {block.head for block in case.planned.blocks},
        )
        for pair in zip(decisions, plan.decisions(logits), strict=True):
            question, own = pair[0].question, judged(*pair, gates, heads, factor)
            if own.scores.expected.size:
                labelled.append((own.place, f"{frozen.name}, question {question}", own.scores))
            if change := change_of(target.name, frozen.name, own.before, own.after, own.margins):
                yield change
                if not change.allowed:
                    faults.append(f"In {frozen.name}, question {question} changed: {change.description}")
            elif own.margins and not own.sharp:
                tolerance = tolerance_of(own.before, own.margins)
                found += answer_differences(frozen.response, response, question, questions, tolerance)
        if gates.response_tolerance is not None:
            found += response_differences(frozen.response, response, gates.response_tolerance)
        faults += [f"In {frozen.name}, {difference}." for difference in found]

    cached = all(block.head in outputs.cached for case in target.cases for block in case.planned.blocks)
    for place, pairs in grouped(labelled):
        gate = next(iter(pairs.values())).gate
        yield from compare_or_fail(target.name, "answers", place, pairs, gate, cached)
    yield Check.from_faults(target.name, "answers", "outcomes", faults)


def _check_shared_passes(
    target: _Loaded, outputs: GraphOutputs, shared: Mapping[Pass, Sequence[Piece]]
) -> Iterator[Finding]:
    """Check that a piece has the same logits beside others in a pass as it has alone."""
    alone = {
        piece: (case.planned, outputs.logits(own))
        for case in target.cases
        for piece, own in zip(case.pieces, case.passes, strict=True)
    }
    labelled = []
    for together, pieces in shared.items():
        logits = iter(outputs.logits(together))
        for piece in pieces:
            actual = [next(logits) for _ in piece.blocks]
            if piece in alone:  # the others are copies that only keep a piece company
                case, expected = alone[piece]
                gates = target.gates(case).tensors
                labelled += [
                    (block.head, case.label(block), Pair(single, packed, gates.get(block.head)))
                    for block, single, packed in zip(piece.blocks, expected, actual, strict=True)
                ]
    for head, pairs in grouped(labelled):
        place, gate = f"{head}, packed against alone", target.gates().tensors.get(head)
        yield from compare_or_fail(target.name, "logits", place, pairs, gate, head in outputs.cached)
