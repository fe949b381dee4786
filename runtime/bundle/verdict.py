"""The record of a bundle's last verification. It holds only while the bundle's files are the same."""

from dataclasses import dataclass

from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.bundle.formats import VERDICT
from s1rt.runtime.errors import BundleError
from s1rt.runtime.files.digests import digest_of
from s1rt.runtime.files.paths import write_atomically
from s1rt.runtime.files.text import encode_json, read_json
from s1rt.runtime.plan import Mode


@dataclass(frozen=True)
class Verdict:
    passed: bool
    date: str
    mode: Mode
    qualified: bool
    """Whether the engines had passed on a GPU, with no gap."""
    options: tuple[str, ...] = ()
    """Those of `s1rt verify` that changed what the bundle was held to."""

    def __str__(self) -> str:
        standing = "qualified on a GPU" if self.qualified else "checked on the CPU"
        how = ", ".join((f"{self.mode} mode", *self.options))
        return f"{f'passed, {standing}' if self.passed else 'FAILED'}; {how}; {self.date}"


@dataclass(frozen=True)
class _Record:
    verdict: Verdict
    files: str
    """The digest of the manifest's list of files."""


def read_verdict(bundle: Bundle) -> Verdict | None:
    try:
        record = read_json(bundle.folder / VERDICT, _Record, BundleError)
    except BundleError:
        return None
    return record.verdict if record.files == digest_of(bundle.manifest.files) else None


def write_verdict(bundle: Bundle, verdict: Verdict) -> None:
    if VERDICT not in bundle.manifest.files:  # or writing it would damage the bundle
        record = _Record(verdict, digest_of(bundle.manifest.files))
        # The old one may be a link into a cache.
        write_atomically(bundle.folder / VERDICT, encode_json(record))
