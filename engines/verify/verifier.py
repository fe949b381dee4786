"""Verifies a bundle: the order of the checks, and the verdict."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import get_args

from s1rt.engines.reports.folder import prepare_report_folder, write_report
from s1rt.engines.verify import targets
from s1rt.engines.verify.checks import Checks
from s1rt.engines.verify.coverage import blind_spots
from s1rt.engines.verify.findings import Findings
from s1rt.engines.verify.pinning import Pin
from s1rt.engines.verify.polygraphy_files import write_polygraphy_files
from s1rt.engines.verify.qualifying import qualify
from s1rt.engines.verify.results import Check, Verification
from s1rt.engines.verify.targets import Runner
from s1rt.engines.verify.ties import engine_faults, twin_faults
from s1rt.export.frozen.format import DamagedError, Frozen
from s1rt.export.frozen.gates import require_tightening
from s1rt.export.frozen.read import read_frozen
from s1rt.export.storage.cache import tool_versions
from s1rt.runtime.backends.names import BackendChoice
from s1rt.runtime.backends.ort.session import onnx_runtime
from s1rt.runtime.bundle.bundle import FROZEN, Bundle
from s1rt.runtime.bundle.manifest import Variant
from s1rt.runtime.errors import BundleError
from s1rt.runtime.families.registry import family_named
from s1rt.runtime.loading import open_planner
from s1rt.runtime.progress import Timeline
from s1rt.runtime.requests.samples import Mode

_BUNDLE = targets.BUNDLE.name


@dataclass(frozen=True)
class Options:
    backend: BackendChoice = "auto"
    """The graphs are always checked on the CPU. "auto" adds the engines where there is a GPU."""
    mode: Mode = "standard"
    frozen: Path | None = None
    """In place of the bundle's own frozen tensors."""
    report: Path | None = None
    require_gpu: bool = False
    tighten: float = 1.0
    """Multiplies every gate."""

    def prepare(self, bundle: Path) -> None:
        """Clear an earlier report, and fail on what is wrong whatever the bundle holds."""
        if self.report:
            if self.report.resolve().is_relative_to(bundle.resolve()):
                raise BundleError(f"{self.report} lies inside the bundle. Write the report elsewhere.")
            prepare_report_folder(self.report)
        require_tightening(self.tighten)


def verify(
    folder: Path,
    options: Options,
    timeline: Timeline | None = None,
    listener: Callable[[Check], None] = lambda _: None,
) -> Verification:
    """`listener` hears each check as it finishes. None of them counts before the files are hashed again."""
    options.prepare(folder)
    findings = Findings(timeline or Timeline(), listener, [targets.BUNDLE])
    start = findings.timeline.now()
    pins = [Pin(path) for path in (folder, options.frozen) if path]
    bundle = Bundle.open(folder)
    pins[0].cover(bundle.manifest.files)
    runners = targets.runners(bundle, options.backend, options.mode)

    checks = _prepare(bundle, options, pins, findings)
    if checks:
        _compute(checks, runners)
        with findings.timeline.activity("hash the files again"):
            findings.require_none(
                _BUNDLE, "files", "unchanged", (fault for pin in pins for fault in pin.faults())
            )

    date = datetime.now(UTC).isoformat(timespec="seconds")
    qualification = qualify(
        bundle, options.mode, findings, date, withdraw=options.tighten == 1 and not options.frozen
    )
    if options.require_gpu:
        fault = "These engines have not passed on a GPU. Run `s1rt verify --backend tensorrt` on one."
        findings.require_none(_BUNDLE, "files", "GPU qualification", [] if qualification else [fault])
    verification = Verification(
        bundle=str(folder),
        model=checks.planner.name if checks else bundle.manifest.family,
        source=bundle.manifest.source,
        build=bundle.manifest.build,
        frozen=str(options.frozen or folder / FROZEN),
        mode=options.mode,
        cases=tuple(trial.case.name for trial in (*checks.trials, *checks.borrowed)) if checks else (),
        date=date,
        tools=tool_versions("polygraphy") | {"onnxruntime": onnx_runtime().__version__},
        targets=tuple(findings.targets),
        checks=tuple(findings.checks),
        changes=tuple(findings.changes),
        notes=tuple(findings.notes),
        qualification=qualification,
        activities=tuple(findings.timeline.activities),
        first_result_seconds=None if findings.first_result is None else findings.first_result - start,
        seconds=findings.timeline.now() - start,
    )
    if options.report:
        write_report(
            verification,
            options.report,
            write_polygraphy_files(options.report, findings.outputs, findings.inputs),
        )
    return verification


def _prepare(bundle: Bundle, options: Options, pins: list[Pin], findings: Findings) -> Checks | None:
    """None if files are damaged, since nothing that is computed from them would mean anything."""
    with findings.timeline.activity("hash the files"):
        if not findings.require_none(_BUNDLE, "files", "hashes", [*_unlisted(bundle), *pins[0].faults()]):
            return None
        try:
            frozen = read_frozen(options.frozen) if options.frozen else _own_frozen(bundle)
        except DamagedError as error:
            findings.require_none(_BUNDLE, "files", "frozen tensors", [str(error)])
            return None
        if options.frozen:
            pins[1].cover(frozen.files)
    foreign = frozen.source_digest not in (None, bundle.manifest.source.digest)
    fault = (
        f"{frozen.folder} was frozen from another checkpoint or adapter than the bundle was exported from."
    )
    findings.require_none(_BUNDLE, "files", "frozen tensors", [fault] if foreign else [])

    gates = frozen.gates or _own_frozen(bundle).gates
    assert gates is not None
    if options.tighten < 1:
        findings.notes.append(f"The frozen gates were multiplied by {options.tighten}.")
    planner = open_planner(bundle, **family_named(bundle.manifest.family).frozen_options)
    return Checks(bundle, planner, frozen, gates.scaled(options.tighten), options.mode, findings)


def _compute(checks: Checks, runners: list[Runner]) -> None:
    bundle, findings = checks.bundle, checks.findings
    running = {runner.target.name: runner for runner in runners if not runner.target.skipped}
    on_cpu = targets.CPU.name in running
    findings.targets += [targets.SCORING, *([targets.HEADS] if on_cpu else [])]
    checks.plan_cases()
    if not checks.trials:
        return
    findings.targets += [runner.target for runner in runners]
    if on_cpu:
        checks.heads_alone()
    if targets.ROUNDED.name in running:
        with findings.timeline.activity("tie engines and twins to their graphs"):
            if build := bundle.manifest.build:
                findings.require_none(_BUNDLE, "structure", "engines", engine_faults(bundle, build))
            else:
                findings.notes.append("The bundle has no engines yet. `s1rt build` adds them.")
            findings.require_none(_BUNDLE, "structure", "twins", *twin_faults(bundle))
    for name, runner in running.items():
        checks.whole_model(runner)
        if checks.mode == "audit" and name == targets.CPU.name:
            checks.borrow_audit_cases()
    findings.notes += blind_spots(checks.trials, checks.gates, bundle.manifest)


def _unlisted(bundle: Bundle) -> list[str]:
    needed = {name for variant in get_args(Variant) for name in bundle.graph_files(variant)}
    absent = [] if bundle.is_slim else sorted(needed - bundle.manifest.files.keys())
    return [f"The manifest has no hash for {name}." for name in absent]


def _own_frozen(bundle: Bundle) -> Frozen:
    if bundle.is_slim:
        raise BundleError(f"{bundle.folder} was slimmed, and has no frozen tensors. Verify the full bundle.")
    return read_frozen(bundle.folder / FROZEN)
