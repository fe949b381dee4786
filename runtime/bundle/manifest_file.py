"""manifest.json, which carries a checksum of its own text."""

import hashlib
import re
from pathlib import Path

import msgspec

from s1rt.runtime.bundle.formats import MANIFEST, check_header
from s1rt.runtime.bundle.manifest import FORMAT, FORMAT_VERSION, Manifest
from s1rt.runtime.bundle.upgrade import upgrade_format_1
from s1rt.runtime.errors import BundleError
from s1rt.runtime.files.text import Json, as_utf8, encode_json, read_json

_CHECKSUM = re.compile(rb'(?<="checksum": ")[0-9a-f]{64}(?=")')
_BLANK = "0" * 64


def read_manifest(folder: Path) -> Manifest:
    """Read a manifest of any format version. Its `version` stays the one on disk."""
    path = folder / MANIFEST
    check_header(folder, FORMAT, FORMAT_VERSION)
    fields = read_json(path, Json, BundleError)
    unchecked = fields.get("version") == 1 and "checksum" not in fields
    if not unchecked and fields.get("checksum") != _checksum(as_utf8(path, BundleError)):
        raise BundleError(f"{path} is damaged: it does not match its checksum. Copy or compile it again.")
    try:
        return msgspec.convert(upgrade_format_1(fields) if unchecked else fields, Manifest)
    except (msgspec.ValidationError, LookupError, TypeError, AttributeError) as cause:
        raise BundleError(f"{path} is not valid: {cause}. Copy or compile it again.") from cause


def with_checksum(manifest: Manifest | Json) -> bytes:
    """Encode a manifest."""
    text = msgspec.json.format(encode_json(msgspec.to_builtins(manifest) | {"checksum": _BLANK}), indent=1)
    return _CHECKSUM.sub(_checksum(text).encode(), text) + b"\n"


def _checksum(text: bytes) -> str:
    """Hash the text with zeros in the checksum's place. Blank lines around it do not count."""
    return hashlib.sha256(_CHECKSUM.sub(_BLANK.encode(), text.strip(b"\n"))).hexdigest()
