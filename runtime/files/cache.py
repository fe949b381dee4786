"""Finds s1rt's cache folder."""

import os
from pathlib import Path

from s1rt.runtime.errors import StorageError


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
