"""A store of files that are named by their SHA-256, in a folder or a bucket, or behind HTTP."""

import contextlib
import logging
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from urllib.parse import urlsplit

from s1rt.runtime.errors import BundleError, S1rtError, require
from s1rt.runtime.files.digests import FileRecord, record_of
from s1rt.runtime.files.staging import clone_or_copy
from s1rt.runtime.files.text import Json

_LIBRARIES = {
    "s3": ("s3fs", "s3"),
    **dict.fromkeys(("gs", "gcs"), ("gcsfs", "gcs")),
    **dict.fromkeys(("az", "abfs", "abfss"), ("adlfs", "azure")),
    **dict.fromkeys(("http", "https"), ("aiohttp", "http")),
}
"""By a URL's scheme: what fsspec needs for it, and the extra that brings that."""
_OPTIONS: dict[str, Json] = {
    "http": {"client_kwargs": {"trust_env": True}},  # for the proxy and ~/.netrc
    # Some S3 servers give a wrong checksum for a file that was sent in parts, and we check our own.
    "s3": {"config_kwargs": {"response_checksum_validation": "when_required"}},
}
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/")
_LOG_SECONDS = 5
_log = logging.getLogger("s1rt")


def is_url(name: object) -> bool:
    return bool(_SCHEME.match(str(name)))


def checked_url(given: str) -> str:
    """Make a store's address absolute. Refuse one that holds a secret, which a reference would spread."""
    if not given.strip():
        raise S1rtError(
            "The store's address is blank, as it is when a variable is not set. Give a folder or a URL."
        )
    if "::" in given.rpartition("]")[2]:
        raise S1rtError("s1rt takes no chain of URLs. Give the store's own.")
    if not (found := _SCHEME.match(given)):
        return os.path.abspath(os.path.expanduser(given))  # noqa: PTH100, PTH111 (a link is kept as it is)
    scheme, rest = found[1].lower(), given[found.end() :].strip("/")  # pathlib leaves one slash of two
    if scheme == "file":
        return f"file:///{rest}"
    if scheme not in _LIBRARIES:
        raise S1rtError(f"s1rt knows no {scheme}:// URL. Give a folder, or one of {', '.join(_LIBRARIES)}.")
    if re.search(r"[?#]|:.*@" if scheme.startswith("abfs") else r"[?#@]", rest):
        raise S1rtError(
            "A URL must hold no user, password or query, since references are printed and logged. "
            "Give credentials as the storage's own tools take them, or for HTTP in ~/.netrc."
        )
    try:
        urlsplit(url := f"{scheme}://{rest}")
    except ValueError as error:
        raise S1rtError(f"{url} is not a valid URL. Check its host.") from error
    return url


class RemoteStore:
    def __init__(self, url: str) -> None:
        """`url` has passed `checked_url`."""
        from fsspec.core import url_to_fs

        self._url, scheme = url, urlsplit(url).scheme
        self._is_http, self._is_local = scheme.startswith("http"), scheme not in _LIBRARIES
        if not self._is_local:
            require(*_LIBRARIES[scheme])
        options = _OPTIONS.get("http" if self._is_http else scheme, {})
        with self._explaining("reach"):
            self._files, self._root = url_to_fs(url, use_listings_cache=False, **options)

    def holds(self, record: FileRecord) -> bool:
        if self._is_http:
            raise S1rtError("s1rt only reads over HTTP. Push to the folder or bucket that it serves.")
        with self._explaining("read"):
            try:
                return bool(self._files.size(self._place(record.sha256)) == record.size)
            except FileNotFoundError:
                return False

    def put(self, source: Path, record: FileRecord, moved: Callable[[int], None]) -> None:
        """Store a file. A bucket shows it only once it is whole, and a folder only once it is renamed."""
        place = self._place(record.sha256)
        with self._explaining("write to"):
            if not self._is_local:
                self._files.put_file(str(source), place, callback=_counting(moved))
                return
            partial = Path(f"{place}.{os.urandom(4).hex()}.partial")
            try:
                clone_or_copy(source, partial)
                partial.replace(place)
            finally:
                partial.unlink(missing_ok=True)
            moved(record.size)

    def remove(self, record: FileRecord) -> None:
        with self._explaining("write to"):
            self._files.rm_file(self._place(record.sha256))

    def get(self, name: str, sha256: str, most: int, target: Path, moved: Callable[[int], None]) -> None:
        """Download the file that a bundle calls `name`, and fail unless it has this digest."""
        place = self._place(sha256)
        changed = BundleError(
            f"{name} in {self._url} does not match its SHA-256. Delete sha256/{sha256} there, and push again."
        )

        def bounded(size: int) -> None:
            if size > most:
                raise changed
            moved(size)

        target.parent.mkdir(parents=True, exist_ok=True)
        with self._explaining(f"read {name} from"):
            if self._is_local and self._files.size(place) > most:
                raise changed
            self._files.get_file(place, str(target), callback=_counting(bounded))
        if record_of(target).sha256 != sha256:
            raise changed

    def _place(self, sha256: str) -> str:
        return f"{self._root}/sha256/{sha256}"

    @contextlib.contextmanager
    def _explaining(self, action: str) -> Iterator[None]:
        """Say what kind of failure it was. The libraries' own messages may quote keys and signed URLs."""
        try:
            yield
        except S1rtError:
            raise
        except Exception as error:  # each storage's library has its own kinds
            status, number = getattr(error, "status", None), getattr(error, "errno", None)
            if isinstance(error, FileNotFoundError) or status == 404:
                reason = "it is not there. Check the reference, or that the bucket exists, or push again"
            elif (
                isinstance(error, PermissionError)
                or status in (401, 403)
                or "Credential" in type(error).__name__
            ):
                reason = "access was denied. Check the credentials, and what they allow"
            else:
                cause = (
                    os.strerror(number) if isinstance(number, int) and number > 0 else type(error).__name__
                )
                reason = (
                    f"{cause}{f' {status}' if status else ''}. Check the address, the network and the disk"
                )
            raise BundleError(f"Cannot {action} {self._url}: {reason}.") from None


class TransferLog:
    """Logs how far a long transfer has come, every few seconds."""

    def __init__(self, verb: str, total: int) -> None:
        self.done = 0
        """The bytes of the files that are finished."""
        self._verb, self._total, self._logged = verb, total, time.monotonic()

    def __call__(self, current: int) -> None:
        if time.monotonic() - self._logged >= _LOG_SECONDS:
            self._logged = time.monotonic()
            _log.info("%s %.0f of %.0f MB.", self._verb, (self.done + current) / 1e6, self._total / 1e6)


def _counting(moved: Callable[[int], None]) -> object:
    from fsspec.callbacks import Callback

    return Callback(hooks={"moved": lambda size, value: moved(value)})
