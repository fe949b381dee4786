"""The record that a bundle's engines, these exact ones, passed verification on a GPU."""

from dataclasses import dataclass

import msgspec

from s1rt.runtime.bundle import MODEL, QUALIFICATION, Bundle
from s1rt.runtime.documents import read_json
from s1rt.runtime.errors import BundleError
from s1rt.runtime.staging import write_atomically


@dataclass(frozen=True)
class Qualification:
    gpu: str
    mode: str
    date: str
    files: dict[str, str]
    """The SHA-256 of each engine, and of the files that turn their logits into answers."""


def qualified_files(bundle: Bundle) -> dict[str, str]:
    build = bundle.manifest.build
    engines = [engine.path for engine in build.engines.values()] if build else []
    names = {*engines, *bundle.files_under(MODEL)}
    return {name: record.sha256 for name, record in sorted(bundle.manifest.files.items()) if name in names}


def read_qualification(bundle: Bundle) -> Qualification | None:
    """None if there is no record, or if it is of other engines."""
    path = bundle.folder / QUALIFICATION
    if not path.exists() or bundle.manifest.build is None:
        return None
    record = read_json(path, Qualification, BundleError)
    return record if record.files == qualified_files(bundle) else None


def write_qualification(bundle: Bundle, record: Qualification) -> None:
    try:
        write_atomically(
            bundle.folder / QUALIFICATION, msgspec.json.format(msgspec.json.encode(record)) + b"\n"
        )
    except OSError as error:
        raise BundleError(
            f"The engines passed, but {bundle.folder} cannot take the record ({error.strerror}). "
            "Make it writable."
        ) from error
