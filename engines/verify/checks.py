"""The checks that compute something, on one bundle and one set of frozen cases."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from s1rt.engines.verify import targets
from s1rt.engines.verify.answers import response_differences
from s1rt.engines.verify.borrowing import borrowed_trials
from s1rt.engines.verify.comparing import Limits
from s1rt.engines.verify.coverage import missing_recordings
from s1rt.engines.verify.findings import Findings
from s1rt.engines.verify.judging import Judge
from s1rt.engines.verify.running import Finished, run_by_graph, run_on_device
from s1rt.engines.verify.targets import Runner
from s1rt.engines.verify.trials import MismatchError, Replay, Trial, passes_of, shared_passes
from s1rt.export.frozen.format import FINAL, Frozen
from s1rt.export.frozen.gates import Gates
from s1rt.runtime.backends.contract import Backend
from s1rt.runtime.backends.ort.cpu import CpuBackend
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.bundle.precision import Precision
from s1rt.runtime.bundle.shapes import shared_limits
from s1rt.runtime.errors import BackendError, RequestError
from s1rt.runtime.execution.packing import Size
from s1rt.runtime.execution.passes import Pass
from s1rt.runtime.families.registry import family_named
from s1rt.runtime.plan import Planner
from s1rt.runtime.requests.samples import Mode
from s1rt.scoring.arrays import Floats


@dataclass(eq=False)
class Checks:
    bundle: Bundle
    planner: Planner
    frozen: Frozen
    gates: Gates
    mode: Mode
    findings: Findings
    trials: list[Trial] = field(default_factory=list)
    borrowed: list[Trial] = field(default_factory=list)

    def plan_cases(self) -> None:
        """Each request must give the frozen tokens, and the frozen logits the frozen answer."""
        faults, last = [], self.bundle.manifest.last_stage
        for case in self.frozen.cases[: 1 if self.mode == "fast" else None]:
            recordings = {last if name == FINAL else name: each for name, each in case.recordings.items()}
            try:
                self.trials.append(
                    Trial.of(replace(case, recordings=recordings), self.planner, self.bundle.manifest)
                )
            except MismatchError as error:
                faults.append(str(error))
        name = targets.SCORING.name
        self.findings.require_none(name, "structure", "tokens", faults)
        self.findings.require_none(
            name,
            "structure",
            "recordings",
            missing_recordings(self.trials, self.frozen, self.bundle.manifest),
        )
        if self.trials:
            self.findings.require_none(name, "answers", "responses", self._scoring_faults())

    def heads_alone(self) -> None:
        manifest, backend = self.bundle.manifest, CpuBackend(self.bundle)
        last, heads = manifest.last_stage, [graph for graph in manifest.graphs if graph.role == "head"]
        replays = self._replays(
            [t for t in self.trials if last in t.case.recordings], backend, targets.HEADS.name
        )
        if not replays:
            return
        try:
            for replay in replays:
                replay.supply(last, replay.trial.case.recordings[last])
        except MismatchError as error:
            self.findings.require_none(targets.HEADS.name, "structure", "inputs", [str(error)])
            return
        limits = {head: Limits(limit) for head, limit in self.gates.heads_alone.items()}
        if not self.frozen.exact:
            limits = {name: Limits.of(gate, exact=False) for name, gate in self.gates.tensors.items()}
        judge = Judge(targets.HEADS.name, True, self.gates, manifest, replays, self.findings)
        if judge.graphs(run_by_graph(self.bundle, backend, passes_of(replays), heads), heads):
            judge.logits(limits)

    def borrow_audit_cases(self) -> None:
        frozen = [case.request for case in self.frozen.cases]
        samples = family_named(self.bundle.manifest.family).samples
        usual = samples("standard", self.planner)
        wanted = {
            n: body
            for n, body in samples("audit", self.planner).items()
            if n not in usual and body not in frozen
        }
        if not wanted:
            return
        try:
            with self.findings.timeline.activity("run the audit cases on the CPU graphs"):
                self.borrowed = borrowed_trials(self.bundle, self.planner, wanted)
        except MismatchError as error:
            self.findings.require_none(targets.CPU.name, "structure", "audit cases", [str(error)])
            return
        self.findings.notes.append(
            f"These cases are not frozen, so the CPU graphs stood in for the reference: {', '.join(wanted)}. "
            "`s1rt freeze --mode audit` freezes them."
        )

    def whole_model(self, runner: Runner) -> None:
        name, manifest = runner.target.name, self.bundle.manifest
        try:
            backend = runner.start(self.bundle)
        except BackendError as error:
            self.findings.require_none(name, "structure", "loading", [str(error)])
            return
        with contextlib.closing(backend):
            self.findings.hardware[name] = backend.hardware
            # The CPU graphs are not compared with their own results.
            replays = self._replays(
                [*self.trials, *(self.borrowed if name != targets.CPU.name else ())], backend, name
            )
            if not replays:
                self.findings.require_none(name, "structure", "cases", ["No case fits its largest pass."])
                return
            capacity = Size.capacity(shared_limits(manifest, backend.limits["tokens"]))
            groups = shared_passes(replays, capacity) if self.mode == "audit" else []
            shared: dict[Pass, dict[str, Floats]] = {
                Pass(group, manifest, backend.graphs): {} for group in groups
            }
            passes = passes_of(replays) | shared
            if runner.target.evidence == "run on a GPU":
                run = run_on_device(self.bundle, backend, passes)
            else:
                run = run_by_graph(self.bundle, backend, passes, manifest.graphs)
            if name == targets.TWINS.name:
                run = self._keeping_inputs(run, *next(iter(passes.items())))

            exact = backend.precision is Precision.FP32 and self.frozen.exact
            judge = Judge(name, exact, self.gates, manifest, replays, self.findings)
            if judge.graphs(run, manifest.graphs):
                judge.logits({head: Limits.of(gate, exact) for head, gate in self.gates.tensors.items()})
                judge.answers()
                judge.packed_against_alone(shared, groups)

    def _scoring_faults(self) -> Iterator[str]:
        for trial in self.trials:
            response = trial.plan.respond(trial.case.logits)
            for difference in response_differences(trial.case.response, response, self.gates.scoring):
                yield f"In {trial.case.name}, {difference}."

    def _replays(self, trials: Sequence[Trial], backend: Backend, target: str) -> list[Replay]:
        replays = []
        for trial in trials:
            try:
                replays.append(
                    Replay(trial, Size.capacity(backend.limits), self.bundle.manifest, backend.graphs)
                )
            except RequestError:
                limit = backend.limits["tokens"]
                self.findings.notes.append(
                    f"{target} skipped {trial.case.name}, which needs over {limit} tokens."
                )
        return replays

    def _keeping_inputs(
        self, run: Iterator[Finished], packed: Pass, outputs: dict[str, Floats]
    ) -> Iterator[Finished]:
        for finished in run:
            for step in (step for step in packed.program.steps if step.graph == finished.graph.name):
                self.findings.inputs[step.graph] = step.feed(outputs)
            yield finished
