"""The links by which a check of the FP32 twin says something about an engine that never ran here."""

import mmap
from collections.abc import Iterator
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto

import s1rt.engines.verify
from s1rt.engines.verify.emulation import read_graph
from s1rt.export.storage.cache import Entry, cached, source_digest
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.bundle.manifest import Build, Graph
from s1rt.runtime.errors import BackendError, BundleError, StorageError
from s1rt.scoring.arrays import Array

_SLAB = 1 << 24
_FAULT = "fault.txt"


def engine_faults(bundle: Bundle, build: Build) -> Iterator[str]:
    """Each engine must have been built from its graph: the manifest says so, and so must the engine."""
    for name, graph in bundle.graphs("bf16").items():
        engine, digest = build.engines.get(name), bundle.graph_digest(graph)
        if engine is None or engine.path not in bundle.manifest.files:
            yield f"Graph {name} has no engine."
        elif engine.graph_digest != digest or not _contains(bundle.folder / engine.path, digest.encode()):
            yield f"The engine of {name} was built from another graph."


def twin_faults(bundle: Bundle) -> tuple[list[str], bool]:
    """Each engine graph must have its twin's nodes, and its twin's weights rounded to the nearest BF16.

    Also says whether every finding came from the cache.
    """
    faults, all_cached = [], True
    for graph in bundle.manifest.graphs:
        try:
            entry = _compared_with_twin(bundle, graph)
        except StorageError:
            raise
        except (BackendError, BundleError) as error:
            return [str(error)], False
        all_cached &= entry.cached
        if fault := (entry.folder / _FAULT).read_text("utf-8"):
            faults.append(f"The engine graph {graph.name} differs from its FP32 twin in {fault}.")
    return faults, all_cached


def _contains(path: Path, content: bytes) -> bool:
    if not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        return mapped.find(content) >= 0


def _compared_with_twin(bundle: Bundle, graph: Graph) -> Entry:
    files = graph.variants["fp32"], graph.variants["bf16"]

    def make(folder: Path) -> None:
        fault = _twin_fault(*(bundle.folder / file.path for file in files))
        bundle.check(name for file in files for name in (file.path, *file.weights))
        (folder / _FAULT).write_text(fault, "utf-8")

    key = source_digest(s1rt.engines.verify), [bundle.graph_digest(file) for file in files]
    return cached("twins", key, make)


def _twin_fault(twin_path: Path, engine_path: Path) -> str:
    twin, engine = (read_graph(path.read_bytes(), path.name).graph for path in (twin_path, engine_path))
    for node in engine.node:
        for attribute in node.attribute:
            if (node.op_type, attribute.name, attribute.i) == ("Cast", "to", TensorProto.BFLOAT16):
                attribute.i = TensorProto.FLOAT
    if (twin.node, twin.input, twin.output) != (engine.node, engine.input, engine.output):
        return "its nodes"
    if [(t.name, t.dims) for t in twin.initializer] != [(t.name, t.dims) for t in engine.initializer]:
        return "its list of weights"
    for exact, rounded in zip(twin.initializer, engine.initializer, strict=True):
        if exact != rounded and not _is_rounding(exact, rounded, twin_path.parent):
            return f"the weight {exact.name}"
    return ""


def _is_rounding(exact: TensorProto, rounded: TensorProto, folder: Path) -> bool:
    external = exact.data_location == rounded.data_location == TensorProto.EXTERNAL
    if not external or (exact.data_type, rounded.data_type) != (TensorProto.FLOAT, TensorProto.BFLOAT16):
        return False
    pairs = zip(_slabs(exact, folder, np.float32), _slabs(rounded, folder, np.uint16), strict=True)
    return all(np.array_equal(wide.astype(ml_dtypes.bfloat16).view(np.uint16), bits) for wide, bits in pairs)


def _slabs(tensor: TensorProto, folder: Path, dtype: type[np.generic]) -> Iterator[Array]:
    """onnx 1.24 refuses to read external data from a file with several hard links, as a bundle's have."""
    place, count = onnx.external_data_helper.ExternalDataInfo(tensor), int(np.prod(tensor.dims))
    with (folder / place.location).open("rb") as file:
        file.seek(place.offset or 0)
        for start in range(0, count, _SLAB):
            yield np.fromfile(file, dtype, min(_SLAB, count - start))
