"""The record that a bundle's engines, these exact ones, passed verification on a GPU."""

from dataclasses import dataclass
from pathlib import Path

import msgspec

from s1rt.runtime.backends.tensorrt.backend import TensorRtBackend
from s1rt.runtime.bundle.bundle import MODEL, Bundle
from s1rt.runtime.bundle.formats import QUALIFICATION
from s1rt.runtime.errors import BundleError
from s1rt.runtime.files.atomic import write_atomically
from s1rt.runtime.files.text import read_json
from s1rt.runtime.requests.samples import Mode


@dataclass(frozen=True)
class Qualification:
    gpu: str
    mode: Mode
    date: str
    files: dict[str, str]
    """The SHA-256 of each engine, and of the files that turn their logits into answers."""


def qualified_files(bundle: Bundle) -> dict[str, str]:
    build = bundle.manifest.build
    engines = TensorRtBackend.files(bundle) if build else []
    names = {*engines, *bundle.files_under(MODEL)}
    return {name: record.sha256 for name, record in sorted(bundle.manifest.files.items()) if name in names}


def read_qualification(bundle: Bundle) -> Qualification | None:
    """None if there is no readable record, or if it is of other engines."""
    try:
        record = read_json(bundle.folder / QUALIFICATION, Qualification, BundleError)
    except BundleError:
        return None
    return record if bundle.manifest.build and record.files == qualified_files(bundle) else None


def write_qualification(bundle: Bundle, record: Qualification) -> None:
    write_atomically(bundle.folder / QUALIFICATION, msgspec.json.format(msgspec.json.encode(record)) + b"\n")


def carry_qualification(earlier: Path, bundle: Bundle) -> None:
    """Copy the record of the bundle that this one replaces, if their engines are the same."""
    if record := read_qualification(Bundle(earlier, bundle.manifest)):
        write_qualification(bundle, record)
