"""Where s1rt may write, and how it writes a file so that no reader sees a part of it."""

import os
import re
from pathlib import Path

from s1rt.runtime.errors import S1rtError, StorageError


def write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        temporary.write_bytes(content)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def local_path(output: Path) -> Path:
    """Refuse a URL as an output, which would become a local folder named like its scheme."""
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:(/|$)", str(output)):
        raise S1rtError(
            "An output must be a local path, not a URL. Write it locally, and then push or upload it."
        )
    return output


def cache_folder() -> Path:
    folder = Path(
        os.environ.get("S1RT_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "s1rt")
    )
    try:
        return folder.expanduser()
    except RuntimeError as error:
        raise StorageError(
            f"There is no home folder for the cache {folder}. Set S1RT_CACHE to a folder's full path."
        ) from error
