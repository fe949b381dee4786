"""Holds a checkpoint's files to the digests in its SHA256SUMS and weights.lock.json."""

import hashlib
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from s1rt.runtime.errors import CheckpointError
from s1rt.runtime.files.text import as_utf8, read_json, read_text, refuse_lfs_pointer

SUMS, LOCK = "SHA256SUMS", "weights.lock.json"
LOCK_LEVELS = 2
"""A lock file lies beside its artifacts' folders, and adapters lie one level deeper."""

_SUMS_LINE = re.compile(r"([0-9a-fA-F]{64}) [ *]?(?:\./)?(.+)")


@dataclass(frozen=True)
class _Listed:
    listing: Path
    name: str
    sha256: str


@dataclass(frozen=True)
class _LockedFile:
    sha256: str


@dataclass(frozen=True)
class _Artifact:
    name: str
    files: dict[str, _LockedFile]


@dataclass(frozen=True)
class _Lock:
    artifacts: list[_Artifact]


def lock_file(folder: Path, levels: int) -> Path | None:
    """Find the nearest weights.lock.json, in `folder` or at most `levels` above it."""
    folder = folder.resolve()
    candidates = (holder / LOCK for holder in (folder, *folder.parents[: min(levels, LOCK_LEVELS)]))
    return next((path for path in candidates if path.is_file()), None)


def check_listed(
    folder: Path,
    lock: Path | None,
    names: Collection[str],
    sha256: Callable[[Iterable[str]], Mapping[str, str]],
) -> None:
    """Fail if one of the named files differs from a digest that is listed for it."""
    listed = [each for each in (*_sums(folder), *_locked(folder.resolve(), lock)) if each.name in names]
    found = sha256(each.name for each in listed if (folder / each.name).is_file())
    for each in listed:
        path = folder / each.name
        if each.name not in found:
            # A head in a file of its own is optional, so nothing else would notice its loss.
            if path.suffix == ".safetensors":
                raise CheckpointError(
                    f"{path} is missing, but {each.listing} lists it. "
                    "Download it or, if you removed it on purpose, update that list."
                )
        elif found[each.name] != each.sha256 and not _only_saved_again(path, each.sha256):
            with path.open("rb") as file:
                refuse_lfs_pointer(file.read(64), path, CheckpointError)
            raise CheckpointError(
                f"{path} does not match its SHA-256 in {each.listing}. "
                "Download it again or, if you changed it on purpose, update or remove that list."
            )


def _only_saved_again(path: Path, digest: str) -> bool:
    """Whether a text file matches with other line ends or another encoding, which git may have changed."""
    if path.suffix != ".json":
        return False
    text = as_utf8(path, CheckpointError)
    return any(hashlib.sha256(form).hexdigest() == digest for form in (text, text.replace(b"\n", b"\r\n")))


def _sums(folder: Path) -> Iterator[_Listed]:
    listing = folder / SUMS
    lines = read_text(listing, CheckpointError).splitlines() if listing.is_file() else []
    for number, line in enumerate(map(str.strip, lines), 1):
        if match := _SUMS_LINE.fullmatch(line):
            yield _Listed(listing, match[2], match[1].lower())
        elif line and not line.startswith("#"):
            raise CheckpointError(
                f"Line {number} of {listing} is not a SHA-256 followed by a file name. Correct or remove it."
            )


def _locked(folder: Path, lock: Path | None) -> Iterator[_Listed]:
    if lock is None:
        return
    for artifact in read_json(lock, _Lock, CheckpointError).artifacts:
        beside = lock.parent / artifact.name
        root = beside if folder.is_relative_to(beside) else lock.parent  # or the lock lies inside it
        for name, file in artifact.files.items():
            if (root / name).parent == folder:
                yield _Listed(lock, Path(name).name, file.sha256.lower())
