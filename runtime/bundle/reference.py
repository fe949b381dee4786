"""References, URL@sha256:HEX, and the download of the bundle that one names.

HEX is the digest of an index, which has the digest of every file. So a reference means exactly those bytes.
"""

import contextlib
import logging
import os
import re
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from s1rt.runtime.bundle.formats import MANIFEST, RECORDS
from s1rt.runtime.bundle.manifest_file import read_manifest
from s1rt.runtime.errors import BundleError
from s1rt.runtime.files.digests import FileRecord, record_of, refuse_escaping_paths
from s1rt.runtime.files.paths import cache_folder
from s1rt.runtime.files.remote import RemoteStore, TransferLog, checked_url, is_url
from s1rt.runtime.files.staging import clone_or_copy, require_disk, staged_folder
from s1rt.runtime.files.text import read_json, read_text

MARK = "@sha256:"
_DIGEST = re.compile(r"[0-9a-f]{64}")
_INDEX, _BUNDLE = "index.json", "bundle"
_LARGEST_INDEX, _LARGEST_POINTER = 2**24, 2**12
_log = logging.getLogger("s1rt")


@dataclass(frozen=True)
class Index:
    files: dict[str, FileRecord]
    """The manifest, all that it lists, and the records beside it."""


@dataclass(frozen=True)
class Reference:
    url: str
    digest: str

    def __str__(self) -> str:
        return f"{self.url}{MARK}{self.digest}"

    @classmethod
    def parse(cls, given: str | os.PathLike[str]) -> "Reference | None":
        """Read a reference, or a small file that holds one. Return None for any other path."""
        text, path = os.fspath(given).strip(), Path(given)
        if MARK not in text and not is_url(text):
            if not path.is_file() or path.stat().st_size > _LARGEST_POINTER:
                return None
            if MARK not in (text := read_text(path, BundleError).strip()):
                return None
        if text.count(MARK) > 1 or len(text.splitlines()) > 1:
            raise BundleError("A reference, or the file that holds it, must be one line with one reference.")
        url, mark, digest = text.rpartition(MARK)
        url = checked_url(url if mark else text)
        if not (mark and _DIGEST.fullmatch(digest := digest.lower())):
            raise BundleError(
                f"{url} lacks a whole digest. Give all of the URL{MARK}HEX that `s1rt push` printed."
            )
        return cls(url, digest)

    def cached(self) -> Path:
        """Return the bundle's folder in the cache. It is pulled unless it lies there untouched."""
        entry = pulled_folder() / self.digest
        if not self._is_intact(entry):
            _log.info("Pulling %s.", self)
            # Of two pulls at once the first stays, since its files may be in use.
            with staged_folder(entry, replace=entry.exists() and not self._is_intact(entry)) as staging:
                self.download(staging / _BUNDLE, staging / _INDEX)
                (staging / _INDEX).touch()
        with contextlib.suppress(OSError):
            os.utime(entry)  # so that unused entries can be found by age
        return entry / _BUNDLE

    def download(self, folder: Path, index_file: Path, beside: Iterable[Path] = ()) -> int:
        """Fill an empty folder, and return the bytes that were downloaded.

        Files that the cache's bundles or those `beside` already hold are copied. The manifest comes last,
        so that what a killed pull leaves does not load.
        """
        store = RemoteStore(self.url)
        store.get("the index", self.digest, _LARGEST_INDEX, index_file, lambda size: None)
        files = read_json(index_file, Index, BundleError).files
        refuse_escaping_paths(self.url, files)
        if MANIFEST not in files or not all(_DIGEST.fullmatch(record.sha256) for record in files.values()):
            raise BundleError(f"{self} is not a bundle's reference. Give one that `s1rt push` printed.")
        total, downloaded = sum(record.size for record in files.values()), 0
        require_disk(folder, total, "Pulling the bundle")
        at_hand, log = (
            _by_digest([*pulled_folder().glob(f"[!.]*/{_BUNDLE}"), *beside]),
            TransferLog("Pulled", total),
        )
        with tempfile.TemporaryDirectory(dir=folder.parent) as waiting:
            for name, record in files.items():
                target = (Path(waiting) if name == MANIFEST else folder) / name
                if not _copied(at_hand.get(record.sha256), target, record):
                    store.get(name, record.sha256, record.size, target, log)
                    downloaded += record.size
                at_hand[record.sha256] = target
                log.done += record.size
                log(0)
            listed = {name: record for name, record in files.items() if name not in (MANIFEST, *RECORDS)}
            if listed != read_manifest(Path(waiting)).files:
                raise BundleError(
                    f"The files of {self} are not those of its manifest. Push the bundle again."
                )
            (Path(waiting) / MANIFEST).replace(folder / MANIFEST)
        return downloaded

    def _is_intact(self, entry: Path) -> bool:
        """Tell, without hashing the weights, that no file was added, removed or written since the pull."""
        try:
            pulled = (entry / _INDEX).stat().st_mtime_ns
            stats = {path: path.stat() for path in (entry / _BUNDLE).rglob("*") if not path.is_dir()}
            files = read_json(entry / _INDEX, Index, BundleError).files
            return (
                record_of(entry / _INDEX).sha256 == self.digest
                and {path: stat.st_size for path, stat in stats.items()}
                == {entry / _BUNDLE / n: r.size for n, r in files.items()}
                and all(stat.st_mtime_ns <= pulled for stat in stats.values())
                and all(
                    record_of(entry / _BUNDLE / name) == files[name]
                    for name in files.keys() & {MANIFEST, *RECORDS}
                )
            )
        except (OSError, BundleError):
            return False


def pulled_folder() -> Path:
    return cache_folder() / "bundles"


def absolute(bundle: str | os.PathLike[str]) -> str:
    """Name a folder or a reference so that it means the same in another working folder."""
    text = os.fspath(bundle)
    return str(Reference.parse(text)) if MARK in text or is_url(text) else str(Path(text).absolute())


def _by_digest(bundles: Iterable[Path]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for folder in bundles:
        with contextlib.suppress(BundleError):
            files = read_manifest(folder).files
            refuse_escaping_paths(folder, files)
            found |= {record.sha256: folder / name for name, record in files.items()}
    return found


def _copied(source: Path | None, target: Path, record: FileRecord) -> bool:
    if source is None or not source.is_file():
        return False
    clone_or_copy(source, target)
    return record_of(target) == record
