"""Makes sure that a verdict is about the files that were there at the start."""

from collections.abc import Mapping
from pathlib import Path

from s1rt.runtime.bundle.formats import MANIFEST
from s1rt.runtime.files.digests import FileRecord, damaged_files, record_of


class Pin:
    """Take it before reading the manifest, so that what is read cannot be older than what is pinned."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files = {MANIFEST: record_of(folder / MANIFEST)} if (folder / MANIFEST).is_file() else {}
        self._stamps = self._stamped()

    def cover(self, files: Mapping[str, FileRecord]) -> None:
        """Pin the files that the manifest lists too."""
        self._files |= files
        self._stamps = self._stamped() | self._stamps

    def faults(self) -> list[str]:
        damage = damaged_files(self._folder, self._files)
        # The stamps also show a file that was changed, and changed back.
        touched = [name for name, stamp in self._stamped().items() if stamp != self._stamps[name]]
        return [
            f"In {self._folder}, {fault}."
            for fault in damage or (f"{name} was rewritten" for name in touched)
        ]

    def _stamped(self) -> dict[str, tuple[int, int] | None]:
        paths = {name: self._folder / name for name in self._files}
        stats = {name: path.stat() if path.is_file() else None for name, path in paths.items()}
        return {
            name: None if stat is None else (stat.st_ino, stat.st_mtime_ns) for name, stat in stats.items()
        }
