"""Names the model that answers, whatever folder it lies in and whichever backend runs it."""

from s1rt.runtime.bundle.bundle import KNOWN_ANSWER, MODEL
from s1rt.runtime.bundle.manifest import Manifest
from s1rt.runtime.bundle.precision import Precision
from s1rt.runtime.files.digests import digest_of


def model_digest(manifest: Manifest, precision: Precision) -> str:
    """Hash the weights, the family's own files (calibration, tokenizer, settings) and the precision.

    Slimming a bundle or building its engines again leaves the digest as it is.
    """
    own_files = {
        name: record.sha256
        for name, record in manifest.files.items()
        if name.startswith(f"{MODEL}/") and name != KNOWN_ANSWER
    }
    return digest_of(manifest.family, manifest.source.digest, own_files, precision)
