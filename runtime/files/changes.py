"""Notices files that change between being hashed and being read."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from s1rt.runtime.errors import BundleError


@contextlib.contextmanager
def refusing_changes(folder: Path, names: Iterable[str]) -> Iterator[None]:
    """Fail if one of a folder's files is written, replaced or removed while the block runs."""
    before = {name: _stamp(folder / name) for name in names}
    yield
    for name, stamp in before.items():
        if _stamp(folder / name) != stamp:
            raise BundleError(
                f"{folder / name} changed while the bundle was loading. Load it again once it is complete."
            )


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
