"""Writes folders and files so that a reader sees the old content or the new, and never a part of either."""

import contextlib
import ctypes
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from s1rt.runtime.errors import BundleError

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_CONTENT = "content"


@contextlib.contextmanager
def staged_folder(target: Path) -> Iterator[Path]:
    """Yield an empty folder that replaces `target` when the block ends without an error."""
    target = target.resolve()
    prefix = f".{target.name}.staging-"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(target.parent, prefix)
        holder = Path(tempfile.mkdtemp(prefix=prefix, dir=target.parent))
    except OSError as error:
        raise BundleError(f"Cannot write to {target.parent}: {error.strerror}.") from error
    with _locked(holder):
        try:
            content = holder / _CONTENT
            content.mkdir()
            yield content
            if not target.exists():
                content.rename(target)
            elif not _exchange(content, target):
                target.rename(holder / "replaced")
                content.rename(target)
        finally:
            shutil.rmtree(holder, ignore_errors=True)


def write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        temporary.write_bytes(content)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def link_or_copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        target.hardlink_to(source)
    except OSError:  # another file system, or one without hard links
        shutil.copyfile(source, target)


def require_disk(folder: Path, needed: int, purpose: str) -> None:
    """Fail early if `folder`, which need not exist yet, has less than `needed` bytes free."""
    existing = next(path for path in (folder.resolve(), *folder.resolve().parents) if path.exists())
    if (free := shutil.disk_usage(existing).free) < needed:
        raise BundleError(
            f"{purpose} needs {needed / 1e9:.1f} GB in {folder}, but {free / 1e9:.1f} GB are free. "
            "Free some space, or use another disk (S1RT_CACHE names the cache folder)."
        )


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def _remove_abandoned(parent: Path, prefix: str) -> None:
    """A killed run leaves gigabytes behind. A live one holds the lock on its folder."""
    for holder in parent.iterdir():
        if holder.name.startswith(prefix) and (holder / _CONTENT).exists():
            with contextlib.suppress(OSError), _locked(holder):
                shutil.rmtree(holder)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and not rename(
        _AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE
    )
