"""Bundles whose calibration has changed since their tensors were frozen.

Such a bundle keeps its frozen tensors and gates as they are, and records the files that it replaced. So it is
verified on the reference's own evidence, exactly as its source was, and the new settings are checked apart.
"""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias

from s1rt.runtime.backends.tensorrt.failures import read_failures
from s1rt.runtime.bundle.bundle import MODEL, Bundle
from s1rt.runtime.errors import BundleError
from s1rt.runtime.families.contract import Family, FittedSettings
from s1rt.runtime.families.registry import family_named
from s1rt.runtime.files.digests import records_of, refuse_escaping_paths
from s1rt.runtime.files.text import decode_text, read_json, write_json
from s1rt.runtime.plan import Planner
from s1rt.store.bundles import rewritten, write_manifest
from s1rt.store.qualification import qualified_files, read_qualification, write_failures, write_qualification

RECORD = f"{MODEL}/recalibration.json"

Files: TypeAlias = dict[str, bytes]
"""The content of a model folder, by path in the bundle."""


@dataclass(frozen=True)
class Recalibration:
    originals: dict[str, str]
    """The text of each changed file, as it was when the tensors were frozen."""
    steps: tuple[FittedSettings, ...]
    """What each calibration since then has set."""

    def restore(self, files: Files) -> Files:
        return files | {name: text.encode() for name, text in self.originals.items()}


def read_recalibration(bundle: Bundle) -> Recalibration | None:
    if RECORD not in bundle.manifest.files:
        return None
    record = read_json(bundle.folder / RECORD, Recalibration, BundleError)
    refuse_escaping_paths(bundle.folder, record.originals)
    return record


def model_files(bundle: Bundle) -> Files:
    bundle.check(names := bundle.files_under(MODEL))
    return {name: (bundle.folder / name).read_bytes() for name in names if name != RECORD}


def with_settings(bundle: Bundle, files: Files, settings: FittedSettings) -> Files:
    """Return a model folder as its family edits it for these settings."""
    if not (write := family_named(bundle.manifest.family).write_settings):
        raise BundleError(f"A {bundle.manifest.family} model has no calibration that s1rt can write.")
    if settings == FittedSettings():
        return files
    with _scratch(files) as folder:
        write(folder / MODEL, settings)
        return {name: (folder / name).read_bytes() for name in files}


def planner_of(bundle: Bundle, files: Files, legacy: bool = False, /, **options: object) -> Planner:
    """Open the planner that a bundle would have with this model folder."""
    family: Family[Planner] = family_named(bundle.manifest.family)
    with _scratch(files) as folder:
        return family.open_planner(
            folder / MODEL, [graph.name for graph in bundle.manifest.graphs], legacy, **options
        )


def write_recalibrated(bundle: Bundle, settings: FittedSettings, output: Path) -> Bundle:
    """Write a copy of a bundle with new settings. The other files keep their digests, and are not read."""
    old = model_files(bundle)
    changed = {name: new for name, new in with_settings(bundle, old, settings).items() if new != old[name]}
    earlier = read_recalibration(bundle) or Recalibration({}, ())
    originals = {name: decode_text(old[name], bundle.folder / name, BundleError) for name in changed}
    with rewritten(bundle, output, bundle.manifest.files.keys() - {*changed, RECORD}) as staging:
        _write(changed, staging)
        write_json(staging / RECORD, Recalibration(originals | earlier.originals, (*earlier.steps, settings)))
        files = bundle.manifest.files | records_of(staging, [*changed, RECORD])
        written = Bundle(staging, write_manifest(staging, replace(bundle.manifest, files=files)))
        # The run on a GPU would be the same again, since it takes the original calibration.
        if qualification := read_qualification(bundle):
            write_qualification(written, replace(qualification, files=qualified_files(written)))
        write_failures(written, read_failures(bundle))
    return Bundle(output, written.manifest)


@contextlib.contextmanager
def _scratch(files: Files) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="s1rt-") as folder:
        _write(files, Path(folder))
        yield Path(folder)


def _write(files: Files, folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
