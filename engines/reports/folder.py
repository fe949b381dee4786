"""Writes a verification's report: the files that every report has, and Polygraphy's."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from s1rt.engines.reports.data import as_json
from s1rt.engines.reports.junit import as_junit
from s1rt.engines.reports.markdown import as_markdown
from s1rt.engines.reports.page import as_page
from s1rt.engines.reports.parts.files import NOTICE, PAGE, SIGNATURE, clear_folder, write_files, writing_to
from s1rt.engines.reports.polygraphy_files import POLYGRAPHY, write_engine_commands, write_polygraphy_files
from s1rt.engines.verify.results import Verification
from s1rt.runtime.files.atomic import write_atomically


def prepare_report_folder(folder: Path, bundle: Path) -> None:
    clear_folder(folder, [bundle], [POLYGRAPHY])
    with writing_to(folder):
        _sign(folder / POLYGRAPHY)  # now, so that the next run can clear whatever a crash leaves in it


def write_report(verification: Verification, folder: Path) -> None:
    """Write every file of a report, into a folder that `prepare_report_folder` made ready."""
    with writing_to(folder):
        polygraphy_commands = write_polygraphy_files(verification, folder)
        engine_commands = write_engine_commands(verification, folder)
        _sign(folder / POLYGRAPHY, polygraphy_commands, engine_commands)
        if [path.name for path in (folder / POLYGRAPHY).iterdir()] == [NOTICE]:
            shutil.rmtree(folder / POLYGRAPHY)
    write_files(
        folder,
        page=as_page(verification, polygraphy_commands, engine_commands),
        summary=as_markdown(_publishable(verification)),
        junit=as_junit(_publishable(verification)),
        data=as_json(verification),
    )


def _publishable(verification: Verification) -> Verification:
    """Leave out all that may quote a user's requests, for the files that CI shows to everyone."""
    if not verification.quotes_traffic:
        return verification
    hidden = f"See {PAGE}."
    checks = (replace(check, detail=check.detail and hidden) for check in verification.checks)
    changes = (replace(each, description=hidden) for each in verification.changes)
    return replace(verification, checks=tuple(checks), changes=tuple(changes))


def _sign(polygraphy: Path, commands: Sequence[str] = (), on_gpu: Sequence[str] = ()) -> None:
    notice = f"This folder is part of an {SIGNATURE}. The next report deletes it, with all that is in it.\n"
    if commands:
        notice += "\n\n".join(["To repeat the comparison, run these in the folder above:", *commands]) + "\n"
    if on_gpu:
        notice += (
            "\n".join(["\nOn a GPU, these run each engine with Polygraphy's own runner:\n", *on_gpu]) + "\n"
        )
    write_atomically(polygraphy / NOTICE, notice.encode(errors="surrogateescape"))
