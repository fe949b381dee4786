"""Writes a bundle's manifest, and new bundles from the files of an existing one."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.bundle.formats import MANIFEST
from s1rt.runtime.bundle.manifest import FORMAT, FORMAT_VERSION, Manifest
from s1rt.runtime.bundle.manifest_file import with_checksum
from s1rt.runtime.bundle.migrations import without_folders
from s1rt.runtime.errors import StorageError
from s1rt.runtime.files.staging import carry_over, clone_or_copy, require_disk
from s1rt.store.outputs import staged_output, unlisted_files


def write_manifest(folder: Path, manifest: Manifest) -> Manifest:
    """Write a manifest in the current format, and return what was written."""
    current = replace(manifest, version=FORMAT_VERSION, source=without_folders(manifest.source))
    (folder / MANIFEST).write_bytes(with_checksum(current))
    return current


def require_writable(bundle: Bundle) -> None:
    """Fail unless the bundle can be rewritten in its place."""
    folder = bundle.folder.resolve()
    if locked := [path for path in (folder, folder.parent) if not os.access(path, os.W_OK)]:
        raise StorageError(
            f"The bundle cannot be changed, as {locked[0]} is read-only. "
            "Use a copy: `cp -rL --no-preserve=mode BUNDLE COPY`."
        )


@contextlib.contextmanager
def rewritten(bundle: Bundle, target: Path, keep: Iterable[str]) -> Iterator[Path]:
    """Yield a folder with the files in `keep`. It replaces `target` once it has a manifest.

    In its own place, a bundle also keeps its symbolic links as they are, and the files that others put
    in it. A snapshot in the Hub's cache has both.
    """
    if in_place := target.resolve() == bundle.folder.resolve():
        require_writable(bundle)
    carried = unlisted_files(bundle.folder) if in_place else set()
    keep = list(keep)
    if not in_place:
        require_disk(target, sum(bundle.manifest.files[name].size for name in keep), "Copying the bundle")
    with staged_output(target, FORMAT, carried) as staging:
        for name in {*keep, *carried}:
            source, copy = bundle.folder / name, staging / name
            if in_place and source.is_symlink():
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.symlink_to(source.readlink())
            else:
                (carry_over if in_place else clone_or_copy)(source, copy)
        yield staging
