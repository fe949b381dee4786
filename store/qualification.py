"""The record that a bundle's engines, these exact ones, passed verification on a GPU, and what ran there."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import msgspec

from s1rt.runtime.backends.tensorrt.backend import TensorRtBackend
from s1rt.runtime.backends.tensorrt.failures import Failures, engines_digest, read_failures
from s1rt.runtime.bundle.bundle import MODEL, Bundle
from s1rt.runtime.bundle.formats import GPU_FAILURES, QUALIFICATION
from s1rt.runtime.bundle.manifest import Manifest
from s1rt.runtime.bundle.migrations import upgrade_gpu_record
from s1rt.runtime.errors import BundleError
from s1rt.runtime.files.paths import write_atomically
from s1rt.runtime.files.text import Json, read_json
from s1rt.runtime.plan import Mode
from s1rt.store.coverage import BACKBONE, SHARED_PASS, Coverage

_UNKNOWN = "any part that can be named, since the record lists none"


@dataclass(frozen=True)
class GpuRun:
    """The best verification that passed on one kind of GPU."""

    gpu: str
    mode: Mode
    date: str
    coverage: Coverage | None = None
    """Records beside bundles of format 1 have none."""

    def gaps(self, manifest: Manifest, mode: Mode) -> list[str]:
        """Name what this run lacks of the coverage that `mode` asks for."""
        return self.coverage.gaps(manifest, mode) if self.coverage and self.coverage.sizes else [_UNKNOWN]

    def rank(self, manifest: Manifest) -> tuple[int, ...]:
        """Order runs by how much they show."""
        if self.coverage is None:
            return ()
        whole = (not self.gaps(manifest, mode) for mode in ("fast", "standard"))
        return *whole, self.coverage.each_alone, get_args(Mode).index(self.mode)


@dataclass(frozen=True)
class Qualification:
    """`gpu`, `mode` and `date` are those of the best run. A record of format 1 has no other `runs`."""

    gpu: str
    mode: Mode
    date: str
    files: dict[str, str]
    """The SHA-256 of each engine and kernel, and of the files that turn their logits into answers."""
    runs: tuple[GpuRun, ...] = ()

    @property
    def by_gpu(self) -> dict[str, GpuRun]:
        return {run.gpu: run for run in self.runs or [GpuRun(self.gpu, self.mode, self.date)]}

    @property
    def summary(self) -> str:
        runs = (f"{run.mode} verification on {run.gpu}, {run.date}" for run in self.by_gpu.values())
        return f"passed {'; and '.join(runs)}"

    def gaps(self, manifest: Manifest, mode: Mode) -> list[str]:
        return self.by_gpu[self.gpu].gaps(manifest, mode)

    def notices(self, manifest: Manifest) -> Iterator[str]:
        """Say what each run does not show."""
        for run in self.by_gpu.values():
            if gaps := run.gaps(manifest, "standard"):
                yield f"Not run on {run.gpu}: {'; '.join(gaps)}."


def qualification_of(bundle: Bundle, runs: Sequence[GpuRun]) -> Qualification | None:
    """Make a record of the best of these runs on each kind of GPU. Among equals, the later one stands."""
    ranked = sorted(runs, key=lambda run: run.rank(bundle.manifest))
    if not ranked:
        return None
    best, kept = ranked[-1], {run.gpu: run for run in ranked}
    return Qualification(best.gpu, best.mode, best.date, qualified_files(bundle), tuple(kept.values()))


def qualified_files(bundle: Bundle) -> dict[str, str]:
    engines = TensorRtBackend.files(bundle) if bundle.manifest.build else []
    names = {*engines, *bundle.files_under(MODEL)}
    return {name: record.sha256 for name, record in sorted(bundle.manifest.files.items()) if name in names}


def read_qualification(bundle: Bundle) -> Qualification | None:
    """Read the record. Returns None if there is no readable one, or if it is of other engines."""
    try:
        fields = read_json(bundle.folder / QUALIFICATION, Json, BundleError)
        record = msgspec.convert(upgrade_gpu_record(fields, BACKBONE, SHARED_PASS), Qualification)
    except (BundleError, msgspec.ValidationError):
        return None
    applies = bundle.manifest.build and record.files == qualified_files(bundle)
    return record if applies and record.gpu in record.by_gpu else None


def write_qualification(bundle: Bundle, record: Qualification | None) -> None:
    """Write the record, or with None delete it."""
    _write(bundle.folder / QUALIFICATION, record)


def write_failures(bundle: Bundle, by_gpu: Mapping[str, Mode]) -> None:
    _write(bundle.folder / GPU_FAILURES, Failures(engines_digest(bundle), dict(by_gpu)) if by_gpu else None)


def carry_records(earlier: Path, bundle: Bundle) -> None:
    """Copy what is known of a bundle's engines from the folder that it replaces, if theirs are the same."""
    replaced = Bundle(earlier, bundle.manifest)
    write_qualification(bundle, read_qualification(replaced))
    write_failures(bundle, read_failures(replaced))


def _write(path: Path, record: Qualification | Failures | None) -> None:
    if record is None:
        path.unlink(missing_ok=True)
    else:
        write_atomically(path, msgspec.json.format(msgspec.json.encode(record)) + b"\n")
