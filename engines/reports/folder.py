"""Writes a report's files, in a folder that may hold other people's."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from s1rt.engines.reports.document import FORMAT, PAGE, Document
from s1rt.engines.reports.formats import as_junit, as_markdown, as_page
from s1rt.runtime.errors import BundleError, S1rtError
from s1rt.runtime.files.paths import write_atomically

SIGNATURE = f'"{FORMAT}"'
NOTICE = "README.txt"
"""Holds the signature of a folder inside a report."""

_FILES = (PAGE, "summary.md", "junit.xml", "report.json")


def clear_folder(folder: Path, bundles: Sequence[Path], subfolders: Sequence[str] = ()) -> None:
    """Make `folder` ready, and clear an earlier report, so that its verdict cannot outlive a crash."""
    if any(folder.resolve().is_relative_to(bundle.resolve()) for bundle in bundles):
        raise BundleError(f"{folder} lies inside the bundle. Write the report elsewhere.")
    signed = {folder / name: folder / name for name in _FILES}
    signed |= {folder / name: folder / name / NOTICE for name in subfolders}
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for path in (path for path, file in signed.items() if not path.is_symlink() and _is_signed(file)):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        if foreign := [path.name for path in signed if path.exists() or path.is_symlink()]:
            raise S1rtError(
                f"The report would overwrite {', '.join(foreign)} in {folder}, which no earlier report "
                "wrote. Give --report another folder, such as a new one inside it."
            )
        tempfile.TemporaryFile(dir=folder).close()


def write_report(document: Document, folder: Path) -> None:
    """Write every file of a report, into a folder that `clear_folder` made ready."""
    data = json.dumps(document.data, indent=1, ensure_ascii=False) + "\n"
    texts = as_page(document), as_markdown(document), as_junit(document), data
    with writing_to(folder):
        for name, text in zip(_FILES, texts, strict=True):
            # A path that is not UTF-8 holds lone surrogates, whose escapes are also JSON's.
            write_atomically(folder / name, text.encode(errors="backslashreplace"))


def _is_signed(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return SIGNATURE.encode() in file.read(160)


@contextlib.contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise S1rtError(
            f"Cannot write the report to {folder}: {reason}. Give --report a folder that can be written."
        ) from error
