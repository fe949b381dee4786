"""Keeps a bundle's GPU qualification in step with what a verification found."""

from typing import get_args

from s1rt.engines.qualification import Qualification, qualified_files, read_qualification, write_qualification
from s1rt.engines.verify import targets
from s1rt.engines.verify.findings import Findings
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.bundle.formats import QUALIFICATION
from s1rt.runtime.requests.samples import Mode


def qualify(
    bundle: Bundle, mode: Mode, findings: Findings, date: str, withdraw: bool
) -> Qualification | None:
    """Record a pass on the GPU, unless a more thorough one stands. With `withdraw`, a failure ends it."""
    on_gpu = [check for check in findings.checks if check.target.startswith(targets.ENGINES.name)]
    earlier, modes = read_qualification(bundle), get_args(Mode)
    if not on_gpu:
        return earlier
    if withdraw and not all(check.passed for check in on_gpu):
        record = None
    elif all(check.passed for check in findings.checks) and not (
        earlier and modes.index(earlier.mode) > modes.index(mode)
    ):
        record = Qualification(findings.hardware[targets.ENGINES.name], mode, date, qualified_files(bundle))
    else:
        return earlier
    try:
        if record:
            write_qualification(bundle, record)
        else:
            (bundle.folder / QUALIFICATION).unlink(missing_ok=True)
    except OSError as error:
        findings.notes.append(
            f"{bundle.folder} cannot take the record of this run on a GPU ({error.strerror}), so "
            "`--require-gpu` will not know of it later. Verify a copy that can be written."
        )
    return record
