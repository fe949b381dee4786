"""manifest.json, which carries a checksum of its own text."""

import hashlib
import re
from pathlib import Path

import msgspec

from s1rt.runtime.bundle.formats import MANIFEST, check_header
from s1rt.runtime.bundle.manifest import FORMAT, FORMAT_VERSION, Manifest
from s1rt.runtime.bundle.migrations import upgrade_format_1
from s1rt.runtime.errors import BundleError
from s1rt.runtime.files.text import Json, as_utf8, encode_json, read_json

_CHECKSUM = re.compile(rb'(?<=\n "checksum": ")[0-9a-f]{64}(?=")')
_BLANK = "0" * 64


def read_manifest(folder: Path) -> Manifest:
    """Read a manifest of any format version. Its `version` stays the one on disk."""
    path = folder / MANIFEST
    damaged = BundleError(f"{path} is damaged: it does not match its checksum. Copy or compile it again.")
    fields = read_json(path, Json, BundleError)
    has_checksum = fields.get("format") == FORMAT and "checksum" in fields
    # The checksum comes before the version, so that a damaged version is not taken for a newer format.
    if has_checksum and fields["checksum"] != _checksum(as_utf8(path, BundleError)):
        raise damaged
    check_header(folder, FORMAT, FORMAT_VERSION)
    if not has_checksum and fields.get("version") != 1:
        raise damaged
    try:
        return msgspec.convert(fields if has_checksum else upgrade_format_1(fields), Manifest)
    except msgspec.ValidationError as cause:
        raise BundleError(f"{path} is not valid: {cause}. Copy or compile it again.") from cause


def with_checksum(manifest: Manifest | Json) -> bytes:
    """Encode a manifest, with the checksum as its last key."""
    text = msgspec.json.format(encode_json(msgspec.to_builtins(manifest) | {"checksum": _BLANK}), indent=1)
    return _CHECKSUM.sub(_checksum(text).encode(), text) + b"\n"


def _checksum(text: bytes) -> str:
    """Hash the text with zeros in the checksum's place. Empty lines and the last line end do not count."""
    lines = _CHECKSUM.sub(_BLANK.encode(), text).split(b"\n")
    return hashlib.sha256(b"\n".join(filter(None, lines))).hexdigest()
