"""Writes a report's files, in a folder that may hold other people's."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from s1rt.engines.reports.data import FORMAT, as_json
from s1rt.engines.reports.junit import as_junit
from s1rt.engines.reports.markdown import as_markdown
from s1rt.engines.reports.page import as_page
from s1rt.engines.reports.polygraphy_files import POLYGRAPHY, write_engine_commands, write_polygraphy_files
from s1rt.engines.verify.results import Verification
from s1rt.runtime.errors import BundleError, S1rtError
from s1rt.runtime.files.atomic import write_atomically

_PAGE, _JSON, _JUNIT, _SUMMARY = "report.html", "report.json", "junit.xml", "summary.md"
_NOTICE = "README.txt"
_SIGNATURE = f'"{FORMAT}"'


def prepare_report_folder(folder: Path, bundle: Path) -> None:
    """Make `folder` ready, and clear an earlier report, so that its verdict cannot outlive a crash."""
    if folder.resolve().is_relative_to(bundle.resolve()):
        raise BundleError(f"{folder} lies inside the bundle. Write the report elsewhere.")
    paths = [folder / name for name in (_PAGE, _JSON, _JUNIT, _SUMMARY, POLYGRAPHY)]
    with _writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for path in filter(_is_ours, paths):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        if foreign := [path.name for path in paths if path.exists() or path.is_symlink()]:
            raise S1rtError(
                f"The report would overwrite {', '.join(foreign)} in {folder}, which no earlier report "
                "wrote. Give --report another folder, such as a new one inside it."
            )
        tempfile.TemporaryFile(dir=folder).close()
        # Signed now, so that the next run can clear whatever a crash leaves in it.
        _sign(folder / POLYGRAPHY)


def write_report(verification: Verification, folder: Path) -> None:
    """Write every file of a report, into a folder that `prepare_report_folder` made ready."""
    with _writing_to(folder):
        polygraphy_commands = write_polygraphy_files(verification, folder)
        engine_commands = write_engine_commands(verification, folder)
    texts = {
        _PAGE: as_page(verification, polygraphy_commands, engine_commands),
        _SUMMARY: as_markdown(verification),
        _JUNIT: as_junit(verification),
        _JSON: json.dumps(as_json(verification), indent=1, ensure_ascii=False) + "\n",
    }
    with _writing_to(folder):
        _sign(folder / POLYGRAPHY, polygraphy_commands, engine_commands)
        if [path.name for path in (folder / POLYGRAPHY).iterdir()] == [_NOTICE]:
            shutil.rmtree(folder / POLYGRAPHY)
        for name, text in texts.items():
            # A path that is not UTF-8 holds lone surrogates, whose escapes are also JSON's.
            write_atomically(folder / name, text.encode(errors="backslashreplace"))


def _sign(polygraphy: Path, commands: Sequence[str] = (), on_gpu: Sequence[str] = ()) -> None:
    notice = f"This folder is part of an {_SIGNATURE}. The next report deletes it, with all that is in it.\n"
    if commands:
        notice += "\n\n".join(["To repeat the comparison, run these in the folder above:", *commands]) + "\n"
    if on_gpu:
        notice += (
            "\n".join(["\nOn a GPU, these run each engine with Polygraphy's own runner:\n", *on_gpu]) + "\n"
        )
    write_atomically(polygraphy / _NOTICE, notice.encode(errors="surrogateescape"))


def _is_ours(path: Path) -> bool:
    signed = path / _NOTICE if path.name == POLYGRAPHY else path
    if path.is_symlink() or not signed.is_file():
        return False
    with signed.open("rb") as file:
        return _SIGNATURE.encode() in file.read(160)


@contextlib.contextmanager
def _writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise S1rtError(
            f"Cannot write the report to {folder}: {reason}. Give --report a folder that can be written."
        ) from error
