"""The checks on what a bundle computes. Each runs something on the cases, and yields what it finds."""

import contextlib
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from s1rt.engines.verify import targets
from s1rt.engines.verify.cases import (
    MismatchError,
    PackedCase,
    PlannedCase,
    missing_recordings,
    recorded_columns,
    shared_groups,
)
from s1rt.engines.verify.compare import Pair, change_of, compare, response_differences
from s1rt.engines.verify.results import Check, Finding, GraphInputs, Hardware, Note, Subject
from s1rt.engines.verify.run import (
    GraphError,
    GraphOutputs,
    RunGraph,
    graphs_of,
    run_on_cpu,
    running_order,
    steps_of,
)
from s1rt.engines.verify.targets import TargetBackend
from s1rt.export.frozen.format import Frozen
from s1rt.export.frozen.gates import Gate, Gates, PrecisionGates, coarsest
from s1rt.runtime.backends.contract import Backend
from s1rt.runtime.backends.ort.cpu import CpuBackend
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.bundle.manifest import Graph, Manifest
from s1rt.runtime.bundle.shapes import shared_limits
from s1rt.runtime.errors import BackendError, RequestError
from s1rt.runtime.execution.packing import Piece, Size
from s1rt.runtime.execution.passes import Pass
from s1rt.runtime.plan import Planner
from s1rt.runtime.progress import Timeline
from s1rt.runtime.requests.samples import Mode


@dataclass(frozen=True, eq=False)
class Setup:
    """What every check of one verification starts from."""

    bundle: Bundle
    planner: Planner
    frozen: Frozen
    gates: Gates
    mode: Mode
    timeline: Timeline


@dataclass(frozen=True, eq=False)
class _Loaded:
    """One target that is ready to run, with the cases that fit it and the gates that it must meet."""

    name: str
    backend: Backend
    run: RunGraph
    cases: Sequence[PackedCase]
    gates: PrecisionGates


def check_scoring(setup: Setup, cases: Sequence[PlannedCase], unplanned: Sequence[str]) -> Iterator[Check]:
    """Check that each request gives the frozen tokens, and the frozen logits the frozen response.

    `unplanned` says why the other cases could not be planned.
    """
    name = targets.SCORING.name
    yield Check.from_faults(name, "structure", "tokens", unplanned)
    missing = missing_recordings(cases, setup.frozen, setup.bundle.manifest)
    yield Check.from_faults(name, "structure", "recordings", missing)
    if cases:
        faults = [
            f"In {case.name}, {difference}."
            for case in cases
            for difference in response_differences(
                case.frozen.response, case.plan.respond(case.frozen.logits), setup.gates.scoring
            )
        ]
        yield Check.from_faults(name, "answers", "responses", faults)


def check_heads_alone(setup: Setup, cases: Sequence[PlannedCase]) -> Iterator[Finding]:
    """Check the heads on the frozen hidden states, so that no stage's error reaches them."""
    name, manifest = targets.HEADS.name, setup.bundle.manifest
    last = manifest.last_stage
    with contextlib.closing(CpuBackend(setup.bundle)) as backend:
        packed, notes = _pack(
            [case for case in cases if last in case.frozen.recordings], manifest, backend, name
        )
        yield from notes
        if not packed:
            return
        try:
            given = {each: {last: rows} for case in packed for each, rows in case.frozen_rows(last).items()}
        except MismatchError as error:
            yield Check.from_faults(name, "structure", "inputs", [str(error)])
            return
        gates = setup.gates.for_heads_alone(setup.frozen.reference_precision)
        target = _Loaded(name, backend, run_on_cpu, packed, gates)
        heads = [graph for graph in manifest.graphs if graph.role == "head"]
        if outputs := (yield from _check_graphs(setup, target, heads, GraphOutputs(given))):
            yield from _check_logits(target, outputs)


def check_model(setup: Setup, source: TargetBackend, cases: Sequence[PlannedCase]) -> Iterator[Finding]:
    """Check one target from tokens to answers: each graph's states, then the logits, then the answers."""
    name, manifest = source.target.name, setup.bundle.manifest
    try:
        backend = source.load(setup.bundle)
    except BackendError as error:
        yield Check.from_faults(name, "structure", "loading", [str(error)])
        return
    with contextlib.closing(backend):
        yield Hardware(name, backend.hardware)
        packed, notes = _pack(cases, manifest, backend, name)
        yield from notes
        if not packed:
            yield Check.from_faults(name, "structure", "cases", ["No case fits its largest pass."])
            return
        capacity = Size.capacity(shared_limits(manifest, backend.limits["tokens"]))
        groups = shared_groups(packed, capacity) if setup.mode == "audit" else []
        shared = {Pass(group, manifest, graphs_of(backend)): group for group in groups}
        start = GraphOutputs.at_start([*(each for case in packed for each in case.passes), *shared])

        gates = setup.gates.at(coarsest(backend.precision, setup.frozen.reference_precision))
        target = _Loaded(name, backend, source.run, packed, gates)
        if outputs := (yield from _check_graphs(setup, target, running_order(manifest, backend), start)):
            yield from _check_logits(target, outputs)
            yield from _check_answers(target, outputs)
            yield from _check_shared_passes(target, outputs, shared)


def _pack(
    cases: Iterable[PlannedCase], manifest: Manifest, backend: Backend, target: str
) -> tuple[list[PackedCase], list[Note]]:
    """Pack the cases that fit the backend's largest pass, with a note on each that does not."""
    packed, notes = [], []
    for case in cases:
        try:
            packed.append(PackedCase.of(case, manifest, backend))
        except RequestError:
            limit = backend.limits["tokens"]
            notes.append(Note(f"{target} skipped {case.name}, which needs over {limit} tokens."))
    return packed, notes


def _check_graphs(
    setup: Setup, target: _Loaded, graphs: Iterable[Graph], outputs: GraphOutputs
) -> Generator[Finding, None, GraphOutputs | None]:
    """Run the graphs in turn from `outputs` on, and check the states of each as it finishes.

    Returns the outputs after the last graph, or None if one of them failed to run.
    """
    for graph in graphs:
        if target.name == targets.FP32.name:
            yield from _inputs_of(graph, target.cases[0].passes[0], outputs)
        with setup.timeline.activity(f"verify {target.name} {graph.name}") as activity:
            try:
                outputs = target.run(setup.bundle, target.backend, graph, outputs)
            except GraphError as error:
                subject: Subject = "logits" if graph.role == "head" else "states"
                yield Check.from_faults(target.name, subject, graph.name, [str(error)])
                return None
            activity.cached = graph.name in outputs.cached
            if graph.role != "head":
                yield from _check_states(target, outputs, graph, setup.bundle.manifest)
    return outputs


def _inputs_of(graph: Graph, packed: Pass, earlier: GraphOutputs) -> Iterator[GraphInputs]:
    """Keep one feed of a graph, if the pass runs it, so that Polygraphy can run the graph too."""
    if steps := steps_of(packed, graph):
        yield GraphInputs(graph.name, steps[-1].feed(earlier.by_pass[packed]))


def _check_states(
    target: _Loaded, outputs: GraphOutputs, graph: Graph, manifest: Manifest
) -> Iterator[Finding]:
    head_rows_only = manifest.last_stage in (graph.name, graph.stage)
    for name, columns in recorded_columns(graph, manifest).items():
        pairs = {}
        for case in target.cases:
            if recording := case.planned.frozen.recordings.get(name):
                rows = case.rows(outputs, graph.name, recording.tokens, head_rows_only)
                pairs[case.planned.name] = Pair(recording.values, None if rows is None else rows[:, columns])
        if pairs:  # `check_scoring` has already failed a case that lacks a recording
            gate = target.gates.tensors.get(name)
            yield from _compare(target, "states", name, pairs, gate, graph.name in outputs.cached)


def _check_logits(target: _Loaded, outputs: GraphOutputs) -> Iterator[Finding]:
    labelled = [
        (block.head, case.planned.label(block), Pair(case.planned.frozen.logits[block.index], logits))
        for case in target.cases
        for block, logits in zip(case.planned.blocks, case.logits(outputs), strict=True)
    ]
    for head, pairs in _grouped(labelled):
        yield from _compare(
            target, "logits", head, pairs, target.gates.tensors.get(head), head in outputs.cached
        )


def _check_answers(target: _Loaded, outputs: GraphOutputs) -> Iterator[Finding]:
    """Check the scores of each kind of question, and that no outcome changes by more than it may."""
    labelled, faults = [], []
    for case in target.cases:
        frozen, plan = case.planned.frozen, case.planned.plan
        if frozen.response is None:
            continue
        logits = case.logits(outputs)
        if not all(np.isfinite(each).all() for each in logits):
            faults.append(f"In {frozen.name}, the logits are not finite, so there is no answer.")
            continue
        for before, after in zip(plan.decisions(frozen.logits), plan.decisions(logits), strict=True):
            if before.scores.size:
                label = f"{frozen.name}, question {before.question}"
                labelled.append((before.kind, label, Pair(before.scores, after.scores)))
            if change := change_of(target.name, frozen.name, before, after, target.gates.leeway(before.kind)):
                yield change
                if not change.allowed:
                    faults.append(
                        f"In {frozen.name}, question {change.question} changed: {change.description}"
                    )
        if (tolerance := target.gates.response_tolerance) is not None:
            differences = response_differences(frozen.response, plan.respond(logits), tolerance)
            faults += [f"In {frozen.name}, {difference}." for difference in differences]

    cached = all(block.head in outputs.cached for case in target.cases for block in case.planned.blocks)
    for kind, pairs in _grouped(labelled):
        yield from _compare(
            target, "answers", f"{kind} questions", pairs, target.gates.answers.get(kind), cached
        )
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
            actual = [next(logits) for _ in piece.branches]
            if piece in alone:  # the others are copies that only keep a piece company
                case, expected = alone[piece]
                pairs = map(Pair, expected, actual)
                labelled += [
                    (b.head, case.label(b), pair) for b, pair in zip(piece.branches, pairs, strict=True)
                ]
    for head, by_label in _grouped(labelled):
        place, gate = f"{head}, packed against alone", target.gates.tensors.get(head)
        yield from _compare(target, "logits", place, by_label, gate, head in outputs.cached)


def _grouped(labelled: Iterable[tuple[str, str, Pair]]) -> Iterator[tuple[str, dict[str, Pair]]]:
    """Group (key, label, pair) by key, in order of first appearance."""
    groups = defaultdict(list)
    for key, label, pair in labelled:
        groups[key].append((label, pair))
    return ((key, dict(group)) for key, group in groups.items())


def _compare(
    target: _Loaded, subject: Subject, place: str, pairs: Mapping[str, Pair], gate: Gate | None, cached: bool
) -> Iterator[Finding]:
    if gate is None:
        yield Check.from_faults(target.name, subject, place, ["No gate was frozen for it."])
        return
    check, arrays = compare(target.name, subject, place, pairs, gate, cached)
    yield from arrays
    yield check
