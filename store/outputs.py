"""Replaces an earlier output, such as a bundle, without ever deleting what s1rt did not write."""

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from s1rt.runtime.bundle.formats import MANIFEST, RECORDS, format_of
from s1rt.runtime.errors import BundleError
from s1rt.runtime.files.staging import staged_folder
from s1rt.runtime.files.text import read_json


@contextlib.contextmanager
def staged_output(target: Path, format: str, carried: Collection[str] = ()) -> Iterator[Path]:
    """Stage a folder that replaces `target`, unless that holds something other than earlier output.

    The caller writes the manifest last, so that the folder of an interrupted run does not load.
    `carried` names other people's files in `target` that the caller puts in the new folder too.
    """
    refuse_foreign(target, format, carried)
    with staged_folder(target) as staging:
        yield staging
        refuse_foreign(target, format, carried)


@dataclass(frozen=True)
class _Listing:
    files: dict[str, object]


def unlisted_files(folder: Path) -> set[str]:
    """The files in an output that s1rt did not write."""
    listed = {
        MANIFEST,
        *RECORDS,
        *read_json(folder / MANIFEST, _Listing, BundleError).files,
    }
    files = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return {path.relative_to(folder).as_posix() for path in files} - listed


def refuse_foreign(target: Path, format: str, carried: Collection[str] = ()) -> None:
    """Fail if writing an output to `target` would destroy anything but an earlier one."""
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    if format_of(target) != format:
        raise BundleError(f"{target} exists and is not an earlier output ({format}). Choose another path.")
    if strays := sorted(unlisted_files(target).difference(carried)):
        raise BundleError(
            f"Replacing {target} would delete {strays[0]}, which is not part of it. Move that first."
        )
