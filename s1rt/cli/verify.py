"""The `verify` command."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.text import Text
from typer import Exit, Option

from s1rt.cli import options
from s1rt.cli.console import CHECK_FAILED, print_json, stderr, stdout
from s1rt.runtime.backends.names import BackendChoice
from s1rt.runtime.backends.ort.session import onnx_runtime
from s1rt.runtime.errors import require
from s1rt.runtime.progress import Timeline

if TYPE_CHECKING:
    from s1rt.engines.verify.results import Check, Verification

VerifyBackend = Annotated[
    BackendChoice,
    Option(help="What to run besides the checks on the CPU. `auto` runs the engines if there is a GPU."),
]


def verify(
    bundle: options.BundlePath,
    backend: VerifyBackend = "auto",
    mode: options.ModeOption = "standard",
    frozen: Annotated[Path | None, Option(help="Frozen tensors to use in place of the bundle's own.")] = None,
    report: options.Report = None,
    require_gpu: Annotated[
        bool, Option("--require-gpu", help="Fail unless these engines have passed on a GPU, with no gap.")
    ] = False,
    tighten: Annotated[float, Option(help="Multiply every gate by this factor, of at most 1.")] = 1.0,
    tighten_int8: Annotated[float, Option(help="The same, for INT8's budgets alone.")] = 1.0,
    device: options.Device = 0,
    as_json: options.AsJson = False,
) -> None:
    """Compare a bundle's graphs and engines with frozen tensors. Exits 1 on a mismatch."""
    require_verifier()
    from s1rt.engines.reports.verification import prepare_report_folder, write_verification
    from s1rt.engines.verify import verify as verifier

    if report:
        prepare_report_folder(report, bundle)
    chosen = verifier.VerifyOptions(backend, mode, frozen, require_gpu, tighten, device, tighten_int8)
    verification = verifier.verify(bundle, chosen, Timeline(), check_printer())
    if report:
        write_verification(verification, report)
    print_verdict(verification, report, as_json)


def require_verifier() -> None:
    onnx_runtime()
    require("s1rt.engines.verify.verify", "verify")
    require("s1rt.engines.reports.verification", "verify")


def check_printer() -> Callable[["Check"], None]:
    announced = False

    def show(check: "Check") -> None:
        nonlocal announced
        if not announced:
            stderr.print("Verifying. Results are preliminary until the verdict.")
            announced = True
        _show(check)

    return show


def print_verdict(verification: "Verification", report: Path | None, as_json: bool) -> None:
    """Print what a verification found, and exit with 1 if it failed."""
    from s1rt.engines.reports.verification import as_json as json_of

    if as_json:
        print_json(json_of(verification))
    else:
        _show_verdict(verification)
    if report:
        stderr.print(f"Report: {report / 'report.html'}")
    if not verification.passed:
        raise Exit(CHECK_FAILED)


def _show(check: "Check") -> None:
    from s1rt.evaluate.results import number

    measured = f"{number(check.worst.error):>8} of {number(check.worst.limit):8}" if check.worst else ""
    line = (
        f"  {check.target:9}{check.place:22} {measured}{' (cached)' if check.cached else ''} {check.detail}"
    )
    stderr.print(
        Text.assemble(("  ok  ", "green") if check.passed else ("  FAIL", "bold red"), line.rstrip())
    )


def _show_verdict(verification: "Verification") -> None:
    from s1rt.engines.reports.verification import standing

    failed = sum(not check.passed for check in verification.checks)
    counts = f"{len(verification.checks)} checks, {len(verification.cases)} cases, {verification.mode} mode"
    if first := verification.first_failure:
        lines = [f"First failure: {first.target}, {first.place}. {first.detail}"]
        stdout.print(f"FAILED: {failed} of {counts}", style="bold red")
    else:
        lines = []
        stdout.print(f"PASSED: {standing(verification)}; {counts}", style="bold green")
    for change in verification.changes:
        lines.append(f"Changed in {change.target}: {change.case}, {change.question}. {change.description}")
        for sign, spans in (("-", change.lost), ("+", change.gained)):
            lines += [
                f"  {sign} {s.label} {s.start}-{s.end} {change.text[s.start : s.end][:60]!r}" for s in spans
            ]
    lines += [
        f"Not run: {target.title}. {target.skipped}" for target in verification.targets if target.skipped
    ]
    if record := verification.qualification:
        lines.append(f"These engines {record.summary}.")
    for line in (*lines, *verification.notes):
        stdout.print(line, soft_wrap=True)
