"""Verifies a bundle: the order of the checks, and the verdict."""

import contextlib
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

from s1rt.engines.verify import integrity, judge, targets
from s1rt.engines.verify.cases import (
    PlannedCase,
    blind_spots,
    cases_from_cpu_graphs,
    plan_cases,
    unfrozen_audit_requests,
)
from s1rt.engines.verify.integrity import FileSnapshot
from s1rt.engines.verify.results import (
    Change,
    Check,
    ComparedArrays,
    Finding,
    GraphInputs,
    Hardware,
    Note,
    Scope,
    Target,
    Verification,
)
from s1rt.engines.verify.run import GraphError
from s1rt.engines.verify.targets import TargetBackend
from s1rt.export.frozen.format import DamagedError, Frozen
from s1rt.export.frozen.gates import require_tightening
from s1rt.export.frozen.read import read_frozen
from s1rt.export.storage.cache import tool_versions
from s1rt.runtime.backends.names import BackendChoice
from s1rt.runtime.backends.ort.session import onnx_runtime
from s1rt.runtime.bundle.bundle import FROZEN, Bundle
from s1rt.runtime.errors import BundleError
from s1rt.runtime.families.registry import family_named
from s1rt.runtime.loading import open_planner
from s1rt.runtime.progress import Timeline
from s1rt.runtime.requests.samples import Mode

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
    timeline = timeline or Timeline()
    start = timeline.now()
    snapshot = FileSnapshot.of_manifest(folder)
    bundle = Bundle.open(folder)

    findings: list[Finding] = []
    first_result = None
    with contextlib.closing(_run_checks(bundle, snapshot, options, timeline)) as stream:
        for finding in stream:
            findings.append(finding)
            if isinstance(finding, Check):
                listener(finding)
            elif isinstance(finding, ComparedArrays) and first_result is None:
                first_result = timeline.now() - start

    date = datetime.now(UTC).isoformat(timespec="seconds")
    qualification, notes = integrity.update_qualification(
        bundle,
        _only(Check, findings),
        _only(Hardware, findings),
        options.mode,
        date,
        may_withdraw=options.tighten == 1 and not options.frozen,
    )
    findings += notes
    if options.require_gpu:
        qualified = integrity.check_qualified(qualification)
        findings.append(qualified)
        listener(qualified)

    (scope,) = _only(Scope, findings) or [Scope(bundle.manifest.family, cases=())]
    return Verification(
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
    )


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
        other = FileSnapshot.of_manifest(options.frozen) if options.frozen else None
        try:
            frozen = read_frozen(options.frozen) if options.frozen else _own_frozen(bundle)
        except DamagedError as error:
            yield Check.from_faults(targets.BUNDLE.name, "files", "frozen tensors", [str(error)])
            return
        if other:
            snapshots.append(other.with_files(frozen.files))
    yield integrity.check_same_checkpoint(bundle, frozen)

    gates = frozen.gates or _own_frozen(bundle).gates
    assert gates is not None
    if options.tighten < 1:
        yield Note(f"The frozen gates were multiplied by {options.tighten}.")
    planner = open_planner(bundle, **family_named(bundle.manifest.family).frozen_options)
    setup = judge.Setup(bundle, planner, frozen, gates.scaled(options.tighten), options.mode, timeline)
    yield from _check_targets(setup, backends)

    with timeline.activity("hash the files again"):
        yield integrity.check_unchanged(snapshots)


def _check_targets(setup: judge.Setup, backends: Sequence[TargetBackend]) -> Iterator[Finding]:
    """Check each target that can run here, cheapest first."""
    bundle, timeline = setup.bundle, setup.timeline
    runnable = {backend.target: backend for backend in backends if not backend.target.skipped}
    yield targets.SCORING
    if targets.CPU in runnable:
        yield targets.HEADS

    frozen_cases = setup.frozen.cases[: 1 if setup.mode == "fast" else None]
    cases, faults = plan_cases(frozen_cases, setup.planner, bundle.manifest)
    yield from judge.check_scoring(setup, cases, faults)
    if not cases:
        yield Scope(setup.planner.name, cases=())
        return

    yield from (backend.target for backend in backends)
    if targets.CPU in runnable:
        yield from judge.check_heads_alone(setup, cases)
    if targets.BF16 in runnable:
        with timeline.activity("tie engines and twins to their graphs"):
            yield integrity.check_engines_match_graphs(bundle)
            yield integrity.check_bf16_matches_fp32(bundle)

    audit_cases: list[PlannedCase] = []
    for target, backend in runnable.items():
        yield from judge.check_model(setup, backend, [*cases, *audit_cases])
        # These come after the CPU graphs' own check, which would otherwise compare them with themselves.
        if setup.mode == "audit" and target == targets.CPU:
            audit_cases, findings = _make_audit_cases(setup)
            yield from findings
    yield from map(Note, blind_spots(cases, setup.gates, bundle.manifest))
    yield Scope(setup.planner.name, tuple(case.name for case in (*cases, *audit_cases)))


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
    if bundle.is_slim:
        raise BundleError(f"{bundle.folder} was slimmed, and has no frozen tensors. Verify the full bundle.")
    return read_frozen(bundle.folder / FROZEN)


def _only(kind: type[T], findings: Sequence[Finding]) -> tuple[T, ...]:
    return tuple(finding for finding in findings if isinstance(finding, kind))
