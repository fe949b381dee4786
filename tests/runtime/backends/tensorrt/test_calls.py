"""How many calls into CUDA and TensorRT a pass makes, at the depth of the 0.8B model."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest

from s1rt.runtime.backends.tensorrt import backend as tensorrt_backend
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.bundle.manifest import Engine
from s1rt.runtime.execution.scheduler import Scheduler
from s1rt.runtime.files.digests import records_of
from tests.support import bundles
from tests.support.checkpoints import FULL, LINEAR, random_vela
from tests.support.stand_in import stand_in_device
from tests.support.trees import tree_of
from tests.support.vela_cases import planner_for

WORKLOADS = Path(__file__).parents[4] / "benchmarks/workloads"


def with_empty_engines(bundle, like):
    """Give a bundle the kernels and profiles of another, and engines that only the stand-in loads."""
    shutil.copytree(like.folder / "kernels", bundle.folder / "kernels")
    (bundle.folder / "engines").mkdir()
    engines = {}
    for name, graph in bundle.engine_graphs("split").items():
        engines[name] = Engine(f"engines/{name}.engine", bundle.graph_digest(graph), 0)
        (bundle.folder / engines[name].path).write_text(f"vtrt {name}")
    build = dataclasses.replace(like.manifest.build, engines=engines)
    manifest = dataclasses.replace(bundle.manifest, build=build, files=records_of(bundle.folder))
    return Bundle(bundle.folder, manifest)


@pytest.mark.slow
def test_a_warm_pass_makes_few_calls_and_a_change_of_short_bucket_binds_no_layer(vela_bundle, tmp_path):
    def calls(trees):
        gpu.reset_counts()
        scheduler.run(trees)
        return gpu.calls.total() / gpu.counts.synchronises  # `long` takes two passes

    checkpoint = random_vela(tmp_path / "checkpoint", [LINEAR, LINEAR, LINEAR, FULL] * 6)
    bundle = with_empty_engines(bundles.exported(checkpoint, tmp_path / "bundle", mode="fast"), vela_bundle)
    with stand_in_device(bundle) as gpu:
        gpu.computes = False
        scheduler = Scheduler(tensorrt_backend.TensorRtBackend(bundle), bundle.manifest)
        scheduler.backend.finish_warm_up()
        for name, most in {"one": 15, "guard": 10, "signals": 120, "long": 120}.items():
            trees = planner_for().plan(json.loads((WORKLOADS / f"{name}.json").read_bytes())).trees
            calls(trees)
            warm = calls(trees)
            calls([tree_of(1500, 0)])
            assert warm <= most and calls(trees) <= max(most, 15), name
        scheduler.close()
