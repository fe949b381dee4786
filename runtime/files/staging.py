"""Writes folders and files so that a reader sees the old content or the new, and never a part of either."""

import contextlib
import ctypes
import errno
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from s1rt.runtime.errors import StorageError

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_FICLONE = 0x40049409
_CONTENT = "content"
_FULL = errno.ENOSPC, errno.EDQUOT
_WHERE = "(S1RT_CACHE names the cache folder)"
_MAKE_ROOM = f"Free some space, or use another disk {_WHERE}."


@contextlib.contextmanager
def staged_folder(target: Path, *, replace: bool = True) -> Iterator[Path]:
    """Yield an empty folder that becomes `target` when the block ends without an error.

    Unless `replace`, a folder that another run has put there meanwhile stays, and this one is dropped.
    """
    target = target.resolve()
    if os.path.ismount(target):
        raise StorageError(f"{target} is a mount point, which cannot be replaced. Name a folder inside it.")
    prefix = f".{target.name}.staging-"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(target.parent, prefix)
        holder = Path(tempfile.mkdtemp(prefix=prefix, dir=target.parent))
    except OSError as error:
        raise _cannot_write(target.parent, error) from error
    with _locked(holder):
        try:
            content = holder / _CONTENT
            content.mkdir()
            yield content
        except OSError as error:
            if error.errno not in _FULL:
                raise
            raise _cannot_write(target, error) from error
        else:
            try:
                _publish(content, target, replace)
            except OSError as error:
                raise _cannot_write(target, error) from error
        finally:
            shutil.rmtree(holder, ignore_errors=True)


def clone_or_copy(source: Path, target: Path) -> None:
    """Copy a file. Where the file system has reflinks, the two share their blocks until one is written.

    A hard link would let an edit to one reach the other, and the `onnx` package refuses linked weights.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    with source.open("rb") as original, target.open("wb") as copy, contextlib.suppress(OSError):
        fcntl.ioctl(copy, _FICLONE, original.fileno())
        return
    shutil.copyfile(source, target)


def carry_over(source: Path, target: Path) -> None:
    """Put a file into the folder that is about to replace its own, with no copy unless it has other names."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.stat().st_nlink == 1:
        with contextlib.suppress(OSError):  # a file system without hard links
            target.hardlink_to(source)
            return
    clone_or_copy(source, target)


def require_disk(folder: Path, needed: int, purpose: str) -> None:
    """Fail early if `folder`, which need not exist yet, has less than `needed` bytes free."""
    if (free := shutil.disk_usage(_nearest_existing(folder)).free) < needed:
        raise StorageError(
            f"{purpose} needs {needed / 1e9:.1f} GB in {folder}, but {free / 1e9:.1f} GB are free. "
            + _MAKE_ROOM
        )


def same_disk(first: Path, second: Path) -> bool:
    """Say whether two folders, which need not exist yet, draw on the same free space."""
    return _nearest_existing(first).stat().st_dev == _nearest_existing(second).stat().st_dev


def _cannot_write(folder: Path, error: OSError) -> StorageError:
    remedy = _MAKE_ROOM if error.errno in _FULL else f"Choose another place {_WHERE}."
    return StorageError(f"Cannot write to {folder}: {error.strerror}. {remedy}")


def _nearest_existing(folder: Path) -> Path:
    paths = folder.resolve(), *folder.resolve().parents
    return next(path for path in paths if os.access(path, os.F_OK))  # Path.exists raises if we may not look


def _publish(content: Path, target: Path, replace: bool) -> None:
    in_use = target == _working_folder()
    try:
        content.rename(target)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        if replace and not _exchange(content, target):
            _swap_in_two_steps(content, target)
    if in_use:  # or the process would be left in a deleted folder
        os.chdir(target)


def _working_folder() -> Path | None:
    with contextlib.suppress(FileNotFoundError):
        return Path.cwd()
    return None


def _swap_in_two_steps(content: Path, target: Path) -> None:
    replaced = content.with_name("replaced")
    try:
        target.rename(replaced)
        content.rename(target)
    finally:
        if not target.exists():
            replaced.rename(target)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """Yield whether the lock was free. On a file system that cannot lock folders, as NFS, it never is."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        held = False
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            held = True
        yield held
    finally:
        os.close(descriptor)


def _remove_abandoned(parent: Path, prefix: str) -> None:
    """A killed run leaves gigabytes behind. A live one holds the lock on its folder."""
    for holder in parent.iterdir():
        if holder.name.startswith(prefix) and (holder / _CONTENT).exists():
            with contextlib.suppress(OSError), _locked(holder) as held:
                if held:
                    shutil.rmtree(holder)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and not rename(
        _AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE
    )
