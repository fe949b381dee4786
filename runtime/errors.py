"""The errors that s1rt raises on purpose. Each message names the cause and, if it can, the remedy."""

import importlib
from types import ModuleType


class S1rtError(Exception):
    """Bad input or a bad set-up, as opposed to a fault in s1rt."""


class RequestError(S1rtError):
    """A refused request. `status` and `detail` are what the HTTP API answers with."""

    def __init__(self, status: int, detail: str | list[dict[str, object]]) -> None:
        super().__init__(status, detail)
        self.status = status
        self.detail = detail

    def __str__(self) -> str:
        if isinstance(self.detail, str):
            return self.detail
        return "; ".join(f"{_dotted(item['loc'])}: {item['msg']}" for item in self.detail)


class CheckpointError(S1rtError):
    """A checkpoint or an adapter cannot be used."""


class BundleError(S1rtError):
    """A bundle, or a folder of frozen tensors, cannot be read or written."""


class StorageError(BundleError):
    """A folder is full or cannot be written. That says nothing about a bundle, so it never fails a check."""


class BuildError(S1rtError):
    """An engine cannot be built, or would not fit the card."""


class BackendError(S1rtError):
    """A backend cannot start, or could not run a pass."""


class UnavailableError(BackendError):
    """The GPU is busy, or this machine is not one that the bundle was built for. The bundle may be fine."""


class DeviceLostError(BackendError):
    """The GPU context is corrupt. Only a new process can use the device again."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise S1rtError(
            f"{error.name or module} cannot be imported ({error}). Install s1rt with its [{extra}] extra."
        ) from error


def _dotted(location: object) -> str:
    return ".".join(map(str, location)) if isinstance(location, list) else str(location)
