"""SHA-256 digests of files and of values."""

import contextlib
import hashlib
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from s1rt.runtime.errors import BundleError
from s1rt.runtime.files.text import encode_json
from s1rt.scoring.arrays import Array


@dataclass(frozen=True)
class FileRecord:
    sha256: str
    size: int


def digest_of(*values: object) -> str:
    """Hash JSON-like values and dataclasses."""
    return hashlib.sha256(encode_json(values, order="deterministic")).hexdigest()


def array_digest(array: Array) -> str:
    return digest_of(array.shape, array.dtype.name, hashlib.sha256(array.tobytes()).hexdigest())


def record_of(path: Path) -> FileRecord:
    with path.open("rb") as file:
        return FileRecord(hashlib.file_digest(file, "sha256").hexdigest(), file.tell())


def records_of(folder: Path, names: Iterable[str] | None = None) -> dict[str, FileRecord]:
    """Hash the named files of a folder, or all its files."""
    if names is None:
        names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    ordered = sorted(names)
    with ThreadPoolExecutor(4) as pool:  # hashlib releases the GIL
        return dict(zip(ordered, pool.map(record_of, (folder / name for name in ordered)), strict=True))


def damaged_files(folder: Path, records: Mapping[str, FileRecord]) -> list[str]:
    """Describe each listed file that is missing or differs from its record."""
    refuse_escaping_paths(folder, records)
    found = records_of(folder, (name for name in records if (folder / name).is_file()))
    return [
        f"{name} does not match its recorded SHA-256" if name in found else f"{name} is missing"
        for name, record in records.items()
        if found.get(name) != record
    ]


def refuse_escaping_paths(folder: Path | str, names: Iterable[str]) -> None:
    for name in names:
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts or not path.parts or "\\" in name or "\0" in name:
            raise BundleError(f"The manifest in {folder} lists {name!r}, which lies outside the folder.")


@contextlib.contextmanager
def refusing_changes(folder: Path, names: Iterable[str]) -> Iterator[None]:
    """Fail if one of a folder's files is written, replaced or removed while the block runs."""
    before = {name: _stamp(folder / name) for name in names}
    yield
    for name, stamp in before.items():
        if _stamp(folder / name) != stamp:
            raise BundleError(
                f"{folder / name} changed while the bundle was being read. Try again once it is complete."
            )


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
