"""The folders that s1rt writes, and how their manifests declare them."""

from dataclasses import dataclass
from pathlib import Path

from s1rt.runtime.errors import BundleError
from s1rt.runtime.files.text import read_json

MANIFEST = "manifest.json"
QUALIFICATION = "gpu-qualification.json"
"""Written by `verify` on a GPU. It names the engines by digest, and no manifest lists it."""
GPU_FAILURES = "gpu-failures.json"
"""The same, for engines that were wrong there."""
VERDICT = "verdict.json"
"""What the last `verify` concluded."""
RECORDS = (QUALIFICATION, GPU_FAILURES, VERDICT)
FAILED = "failed-verification.txt"
"""Marks what `compile` kept for inspection, which must not load."""


@dataclass(frozen=True)
class Header:
    """The keys that every version of every s1rt manifest has."""

    format: str = ""
    version: int = 0
    schema: str = ""
    """What other tools' manifests have in place of `format`."""


def format_of(folder: Path) -> str:
    """The format that a folder's manifest declares; empty if it has none."""
    try:
        header = read_json(folder / MANIFEST, Header, BundleError)
    except BundleError:
        return ""
    return header.format or header.schema


def check_header(folder: Path, format: str, version: int) -> None:
    header = read_json(folder / MANIFEST, Header, BundleError)
    if header.format != format:
        raise BundleError(f"{folder / MANIFEST} does not have the format {format}. Give a folder that does.")
    if header.version > version:
        raise BundleError(
            f"{folder} has format version {header.version}; this s1rt reads {version}. Upgrade s1rt."
        )
