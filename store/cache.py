"""Keeps the results of slow steps by the digest of all that they depend on."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from types import ModuleType

from s1rt.runtime.errors import S1rtError
from s1rt.runtime.files.digests import FileRecord, damaged_files, digest_of, records_of
from s1rt.runtime.files.paths import cache_folder
from s1rt.runtime.files.staging import clone_or_copy, staged_folder
from s1rt.runtime.files.text import read_json, write_json

_INDEX = "entry.json"
_temporary: ContextVar[Mapping[str, Path]] = ContextVar("temporary")


@dataclass(frozen=True)
class CacheEntry:
    folder: Path
    files: dict[str, FileRecord]
    cached: bool
    """Whether an earlier run made it."""

    def copy_into(self, target: Path, under: str) -> dict[str, FileRecord]:
        """Put the files in `target / under`, and return their records by their paths in `target`."""
        for name in self.files:
            clone_or_copy(self.folder / name, target / under / name)
        return {f"{under}/{name}": record for name, record in self.files.items()}


def cached(kind: str, key: object, make: Callable[[Path], None]) -> CacheEntry:
    """The files for `key`. If the cache lacks them, or holds them damaged, `make` writes them to a folder."""
    folder = _entry_folder(kind, key)
    if present := os.access(folder, os.F_OK):  # Path.exists raises if we may not look
        with contextlib.suppress(S1rtError, OSError):
            files = _listed(folder)
            if not damaged_files(folder, files):
                with contextlib.suppress(OSError):  # another user's entry serves as well
                    os.utime(folder)  # so that unused entries can be found by age
                return CacheEntry(folder, files, cached=True)
    # Of two runs at once, the first to finish wins: it is already using its files, and engines differ.
    with staged_folder(folder, replace=present) as staging:
        make(staging)
        write_json(staging / _INDEX, records_of(staging))
    return CacheEntry(folder, _listed(folder), cached=False)


@contextlib.contextmanager
def not_keeping(*kinds: str) -> Iterator[None]:
    """Hold entries of these kinds only until the block ends, since they are made from users' traffic."""
    with tempfile.TemporaryDirectory(prefix="s1rt-") as folder:
        token = _temporary.set(dict.fromkeys(kinds, Path(folder)))
        try:
            yield
        finally:
            _temporary.reset(token)


def is_cached(kind: str, key: object) -> bool:
    """Whether there is an entry, without checking its files."""
    return os.access(_entry_folder(kind, key) / _INDEX, os.R_OK)


def tool_versions(*distributions: str) -> dict[str, str]:
    return {name: metadata.version(name) for name in ("s1rt", *distributions)}


@cache
def source_digest(package: ModuleType) -> str:
    """Identifies a package's code for cache keys, since a checkout changes while its version stays."""
    folder = Path(package.__path__[0])
    sources = (*folder.rglob("*.py"), *folder.rglob("*.[ch]"))
    return digest_of(records_of(folder, (path.relative_to(folder).as_posix() for path in sources)))


def _listed(folder: Path) -> dict[str, FileRecord]:
    return read_json(folder / _INDEX, dict[str, FileRecord])


def _entry_folder(kind: str, key: object) -> Path:
    return (_temporary.get({}).get(kind) or cache_folder()) / kind / digest_of(key)[:40]
