"""Plants faults in a copy of a bundle, and renews its hashes so that only the numbers can tell."""

import contextlib
import json
import shutil
from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
from safetensors.numpy import load_file, save_file

from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.bundle.manifest_file import with_checksum
from s1rt.runtime.bundle.shapes import axis_limits
from s1rt.runtime.files.digests import records_of
from s1rt.runtime.files.text import write_json
from s1rt.store.bundles import write_manifest

VARIANTS = ("cpu", "fp32", "bf16")


def copy_of(bundle, folder, engines=False):
    """Without its engines by default, since their ties to the graphs would give any change away."""
    shutil.copytree(bundle.folder, folder, ignore=None if engines else shutil.ignore_patterns("engines"))
    if not engines:
        write_manifest(folder, replace(bundle.manifest, build=None))
    return reseal(folder)


def with_max_tokens(bundle, folder, tokens):
    """Copy a bundle, as if its engines had been built for shorter passes, which are quicker to qualify."""
    manifest = copy_of(bundle, folder, engines=True).manifest
    short, long = manifest.build.profiles
    build = replace(manifest.build, profiles=(short, replace(long, limits=axis_limits(manifest, tokens))))
    write_manifest(folder, replace(manifest, build=build))
    return Bundle.open(folder)


def reseal(folder):
    for holder in (folder / "frozen", folder):
        with edited_json(holder / "manifest.json") as manifest:
            manifest["files"] = records_of(holder)
            del manifest["files"]["manifest.json"]
            manifest["files"].pop("verdict.json", None)
    return Bundle.open(folder)


@contextlib.contextmanager
def edited_json(path):
    content = json.loads(path.read_bytes())
    yield content
    if "checksum" in content:
        path.write_bytes(with_checksum(content))
    else:
        write_json(path, content)


@contextlib.contextmanager
def edited_arrays(path):
    arrays = load_file(path)
    yield arrays
    save_file(arrays, path)


def edit_weight(bundle, graph, name, change, variants=VARIANTS):
    """Replace a weight by `change` of it, wherever these variants store it."""
    places = set()
    for variant in variants:
        model = onnx.load(bundle.folder / f"graphs/{graph}.{variant}.onnx", load_external_data=False)
        tensor = next(tensor for tensor in model.graph.initializer if tensor.name == name)
        place = onnx.external_data_helper.ExternalDataInfo(tensor)
        places.add((place.location, place.offset or 0, tensor.data_type, tuple(tensor.dims)))
    for location, offset, data_type, shape in places:
        dtype = ml_dtypes.bfloat16 if data_type == onnx.TensorProto.BFLOAT16 else np.float32
        stored = np.memmap(bundle.folder / "graphs" / location, dtype, "r+", offset, shape)
        stored[...] = change(np.array(stored, np.float32))
        stored.flush()


def edit_graph(bundle, graph, change, variants=VARIANTS):
    for variant in variants:
        path = bundle.folder / f"graphs/{graph}.{variant}.onnx"
        model = onnx.load(path, load_external_data=False)
        change(model.graph)
        path.write_bytes(model.SerializeToString())


def then(op, *constants):
    """A change that sends a graph's output through one more node."""

    def change(graph):
        result = graph.output[0].name
        producer = next(node for node in graph.node if result in node.output)
        producer.output[list(producer.output).index(result)] = "intact"
        names = [f"planted{index}" for index in range(len(constants))]
        graph.initializer.extend(map(onnx.numpy_helper.from_array, map(np.asarray, constants), names))
        graph.node.append(onnx.helper.make_node(op, ["intact", *names], [result]))

    return change
