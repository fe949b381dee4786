"""The checks that only real engines get: each one alone, and whole passes of every size."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from s1rt.engines.verify.cases import PlannedCase
from s1rt.engines.verify.compare import Pair, compare_or_fail, grouped
from s1rt.engines.verify.emulation import open_graph
from s1rt.engines.verify.expected import Emulated, emulate_graphs
from s1rt.engines.verify.head_probes import head_inputs, head_sizes
from s1rt.engines.verify.judge import Setup
from s1rt.engines.verify.per_layer import LayerErrors, limits_for
from s1rt.engines.verify.probes import ProbePass, Sample, passes_for
from s1rt.engines.verify.results import Check, ComparedArrays, Finding, Measure, Note
from s1rt.engines.verify.run import graphs_of, steps_of
from s1rt.runtime.backends.contract import Backend, Program, Step
from s1rt.runtime.bundle.manifest import Graph
from s1rt.runtime.bundle.precision import Precision
from s1rt.runtime.bundle.shapes import SHORT_TOKENS
from s1rt.runtime.errors import BackendError
from s1rt.runtime.execution.packing import Piece
from s1rt.runtime.execution.passes import Pass
from s1rt.scoring.arrays import Floats
from s1rt.store.coverage import BACKBONE, Coverage, branches_of, required_sizes
from s1rt.store.frozen.gates import gate_for_head_alone

_Runs = Mapping[Piece, Emulated]


class DeviceChecks:
    """The passes that qualify the engines on one backend, and the checks on them."""

    def __init__(self, setup: Setup, target: str, backend: Backend, cases: Sequence[PlannedCase]) -> None:
        self._setup, self._target, self._backend = setup, target, backend
        self._groups = passes_for(setup.bundle.manifest, cases, setup.mode)
        self._sizes: dict[str, dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
        self._branches: set[str] = set()

    @property
    def coverage(self) -> Coverage:
        """What has been compared so far, as noted when it ran."""
        sizes = {
            graph: {axis: sorted(ran) for axis, ran in own.items()} for graph, own in self._sizes.items()
        }
        return Coverage(sizes, tuple(sorted(self._branches)), each_alone=not self._setup.bundle.is_slim)

    def each_alone(self) -> Iterator[Finding]:
        """Give each engine and kernel the inputs that its emulation had, in every one of the passes."""
        bundle = self._setup.bundle
        if bundle.is_slim:
            yield Note("A slim bundle has no graphs to emulate, so its engines were not compared one by one.")
            return
        graphs = graphs_of(self._backend)
        passes = {
            each: Pass(each.pieces(), bundle.manifest, graphs) for group in self._groups for each in group
        }
        samples = dict.fromkeys(sample for each in passes for sample in each.samples)
        for graph, runs in emulate_graphs(
            bundle, [sample.piece for sample in samples if not sample.cut_from]
        ):
            place = f"{graph.name} alone"
            with self._setup.timeline.activity(f"verify {self._target} {place}"):
                try:
                    check = self._head_alone if graph.role == "head" else self._graph_alone
                    yield from check(graph, place, runs, passes)
                except BackendError as error:
                    yield Check.from_faults(self._target, "structure", place, [str(error)])
                    return

    def whole_passes(self) -> Iterator[Finding]:
        """Run the passes as a service does, before and after it has warmed up, and check all their logits."""
        name, backend, manifest = self._target, self._backend, self._setup.bundle.manifest
        # A probe has no frozen logits. It must repeat those that it gave alone.
        probed: dict[tuple[Sample, int], Floats] = {}
        labelled = []
        with self._setup.timeline.activity(f"verify {name} passes of every size"):
            for warm, probe_pass in self._cold_then_warm():
                packed = Pass(probe_pass.pieces(), manifest, backend.graphs)
                try:
                    if warm:
                        backend.finish_warm_up()
                    blocks = packed.logits(self._noting(packed.program))
                except BackendError as error:
                    yield Check.from_faults(name, "structure", "whole passes", [str(error)])
                    return
                self._branches |= branches_of([sample.lengths for sample in probe_pass.samples], manifest)
                for number, sample in enumerate(probe_pass.samples, 1):
                    gates, case = self._setup.gates.of_case(sample.name).at(Precision.BF16), sample.case
                    for trimmed in sample.piece.blocks:
                        (_, logits), index = next(blocks), trimmed.index
                        expected = (
                            case.frozen.logits[index] if case else probed.setdefault((sample, index), logits)
                        )
                        label = f"block {trimmed.block.name} of request {number}, {probe_pass.label(sample)}"
                        label += ", once warmed up" if warm else ""
                        labelled.append(
                            (trimmed.head, label, Pair(expected, logits, gates.tensors.get(trimmed.head)))
                        )
        for head, pairs in grouped(labelled):
            gate = self._setup.gates.at(Precision.BF16).tensors.get(head)
            yield from compare_or_fail(name, "logits", f"{head} in whole passes", pairs, gate)

    def _cold_then_warm(self) -> Iterator[tuple[bool, ProbePass]]:
        """Warming up gives the short profile other contexts and CUDA graphs, so its passes come again."""
        passes = [each for group in self._groups for each in group]
        yield from ((False, each) for each in passes)
        yield from ((True, each) for each in passes if each.tokens <= SHORT_TOKENS)

    def _head_alone(
        self, graph: Graph, place: str, runs: _Runs, passes: Mapping[ProbePass, Pass]
    ) -> Iterator[Finding]:
        """Hold a head to the FP32 gate, since it computes in FP32 everywhere."""
        setup, pairs, row_inputs = self._setup, {}, set[str]()
        for probe_pass, packed in passes.items():
            sample = probe_pass.samples[0]
            calls = (
                call for block in sample.piece.blocks for call in block.calls if call.graph == graph.name
            )
            row_inputs.update(*(call.rows for call in calls))
            if len(probe_pass.samples) == 1 and sample.case:
                gate = setup.gates.of_case(sample.name).heads_alone.get(graph.name)
                for name, values in self._run(graph, probe_pass, packed, runs).items():
                    exact = runs[sample.piece].outputs[name].exact
                    pairs[f"{sample.name}, output {name}"] = Pair(
                        exact, values.reshape(len(values), -1), gate
                    )
        if required := required_sizes(setup.bundle.manifest, setup.mode)[graph.name]:
            twin = open_graph(setup.bundle, graph.variants["fp32"])
            for sizes in head_sizes(required):
                inputs = head_inputs(graph.variants["fp32"], sizes, row_inputs)
                (exact,) = twin(inputs).values()
                actual = self._noting(Program((Step(graph.name, inputs, place),), (place,)))[place]
                label = f"random inputs of {', '.join(f'{size:,} {axis}' for axis, size in sizes.items())}"
                gate = gate_for_head_alone(float(np.abs(exact).max())).scaled(setup.tighten)
                pairs[label] = Pair(exact, actual, gate)
        yield from compare_or_fail(
            self._target, "alone", place, pairs, setup.gates.heads_alone.get(graph.name)
        )

    def _graph_alone(
        self, graph: Graph, place: str, runs: _Runs, passes: Mapping[ProbePass, Pass]
    ) -> Iterator[Finding]:
        found: list[tuple[str, LayerErrors]] = []
        for group in self._groups:
            own = _with_cuts(runs, (sample for each in group for sample in each.samples))
            limits = dict(
                zip(own, limits_for([run.outputs for run in own.values()]) if own else (), strict=True)
            )
            for probe_pass in (each for each in group if graph.role != "encoder" or len(each.samples) == 1):
                for name, values in self._run(graph, probe_pass, passes[probe_pass], own).items():
                    parts = [limits[sample.piece][name] for sample in probe_pass.samples]
                    rows = np.split(values, np.cumsum([len(each.exact) for each in parts])[:-1])
                    for sample, limit, part in zip(probe_pass.samples, parts, rows, strict=True):
                        where = f"In {probe_pass.label(sample)}, {name}"
                        if not np.isfinite(part).all():
                            yield Check(
                                self._target, "alone", place, False, f"{where} holds NaN or an infinity."
                            )
                            yield ComparedArrays.failing(self._target, place)
                            return
                        found.append((where, limit.errors(part)))
        yield from self._judged(place, found)

    def _run(self, graph: Graph, probe_pass: ProbePass, packed: Pass, runs: _Runs) -> dict[str, Floats]:
        """Run a pass's steps of one graph on the samples' emulated inputs, laid end to end."""
        earlier = [runs[sample.piece].earlier for sample in probe_pass.samples if sample.piece in runs]
        results: dict[str, Floats] = {}
        for step in steps_of(packed, graph):
            sources = (value for value in step.inputs.values() if isinstance(value, str))
            joined = {name: np.concatenate([own[name] for own in earlier if name in own]) for name in sources}
            fetch = tuple(step.outputs(self._backend.graphs[graph.name]))
            results |= self._noting(Program(step.alone(joined).steps, fetch))
        return results

    def _noting(self, program: Program) -> dict[str, Floats]:
        """Run a program, and note the sizes of its axes."""
        outputs, roles = (
            self._backend.run(program),
            {g.name: g.role for g in self._setup.bundle.manifest.graphs},
        )
        for step, sizes in zip(program.steps, self._backend.measure(program)[0], strict=True):
            own = self._sizes[step.graph if roles.get(step.graph) in ("encoder", "head") else BACKBONE]
            for axis, size in sizes.items():
                own[axis].add(size)
        return outputs

    def _judged(self, place: str, found: Sequence[tuple[str, LayerErrors]]) -> Iterator[Finding]:
        worst = LayerErrors.worst([errors for _, errors in found])
        where, errors = max(found, key=lambda pair: pair[1].share)
        token, mean, slope = (self._tightened(each) for each in (worst.token, worst.mean, worst.slope))
        faults = [
            f"{where} {words} {measure.error:.2%}; the gate is {measure.limit:.2%}."
            for words, measure in (
                ("has a token that is off by", self._tightened(errors.token)),
                ("has a wrong scale, by", self._tightened(errors.slope)),
                ("is off on average by", self._tightened(errors.mean)),
            )
            if measure.share > 1
        ]
        for name, measure in (("", token), (" mean error", mean), (" slope", slope)):
            yield ComparedArrays(
                self._target, place + name, np.zeros(1), np.array([measure.error]), measure.limit
            )
        yield Check(self._target, "alone", place, not faults, "".join(faults[:1]), token, mean, slope=slope)

    def _tightened(self, measure: Measure) -> Measure:
        return replace(measure, limit=measure.limit * self._setup.tighten)


def _with_cuts(runs: _Runs, samples: Iterable[Sample]) -> _Runs:
    """Gather these samples' runs. One that is cut from a longer sequence takes its rows from that one's."""
    own = {}
    for sample in dict.fromkeys(samples):
        source, rows = sample.cut_from or (sample.piece, None)
        if source in runs:
            own[sample.piece] = runs[source] if rows is None else runs[source].at(rows)
    return own
