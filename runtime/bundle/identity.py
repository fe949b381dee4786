"""Names the model that answers, whatever folder it lies in and whichever backend runs it."""

from s1rt.runtime.bundle.bundle import KNOWN_ANSWER, MODEL
from s1rt.runtime.bundle.manifest import Manifest
from s1rt.runtime.bundle.precision import Precision
from s1rt.runtime.files.digests import digest_of


def model_digest(manifest: Manifest, precision: Precision) -> str:
    """Hash the weights, the family's own files (calibration, tokenizer, settings) and the precision.

    In INT8, the weights are also the quantised ones, which depend on the requests that smoothed them.
    Slimming a bundle or building its engines again leaves the digest as it is.
    """
    quantised = {
        name
        for graph in manifest.graphs
        if precision == Precision.INT8 and "int8" in graph.variants
        for name in graph.variants["int8"].weights
    }
    own_files = {
        name: record.sha256
        for name, record in manifest.files.items()
        if name in quantised or (name.startswith(f"{MODEL}/") and name != KNOWN_ANSWER)
    }
    return digest_of(manifest.family, manifest.source.digest, own_files, precision)
