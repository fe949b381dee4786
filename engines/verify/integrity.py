"""The checks on a bundle's files, and the record that its engines passed on a GPU.

They also connect an engine that cannot run here to what did run: the engine was built from its BF16 graph,
and that graph is its FP32 twin with rounded weights. So a check of the twin says something about the engine.
"""

import mmap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import ml_dtypes
import numpy as np
import onnx_ir as ir

import s1rt.engines.verify
from s1rt.engines.verify import targets
from s1rt.engines.verify.emulation import is_cast_to_bf16, read_graph
from s1rt.engines.verify.results import FROZEN_TENSORS, Check, Note
from s1rt.runtime.backends.tensorrt.failures import read_failures
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.bundle.formats import MANIFEST
from s1rt.runtime.bundle.manifest import EngineKind, GraphFile, Variant
from s1rt.runtime.errors import BackendError, BundleError, StorageError
from s1rt.runtime.files.digests import FileRecord, damaged_files, record_of
from s1rt.runtime.plan import Mode
from s1rt.scoring.arrays import Array
from s1rt.store.cache import CacheEntry, cached, source_digest
from s1rt.store.frozen.format import Frozen
from s1rt.store.qualification import (
    GpuRun,
    Qualification,
    qualification_of,
    read_qualification,
    write_failures,
    write_qualification,
)

_BUNDLE = targets.BUNDLE.name
_SLAB = 1 << 24
_FAULT = "fault.txt"

_Stamp = tuple[int, int] | None
"""A file's inode and time of modification, or None if it is missing."""


@dataclass(frozen=True)
class FileSnapshot:
    """Some files of a folder as they were at the start, which is what the verdict is about."""

    folder: Path
    files: Mapping[str, FileRecord]
    stamps: Mapping[str, _Stamp]

    @classmethod
    def of_manifest(cls, folder: Path) -> "FileSnapshot":
        """Record a folder's manifest. Do so before reading it, or a change in between would go unseen."""
        files = {MANIFEST: record_of(folder / MANIFEST)} if (folder / MANIFEST).is_file() else {}
        return cls(folder, files, _stamps(folder, files))

    def with_files(self, files: Mapping[str, FileRecord]) -> "FileSnapshot":
        """Add the files that the manifest lists."""
        return FileSnapshot(
            self.folder, {**self.files, **files}, {**_stamps(self.folder, files), **self.stamps}
        )

    def changes(self) -> list[str]:
        damage = damaged_files(self.folder, self.files)
        # The stamps also show a file that was changed, and changed back.
        touched = [
            name for name, stamp in _stamps(self.folder, self.files).items() if stamp != self.stamps[name]
        ]
        return [
            f"In {self.folder}, {fault}." for fault in damage or (f"{name} was rewritten" for name in touched)
        ]


def check_hashes(bundle: Bundle, snapshot: FileSnapshot) -> Check:
    """Check that every graph has a hash, and that every file matches its own."""
    needed = {
        name
        for variant in get_args(Variant)
        for kind in get_args(EngineKind)
        for name in bundle.graph_files(variant, kind)
    }
    needed |= {kernel.path for kernel in bundle.manifest.build.kernels} if bundle.manifest.build else set()
    absent = [] if bundle.is_slim else sorted(needed - bundle.manifest.files.keys())
    unlisted = [f"The manifest has no hash for {name}." for name in absent]
    return Check.from_faults(_BUNDLE, "files", "hashes", [*unlisted, *snapshot.changes()])


def check_unchanged(snapshots: Iterable[FileSnapshot]) -> Check:
    changes = (change for snapshot in snapshots for change in snapshot.changes())
    return Check.from_faults(_BUNDLE, "files", "unchanged", changes)


def check_same_checkpoint(bundle: Bundle, frozen: Frozen) -> Check:
    same = frozen.source_digest in (None, bundle.manifest.source.digest)
    fault = (
        f"{frozen.folder} was frozen from another checkpoint or adapter than the bundle was exported from. "
        "Freeze this checkpoint, or verify the bundle of that one."
    )
    return Check.from_faults(_BUNDLE, "files", FROZEN_TENSORS, [] if same else [fault])


def check_engines_match_graphs(bundle: Bundle) -> Check | Note:
    """Check that the manifest and each engine itself name the graph that the engine should be built from."""
    if not (build := bundle.manifest.build):
        return Note("The bundle has no engines." + " `s1rt build` adds them." * bundle.holds("bf16"))
    faults = []
    for name, graph in bundle.engine_graphs(build.kind).items():
        engine, digest = build.engines.get(name), bundle.graph_digest(graph)
        if engine is None or engine.path not in bundle.manifest.files:
            faults.append(f"Graph {name} has no engine.")
        elif engine.graph_digest != digest or not _contains(bundle.folder / engine.path, digest.encode()):
            faults.append(f"The engine of {name} was built from another graph.")
    return Check.from_faults(_BUNDLE, "structure", "engines", faults)


def check_bf16_matches_fp32(bundle: Bundle) -> Check:
    """Check that each engine graph has its twin's nodes, and its weights rounded to the nearest BF16."""
    kind = bundle.manifest.engine_kind
    faults, all_cached, twins = [], True, bundle.graphs("fp32", kind)
    for name, graph in bundle.graphs("bf16", kind).items():
        if name not in twins:
            faults.append(f"The engine graph {name} has no FP32 twin.")
            continue
        try:
            entry = _cached_difference(bundle, twins[name], graph)
        except StorageError:
            raise
        except (BackendError, BundleError) as error:
            return Check.from_faults(_BUNDLE, "structure", "twins", [str(error)])
        all_cached &= entry.cached
        if difference := (entry.folder / _FAULT).read_text("utf-8"):
            faults.append(f"The engine graph {name} differs from its FP32 twin in {difference}.")
    return Check.from_faults(_BUNDLE, "structure", "twins", faults, all_cached)


def check_kernels_compiled(bundle: Bundle) -> Iterator[Check]:
    """Check that split engines come with kernels for each of their mixers, on each of their targets."""
    build = bundle.manifest.build
    if build and build.kind == "split":
        compiled = {(kernel.mixer, kernel.target) for kernel in build.kernels}
        mixers = dict.fromkeys(graph.mixer.name for graph in bundle.manifest.split_graphs if graph.mixer)
        faults = (
            f"{m} has no kernels for SM{t}." for m in mixers for t in build.targets if (m, t) not in compiled
        )
        yield Check.from_faults(_BUNDLE, "structure", "kernels compiled", faults)


def check_qualified(bundle: Bundle, record: Qualification | None, mode: Mode) -> Check:
    remedy = "Run `s1rt verify --backend tensorrt` on one."
    if record is None:
        faults = [f"These engines have not passed on a GPU. {remedy}"]
    elif gaps := record.gaps(bundle.manifest, mode):
        faults = [f"This has not run on a GPU: {'; '.join(gaps)}. {remedy}"]
    else:
        faults = []
    return Check.from_faults(_BUNDLE, "files", "GPU qualification", faults)


def update_qualification(
    bundle: Bundle, mode: Mode, passed: GpuRun | None, wrong_on: str | None
) -> tuple[Qualification | None, list[Note]]:
    """Record a run that `passed`, or bar the engines from a GPU. Returns the new record of passes."""
    earlier = read_qualification(bundle)
    if not (passed or wrong_on):
        return earlier, []
    runs = [run for gpu, run in earlier.by_gpu.items() if gpu != wrong_on] if earlier else []
    record = qualification_of(bundle, [*runs, *([passed] if passed else [])])
    failures = read_failures(bundle)
    if wrong_on:
        failures[wrong_on] = max(mode, failures.get(wrong_on, mode), key=get_args(Mode).index)
    elif passed and get_args(Mode).index(mode) >= get_args(Mode).index(failures.get(passed.gpu, mode)):
        failures.pop(passed.gpu, None)
    try:
        write_failures(bundle, failures)
        write_qualification(bundle, record)
    except OSError as error:
        note = Note(
            f"{bundle.folder} cannot take the record of this run on a GPU ({error.strerror}), so "
            "neither `--require-gpu` nor `load` will know of it. Verify a copy that can be written."
        )
        return record, [note]
    return record, []


def _stamps(folder: Path, names: Iterable[str]) -> dict[str, _Stamp]:
    stats = {name: (folder / name).stat() if (folder / name).is_file() else None for name in names}
    return {name: None if stat is None else (stat.st_ino, stat.st_mtime_ns) for name, stat in stats.items()}


def _contains(path: Path, content: bytes) -> bool:
    if not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        return mapped.find(content) >= 0


def _cached_difference(bundle: Bundle, twin: GraphFile, engine: GraphFile) -> CacheEntry:
    def make(folder: Path) -> None:
        difference = _difference(bundle.folder / twin.path, bundle.folder / engine.path)
        bundle.check(name for file in (twin, engine) for name in (file.path, *file.weights))
        (folder / _FAULT).write_text(difference, "utf-8")

    key = source_digest(s1rt.engines.verify), [bundle.graph_digest(file) for file in (twin, engine)]
    return cached("twins", key, make)


def _difference(twin_path: Path, engine_path: Path) -> str:
    """Name the first way in which an engine graph is not its twin in BF16, or return "" if there is none."""
    twin, engine = (read_graph(path, path.name).graph for path in (twin_path, engine_path))
    for node in filter(is_cast_to_bf16, engine):
        node.attributes.add(ir.AttrInt64("to", int(ir.DataType.FLOAT)))
    for value in (*engine.inputs, *engine.outputs):
        if value.dtype == ir.DataType.BFLOAT16:
            value.dtype = ir.DataType.FLOAT
    if _structure(twin) != _structure(engine):
        return "its nodes"
    fp32_weights, bf16_weights = _weights(twin), _weights(engine)
    if [(w.name, w.shape) for w in fp32_weights] != [(w.name, w.shape) for w in bf16_weights]:
        return "its list of weights"
    for fp32, bf16 in zip(fp32_weights, bf16_weights, strict=True):
        if ir.to_proto(fp32) != ir.to_proto(bf16) and not _is_rounding(fp32, bf16):
            return f"the weight {fp32.name}"
    return ""


def _structure(graph: ir.Graph) -> tuple[object, ...]:
    """Serialise a graph's nodes, inputs and outputs, since onnx-ir compares them by identity."""
    return (
        [ir.serde.serialize_node(node) for node in graph],
        [ir.serde.serialize_value(value) for value in graph.inputs],
        [ir.serde.serialize_value(value) for value in graph.outputs],
    )


def _weights(graph: ir.Graph) -> list[ir.TensorProtocol]:
    return [value.const_value for value in graph.initializers.values() if value.const_value is not None]


def _is_rounding(fp32: ir.TensorProtocol, bf16: ir.TensorProtocol) -> bool:
    if not (isinstance(fp32, ir.ExternalTensor) and isinstance(bf16, ir.ExternalTensor)):
        return False
    if (fp32.dtype, bf16.dtype) != (ir.DataType.FLOAT, ir.DataType.BFLOAT16):
        return False
    pairs = zip(_slabs(fp32, np.float32), _slabs(bf16, np.uint16), strict=True)
    return all(np.array_equal(slab.astype(ml_dtypes.bfloat16).view(np.uint16), bits) for slab, bits in pairs)


def _slabs(tensor: ir.ExternalTensor, dtype: type[np.generic]) -> Iterator[Array]:
    """Read a weight in parts. onnx-ir 1.2 refuses hard links, which bundles of format 1 may have."""
    with Path(tensor.path).open("rb") as file:
        file.seek(tensor.offset or 0)
        for start in range(0, tensor.size, _SLAB):
            yield np.fromfile(file, dtype, min(_SLAB, tensor.size - start))
