"""Verifies a bundle: the order of the checks, and the verdict."""

import contextlib
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path
from typing import TypeVar

from s1rt.engines.verify import integrity, judge, targets
from s1rt.engines.verify.calibration import frozen_planner
from s1rt.engines.verify.cases import (
    PlannedCase,
    blind_spots,
    cases_from_cpu_graphs,
    fits,
    plan_cases,
    unfrozen_audit_requests,
)
from s1rt.engines.verify.device import DeviceChecks
from s1rt.engines.verify.int8 import check_int8
from s1rt.engines.verify.integrity import FileSnapshot
from s1rt.engines.verify.kernels import check_kernels
from s1rt.engines.verify.probes import covering
from s1rt.engines.verify.results import (
    FROZEN_TENSORS,
    Change,
    Check,
    ComparedArrays,
    EnginesRun,
    Finding,
    GraphInputs,
    Note,
    Scope,
    Target,
    Verification,
)
from s1rt.engines.verify.run import GraphError
from s1rt.engines.verify.targets import TargetBackend
from s1rt.runtime.backends.contract import Backend
from s1rt.runtime.backends.names import BackendChoice
from s1rt.runtime.backends.ort.session import onnx_runtime
from s1rt.runtime.bundle.bundle import FROZEN, Bundle
from s1rt.runtime.bundle.verdict import Verdict, write_verdict
from s1rt.runtime.errors import BackendError, BundleError, UnavailableError
from s1rt.runtime.plan import Mode
from s1rt.runtime.progress import Timeline
from s1rt.store.cache import not_keeping, tool_versions
from s1rt.store.frozen.format import DamagedError, Frozen
from s1rt.store.frozen.gates import require_tightening
from s1rt.store.frozen.read import read_frozen
from s1rt.store.qualification import GpuRun, Qualification

T = TypeVar("T")


@dataclass(frozen=True)
class VerifyOptions:
    backend: BackendChoice = "auto"
    """The graphs are always checked on the CPU. "auto" adds the engines where there is a GPU."""
    mode: Mode = "standard"
    frozen: Path | None = None
    """In place of the bundle's own frozen tensors."""
    require_gpu: bool = False
    tighten: float = 1.0
    """Multiplies every gate."""
    device: int = 0
    tighten_int8: float = 1.0
    """Multiplies INT8's budgets alone."""

    @property
    def unusual(self) -> tuple[str, ...]:
        """Name the options that change what a bundle is held to."""
        flags = {"--frozen": self.frozen, "--require-gpu": self.require_gpu}
        factors = {"--tighten": self.tighten, "--tighten-int8": self.tighten_int8}
        return *filter(flags.get, flags), *(f"{flag} {x:g}" for flag, x in factors.items() if x < 1)


def verify(
    folder: Path,
    options: VerifyOptions,
    timeline: Timeline | None = None,
    listener: Callable[[Check], None] = lambda _: None,
) -> Verification:
    """Run every check on the bundle in `folder`, and return what they found.

    `listener` hears each check as it finishes. Those results are preliminary: the files are hashed again at
    the end, and the verification fails if one of them changed meanwhile.
    """
    require_tightening(options.tighten)
    require_tightening(options.tighten_int8)
    timeline = timeline or Timeline()
    start = timeline.now()
    snapshot = FileSnapshot.of_manifest(folder)
    bundle = Bundle.open(folder)
    if options.tighten_int8 < 1:
        bundle.require_int8()
        if not bundle.holds("int8"):
            raise BundleError(
                f"{folder} was slimmed, and has no INT8 graphs to tighten. Use the full bundle."
            )

    findings: list[Finding] = []
    first_result = None
    with (
        not_keeping("outputs") if options.frozen else contextlib.nullcontext(),
        contextlib.closing(_run_checks(bundle, snapshot, options, timeline)) as stream,
    ):
        for finding in stream:
            findings.append(finding)
            if isinstance(finding, Check):
                listener(finding)
            elif isinstance(finding, ComparedArrays) and first_result is None:
                first_result = timeline.now() - start

    date = datetime.now(UTC).isoformat(timespec="seconds")
    qualification, notes = _record(bundle, findings, options, date)
    findings += notes
    findings += map(Note, qualification.notices(bundle.manifest) if qualification else ())
    qualified = integrity.check_qualified(bundle, qualification, options.mode)
    if options.require_gpu:
        findings.append(qualified)
        listener(qualified)

    (scope,) = _only(Scope, findings) or [Scope(bundle.manifest.family, cases=())]
    verification = Verification(
        bundle=str(folder),
        model=scope.model,
        source=bundle.manifest.source,
        build=bundle.manifest.build,
        frozen=str(options.frozen or folder / FROZEN),
        mode=options.mode,
        cases=scope.cases,
        date=date,
        tools=tool_versions("polygraphy") | {"onnxruntime": onnx_runtime().__version__},
        targets=_only(Target, findings),
        checks=_only(Check, findings),
        changes=_only(Change, findings),
        notes=tuple(note.text for note in _only(Note, findings)),
        qualification=qualification,
        activities=tuple(timeline.activities),
        first_result_seconds=first_result,
        seconds=timeline.now() - start,
        compared=_only(ComparedArrays, findings),
        twin_inputs=_only(GraphInputs, findings),
        qualified=qualified.passed,
        quotes_traffic=options.frozen is not None,
    )
    if verification.cases or not verification.passed:  # a check of the files alone adds nothing to a pass
        with contextlib.suppress(OSError):  # a bundle that is read-only keeps the verdict that it has
            write_verdict(
                bundle, Verdict(verification.passed, date, options.mode, qualified.passed, options.unusual)
            )
    return verification


def _record(
    bundle: Bundle, findings: Sequence[Finding], options: VerifyOptions, date: str
) -> tuple[Qualification | None, list[Note]]:
    """Record a pass on a GPU. Only wrong numbers, under the bundle's own gates, count as a failure there."""
    runs, passed, wrong_on = _only(EnginesRun, findings), None, None
    if runs and all(check.passed for check in _only(Check, findings)):
        passed = GpuRun(runs[0].gpu, options.mode, date, runs[0].coverage)
    elif options.tighten == 1 and not options.frozen:
        wrong_on = next((run.gpu for run in runs if run.wrong_numbers), None)
    return integrity.update_qualification(bundle, options.mode, passed, wrong_on)


def _run_checks(
    bundle: Bundle, manifest: FileSnapshot, options: VerifyOptions, timeline: Timeline
) -> Generator[Finding, None, None]:
    """Check the files, then what they compute, then the files again. Damaged files end the run."""
    snapshots = [manifest.with_files(bundle.manifest.files)]
    backends = targets.backends_for(bundle, options.backend, options.mode, options.device)
    yield targets.BUNDLE
    with timeline.activity("hash the files"):
        yield (hashes := integrity.check_hashes(bundle, snapshots[0]))
        if not hashes.passed:
            return
        if options.require_gpu and not (options.frozen or bundle.files_under(FROZEN)):
            yield Note("This slim bundle has no frozen tensors. Only its files and its record were checked.")
            return
        other = FileSnapshot.of_manifest(options.frozen) if options.frozen else None
        try:
            frozen = read_frozen(options.frozen) if options.frozen else _own_frozen(bundle)
        except DamagedError as error:
            yield Check.from_faults(targets.BUNDLE.name, "files", FROZEN_TENSORS, [str(error)])
            return
        if other:
            snapshots.append(other.with_files(frozen.files))
    yield integrity.check_same_checkpoint(bundle, frozen)

    gates = frozen.gates or _own_frozen(bundle).gates
    assert gates is not None
    if options.tighten < 1:
        yield Note(f"The frozen gates were multiplied by {options.tighten}.")
    if options.tighten_int8 < 1:
        yield Note(f"INT8's budgets were multiplied by {options.tighten_int8}.")
    planner = yield from frozen_planner(bundle, frozen)
    scaled = gates.scaled(options.tighten).with_int8_scaled(options.tighten_int8)
    setup = judge.Setup(bundle, planner, frozen, scaled, options.mode, timeline, options.tighten)
    yield from _check_targets(setup, backends, options)

    with timeline.activity("hash the files again"):
        yield integrity.check_unchanged(snapshots)


def _check_targets(
    setup: judge.Setup, backends: Sequence[TargetBackend], options: VerifyOptions
) -> Iterator[Finding]:
    """Check each target that can run here, cheapest first."""
    bundle, timeline, fast = setup.bundle, setup.timeline, setup.mode == "fast"
    runnable = {backend.target: backend for backend in backends if not backend.target.skipped}
    yield targets.SCORING
    if targets.CPU in runnable:
        yield targets.HEADS

    only_first = fast and targets.ENGINES not in runnable
    planned, faults = plan_cases(
        setup.frozen.cases[: 1 if only_first else None], setup.planner, bundle.manifest
    )
    yield from judge.check_scoring(setup, planned, faults)
    if not planned:
        yield Scope(setup.planner.name, cases=())
        return

    cases = planned[:1] if fast else planned
    if targets.CPU in runnable:
        yield from judge.check_heads_alone(setup, cases)
    if targets.BF16 in runnable:
        with timeline.activity("tie engines and twins to their graphs"):
            yield integrity.check_engines_match_graphs(bundle)
            yield from integrity.check_kernels_compiled(bundle)
            yield integrity.check_bf16_matches_fp32(bundle)
        yield from check_kernels(bundle.manifest, timeline)

    audit_cases: list[PlannedCase] = []
    used: list[PlannedCase] = []
    for source in backends:
        backend = _load(source, bundle, insist=options.backend != "auto")
        if isinstance(backend, Check):
            yield from (source.target, backend)
            continue
        if isinstance(backend, str):
            yield replace(source.target, skipped=backend)
            if not (used or options.require_gpu) and source is backends[-1]:
                raise BackendError(
                    f"Nothing in {bundle.folder} can run here. Verify the full bundle. {backend}"
                )
            continue
        yield source.target
        own = [*(covering(planned) if fast and source.has_engines else cases), *audit_cases]
        with contextlib.closing(backend):
            yield from _check_target(setup, source, backend, own)
        used += [case for case in own if case not in used]
        # These come after the CPU graphs' own check, which would otherwise compare them with themselves.
        if setup.mode == "audit" and source.target == targets.CPU:
            audit_cases, findings = _make_audit_cases(setup)
            yield from findings
    if used:
        yield from map(Note, blind_spots([case for case in used if case in planned], bundle.manifest))
    yield Scope(setup.planner.name, tuple(case.name for case in used))


def _load(source: TargetBackend, bundle: Bundle, insist: bool) -> Backend | str | Check:
    """Start a target's backend, or return the reason to skip it, or the check that it failed.

    A busy GPU or another TensorRT is no fault of the bundle. An engine or kernel that breaks on loading is.
    """
    try:
        return source.target.skipped or source.load(bundle)
    except UnavailableError as error:
        if insist:
            raise
        return str(error)
    except BackendError as error:
        return Check.from_faults(source.target.name, "structure", "loading", [str(error)])


def _check_target(
    setup: judge.Setup, source: TargetBackend, backend: Backend, cases: Sequence[PlannedCase]
) -> Iterator[Finding]:
    name, fitting = source.target.name, [case for case in cases if fits(case, backend)]
    for case in (case for case in cases if case not in fitting):
        yield Note(f"{name} skipped {case.name}, which needs over {backend.limits['tokens']} tokens.")
    if not fitting:
        yield Check.from_faults(name, "structure", "cases", ["No case fits its largest pass."])
        return
    chained = judge.check_model(setup, name, backend, source.run, fitting)
    if source.target == targets.INT8:  # the products come first, so that the first failure names the cause
        chained = chain(check_int8(setup, backend, fitting[0]), chained)
    if not source.has_engines:
        yield from chained
        return
    # Each engine alone comes first, so that the first failure names the one at fault.
    on_device, wrong_numbers = DeviceChecks(setup, name, backend, fitting), False
    for finding in chain(on_device.each_alone(), chained, on_device.whole_passes()):
        wrong_numbers |= isinstance(finding, Check) and finding.is_numeric and not finding.passed
        yield finding
    yield EnginesRun(backend.hardware, on_device.coverage, wrong_numbers)


def _make_audit_cases(setup: judge.Setup) -> tuple[list[PlannedCase], list[Finding]]:
    """Make the audit's cases that were not frozen, with a note that says so or a check that says why not."""
    requests = unfrozen_audit_requests(setup.bundle, setup.planner, setup.frozen)
    if not requests:
        return [], []
    try:
        with setup.timeline.activity("run the audit cases on the CPU graphs"):
            cases = cases_from_cpu_graphs(setup.bundle, setup.planner, requests)
    except GraphError as error:
        return [], [Check.from_faults(targets.CPU.name, "structure", "audit cases", [str(error)])]
    note = Note(
        f"These cases are not frozen, so the CPU graphs stood in for the reference: {', '.join(requests)}. "
        "`s1rt freeze --mode audit` freezes them."
    )
    return cases, [note]


def _own_frozen(bundle: Bundle) -> Frozen:
    if not bundle.files_under(FROZEN):
        raise BundleError(f"{bundle.folder} was slimmed, and has no frozen tensors. Verify the full bundle.")
    return read_frozen(bundle.folder / FROZEN)


def _only(kind: type[T], findings: Sequence[Finding]) -> tuple[T, ...]:
    return tuple(finding for finding in findings if isinstance(finding, kind))
