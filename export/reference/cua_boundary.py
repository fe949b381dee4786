"""Freezes the reference's tensors as a boundary dump."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from s1rt.export.cache_keys import TOOLS
from s1rt.export.checkpoint.locate import ADAPTER_CONFIG
from s1rt.export.families.open import Checkpoint
from s1rt.export.reference.run import ReferenceRun, TokenPath, paths_of
from s1rt.runtime.api.files import plan_all
from s1rt.runtime.errors import S1rtError
from s1rt.runtime.families.cua.planner import CuaPlan, CuaPlanner
from s1rt.runtime.files.digests import record_of
from s1rt.runtime.files.text import Json
from s1rt.runtime.images.processor import processor_file
from s1rt.runtime.progress import Timeline
from s1rt.scoring.arrays import Floats
from s1rt.store.cache import tool_versions
from s1rt.store.frozen.cua_boundary import (
    BoundaryCase,
    ConfigFiles,
    ModelTensors,
    Provenance,
    write_boundary,
)


def freeze_boundary(
    checkpoint: Checkpoint, requests: Mapping[str, Json], output: Path, timeline: Timeline
) -> None:
    base, adapter, planner = checkpoint.location, checkpoint.options.adapter, checkpoint.planner
    assert isinstance(planner, CuaPlanner)
    if planner.config.mode != "multimodal":
        raise S1rtError("A boundary dump holds screenshot requests. Use the multimodal adapter.")
    if adapter is None:
        raise S1rtError("A boundary dump records its adapter. Give the base and --adapter, unmerged.")
    lock = base.lock
    provenance = Provenance(
        base_revision=base.revision,
        adapter_revision=adapter.revision,
        weights_manifest_sha256=record_of(lock).sha256 if lock else None,
        environment=tool_versions(*TOOLS),
        execution={"device": "cpu", "adapter_merged": False},
    )
    configs = ConfigFiles(
        base.folder / "config.json", processor_file(base.folder), adapter.folder / ADAPTER_CONFIG
    )
    plan_all(planner, requests)  # so that a refusal names its request
    planned = {name: (request, planner.plan(request)) for name, request in requests.items()}
    write_boundary(output, _cases(checkpoint, planned, timeline), configs, planner.letter_ids, provenance)


@torch.inference_mode()
def _cases(
    checkpoint: Checkpoint, planned: Mapping[str, tuple[Json, CuaPlan]], timeline: Timeline
) -> Iterator[BoundaryCase]:
    paths = {name: paths_of(plan.trees) for name, (_, plan) in planned.items()}
    run = ReferenceRun(checkpoint.model, [path for own in paths.values() for path in own], timeline)
    by_role: dict[str, dict[TokenPath, Floats]] = {}
    for graph, outputs in run.graphs():  # of the stages, the last one stays
        by_role[graph.role] = {path: states.fp32.numpy() for path, states in outputs.items()}

    def tensors(path: TokenPath) -> ModelTensors:
        logits = run.logits(path, outputs[path]).fp32.numpy()
        return ModelTensors(
            by_role["encoder"][path], by_role["input"][path], by_role["stage"][path][-1], logits
        )

    for name, (request, plan) in planned.items():
        yield BoundaryCase(name, request, plan, [tensors(path) for path in paths[name]])
