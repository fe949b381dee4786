"""The checks that only real engines get: each one alone, and whole passes of every size."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from s1rt.engines.verify.cases import PlannedCase
from s1rt.engines.verify.compare import Pair, compare_or_fail, grouped
from s1rt.engines.verify.coverage import ProbePass, Sample, graphs_reached, probe_passes, samples_of
from s1rt.engines.verify.expected import Emulated, emulate_graphs
from s1rt.engines.verify.judge import Setup
from s1rt.engines.verify.per_layer import LayerErrors, limits_for
from s1rt.engines.verify.results import Check, ComparedArrays, Finding, Measure, Note
from s1rt.engines.verify.run import graphs_of, steps_of
from s1rt.runtime.backends.contract import Backend, Program
from s1rt.runtime.bundle.manifest import Build, Graph
from s1rt.runtime.bundle.precision import Precision
from s1rt.runtime.errors import BackendError
from s1rt.runtime.execution.packing import Piece
from s1rt.runtime.execution.passes import Pass
from s1rt.runtime.plan import Mode
from s1rt.scoring.arrays import Floats
from s1rt.store.qualification import Coverage, token_buckets

_Runs = Mapping[Piece, Emulated]


class DeviceChecks:
    """The passes that qualify the engines on one backend, and the checks on them."""

    def __init__(self, setup: Setup, target: str, backend: Backend, cases: Sequence[PlannedCase]) -> None:
        build = setup.bundle.manifest.build
        assert build is not None
        self._setup, self._target, self._backend, self._build = setup, target, backend, build
        samples = samples_of(cases, backend.limits, setup.bundle.manifest.backbone.max_tokens)
        self._filled = list(probe_passes(samples, build, _buckets(build, setup.mode)))
        self._samples = list(dict.fromkeys([*samples, *(s for each in self._filled for s in each.samples)]))
        self._singles = [ProbePass([sample]) for sample in self._samples]

    @property
    def coverage(self) -> Coverage:
        pieces, passes = [sample.piece for sample in self._samples], (*self._singles, *self._filled)
        reached = graphs_reached([p.tree for p in pieces], [block for p in pieces for block in p.blocks])
        buckets = [b[-1] for b in token_buckets(self._build) if any(each.tokens in b for each in passes)]
        return Coverage(
            graphs=tuple(sorted(reached)),
            shared_pass=any(len(each.samples) > 1 for each in self._filled),
            buckets=tuple(buckets),
            longest_segment=max(len(piece.tree.prefix) for piece in pieces),
            each_alone=not self._setup.bundle.is_slim,
        )

    def each_alone(self) -> Iterator[Finding]:
        """Give each engine and kernel the inputs that its emulation had, in every one of the passes."""
        bundle = self._setup.bundle
        if bundle.is_slim:
            yield Note("A slim bundle has no graphs to emulate, so its engines were not compared one by one.")
            return
        passes = {
            each: Pass(each.pieces(), bundle.manifest, graphs_of(self._backend))
            for each in (*self._singles, *self._filled)
        }
        for graph, runs in emulate_graphs(bundle, [sample.piece for sample in self._samples]):
            place = f"{graph.name} alone"
            with self._setup.timeline.activity(f"verify {self._target} {place}"):
                try:
                    check = self._head_alone if graph.role == "head" else self._graph_alone
                    yield from check(graph, place, runs, passes)
                except BackendError as error:
                    yield Check.from_faults(self._target, "structure", place, [str(error)])
                    return

    def whole_passes(self) -> Iterator[Finding]:
        """Run the passes as a service does, and check the logits of every request in them."""
        name, backend = self._target, self._backend
        # A probe has no frozen logits. It must repeat those that it gave beside a case that has.
        order = sorted(
            (*self._filled, *self._singles), key=lambda each: not any(sample.case for sample in each.samples)
        )
        probed: dict[Sample, Floats] = {}
        labelled = []
        with self._setup.timeline.activity(f"verify {name} passes of every size"):
            for probe_pass in order:
                packed = Pass(probe_pass.pieces(), self._setup.bundle.manifest, backend.graphs)
                try:
                    blocks = packed.logits(backend.run(packed.program))
                except BackendError as error:
                    yield Check.from_faults(name, "structure", "whole passes", [str(error)])
                    return
                for number, sample in enumerate(probe_pass.samples, 1):
                    for trimmed in sample.piece.blocks:
                        _, logits = next(blocks)
                        case = sample.case
                        expected = (
                            case.frozen.logits[trimmed.index] if case else probed.setdefault(sample, logits)
                        )
                        gates = self._setup.gates.of_case(sample.name).at(Precision.BF16)
                        label = f"block {trimmed.block.name} of request {number}, {probe_pass.label(sample)}"
                        pair = Pair(expected, logits, gates.tensors.get(trimmed.head))
                        labelled.append((trimmed.head, label, pair))
        for head, pairs in grouped(labelled):
            gate = self._setup.gates.at(Precision.BF16).tensors.get(head)
            yield from compare_or_fail(name, "logits", f"{head} in whole passes", pairs, gate)

    def _head_alone(
        self, graph: Graph, place: str, runs: _Runs, passes: Mapping[ProbePass, Pass]
    ) -> Iterator[Finding]:
        """Hold a head to the FP32 gate, since it computes in FP32 everywhere."""
        pairs = {}
        for probe_pass in self._singles:
            for name, values in self._run(graph, probe_pass, passes[probe_pass], runs).items():
                (sample,) = probe_pass.samples
                exact = runs[sample.piece].outputs[name].exact
                gate = self._setup.gates.of_case(sample.name).heads_alone.get(graph.name)
                pairs[f"{sample.name}, output {name}"] = Pair(exact, values.reshape(len(values), -1), gate)
        yield from compare_or_fail(
            self._target, "alone", place, pairs, self._setup.gates.heads_alone.get(graph.name)
        )

    def _graph_alone(
        self, graph: Graph, place: str, runs: _Runs, passes: Mapping[ProbePass, Pass]
    ) -> Iterator[Finding]:
        limits = dict(zip(runs, limits_for([run.outputs for run in runs.values()]), strict=True))
        found: list[tuple[str, LayerErrors]] = []
        for probe_pass in self._singles if graph.role == "encoder" else passes:
            for name, values in self._run(graph, probe_pass, passes[probe_pass], runs).items():
                own = [limits[sample.piece][name] for sample in probe_pass.samples]
                parts = np.split(values, np.cumsum([len(each.exact) for each in own])[:-1])
                for sample, limit, part in zip(probe_pass.samples, own, parts, strict=True):
                    where = f"In {probe_pass.label(sample)}, {name}"
                    if not np.isfinite(part).all():
                        yield Check(self._target, "alone", place, False, f"{where} holds NaN or an infinity.")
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
            results |= self._backend.run(Program(step.alone(joined).steps, fetch))
        return results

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


def _buckets(build: Build, mode: Mode) -> list[range]:
    """List the buckets to fill: all, or in fast mode two short ones and the first of each later profile."""
    buckets = token_buckets(build)
    starts = {profile.limits["tokens"] + 1 for profile in build.profiles}
    return (
        buckets
        if mode != "fast"
        else [b for b in buckets if b in buckets[:1] or b.start in starts or 512 in b]
    )
