"""Runs the kernels' source in Triton's interpreter, on a sample at the bundle's own head sizes."""

from collections.abc import Iterator
from functools import partial
from importlib import metadata, util
from pathlib import Path

import numpy as np

import s1rt.engines.kernels
from s1rt.engines.kernels.interpret import check_mixer
from s1rt.engines.verify.results import Check, Evidence, Finding, Measure, Target
from s1rt.runtime.bundle.manifest import Manifest, Mixer
from s1rt.runtime.progress import Timeline
from s1rt.store.cache import cached, source_digest

_NAME, _TITLE = "kernels", "The GPU kernels' source, interpreted on the CPU"
_FILE = "errors.npz"


def check_kernels(manifest: Manifest, timeline: Timeline) -> Iterator[Finding]:
    """Hold each kind of mixer to an f64 reference, with its rounding and without. No cubin runs here."""
    if not (manifest.build and manifest.build.kernels):
        return
    if util.find_spec("triton") is None:
        yield Target(_NAME, _TITLE, Evidence.CPU, "Triton is not installed. The `build` extra has it.")
        return
    yield Target(_NAME, _TITLE, Evidence.CPU)
    for mixer in dict.fromkeys(graph.mixer for graph in manifest.split_graphs if graph.mixer):
        with timeline.activity(f"verify {_NAME} {mixer.name}") as activity:
            key = source_digest(s1rt.engines.kernels), metadata.version("triton"), mixer
            entry = cached("interpreted", key, partial(_interpret, mixer))
            activity.cached = entry.cached
        with np.load(entry.folder / _FILE) as stored:
            measures = {
                precision: Measure(*np.nan_to_num(stored[precision]).tolist()) for precision in stored
            }
        for precision, measure in measures.items():
            fault = f"The error is {measure.error:.3g}; the gate is {measure.limit:.3g}."
            passed, place = measure.share <= 1, f"{mixer.name} in {precision}"
            yield Check(_NAME, "alone", place, passed, "" if passed else fault, measure, cached=entry.cached)


def _interpret(mixer: Mixer, folder: Path) -> None:
    errors = {check.precision: np.array([check.error, check.limit]) for check in check_mixer(mixer)}
    np.savez(folder / _FILE, allow_pickle=False, **errors)
