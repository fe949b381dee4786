"""The record that a bundle's engines, these exact ones, passed verification on a GPU, and what ran there."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import get_args

import msgspec

from s1rt.runtime.backends.tensorrt.backend import TensorRtBackend
from s1rt.runtime.bundle.bundle import MODEL, Bundle
from s1rt.runtime.bundle.formats import QUALIFICATION
from s1rt.runtime.bundle.manifest import Build, Manifest
from s1rt.runtime.bundle.shapes import CHUNK, bucketed
from s1rt.runtime.errors import BundleError
from s1rt.runtime.files.paths import write_atomically
from s1rt.runtime.files.text import read_json
from s1rt.runtime.plan import Mode

_UNKNOWN = "any part that can be named, since the record lists none"


@dataclass(frozen=True)
class Coverage:
    """What ran on a GPU."""

    graphs: tuple[str, ...]
    """The heads and encoders."""
    shared_pass: bool
    buckets: tuple[int, ...]
    """By their tokens. Each lies in one profile."""
    longest_segment: int
    each_alone: bool
    """Whether each engine and kernel was compared alone, which needs the full bundle."""

    def gaps(self, manifest: Manifest, every_bucket: bool) -> list[str]:
        """Name what a service could run, and this did not."""
        assert manifest.build is not None
        ends = (graph.name for graph in manifest.graphs if graph.role in ("encoder", "head"))
        gaps = [name for name in ends if name not in self.graphs]
        gaps += [] if self.shared_pass else ["a shared pass"]
        for low, high in pairwise([0, *(profile.limits["tokens"] for profile in manifest.build.profiles)]):
            if not any(low < tokens <= high for tokens in self.buckets):
                gaps.append(f"the profile of {high:,} tokens")
        missing = [str(each[-1]) for each in token_buckets(manifest.build) if each[-1] not in self.buckets]
        return gaps + ([f"the buckets of {', '.join(missing)} tokens"] if missing and every_bucket else [])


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
        return self.coverage.gaps(manifest, every_bucket=mode != "fast") if self.coverage else [_UNKNOWN]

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
            if run.coverage and not run.coverage.each_alone:
                yield f"The recorded run on {run.gpu} was of a slim bundle, so it compared no engine alone."


def token_buckets(build: Build) -> list[range]:
    """List, for each bucket of the engines, the lengths of the passes that are padded to it."""
    limits = build.profiles[-1].limits
    sizes = {bucketed({"tokens": size}, limits)["tokens"] for size in range(1, limits["tokens"] + 1, CHUNK)}
    return [range(low + 1, high + 1) for low, high in pairwise([0, *sorted(sizes)])]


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
        record = read_json(bundle.folder / QUALIFICATION, Qualification, BundleError)
    except BundleError:
        return None
    applies = bundle.manifest.build and record.files == qualified_files(bundle)
    return record if applies and record.gpu in record.by_gpu else None


def write_qualification(bundle: Bundle, record: Qualification | None) -> None:
    """Write the record, or with None delete it."""
    if record is None:
        (bundle.folder / QUALIFICATION).unlink(missing_ok=True)
    else:
        write_atomically(
            bundle.folder / QUALIFICATION, msgspec.json.format(msgspec.json.encode(record)) + b"\n"
        )


def carry_qualification(earlier: Path, bundle: Bundle) -> None:
    """Copy the record of the bundle that this one replaces, if their engines are the same."""
    if record := read_qualification(Bundle(earlier, bundle.manifest)):
        write_qualification(bundle, record)
