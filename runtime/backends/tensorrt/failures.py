"""The record of the GPUs on which `verify` found a bundle's engines wrong, and where they must not load."""

from dataclasses import dataclass

from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.bundle.formats import GPU_FAILURES
from s1rt.runtime.errors import BackendError, BundleError
from s1rt.runtime.files.digests import digest_of
from s1rt.runtime.files.text import read_json
from s1rt.runtime.plan import Mode


@dataclass(frozen=True)
class Failures:
    engines: str
    """The `engines_digest` of those that failed."""
    by_gpu: dict[str, Mode]
    """The mode that found each failure. Only a pass in that mode, or a stricter one, withdraws it."""


def engines_digest(bundle: Bundle) -> str:
    build = bundle.manifest.build
    paths = {e.path for e in build.engines.values()} | {k.path for k in build.kernels} if build else set()
    return digest_of({name: record.sha256 for name, record in bundle.manifest.files.items() if name in paths})


def read_failures(bundle: Bundle) -> dict[str, Mode]:
    """Read the failures of these very engines. A record that is damaged is an error."""
    if not (path := bundle.folder / GPU_FAILURES).exists():
        return {}
    record = read_json(path, Failures, BundleError)
    return record.by_gpu if record.engines == engines_digest(bundle) else {}


def refuse_if_failed_on(gpu: str, bundle: Bundle) -> None:
    if mode := read_failures(bundle).get(gpu):
        raise BackendError(
            f"The engines in {bundle.folder} gave wrong numbers on the {gpu} when they were verified. "
            "Build them again, or use another backend. "
            f"They load once `s1rt verify --backend tensorrt --mode {mode}` passes."
        )
