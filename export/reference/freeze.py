"""Freezes the reference's tensors for the built-in requests, or for the user's own."""

import contextlib
import hashlib
from collections.abc import Mapping
from pathlib import Path

from s1rt.export.cache_keys import TOOLS, code_key, runtime_key
from s1rt.export.families.open import Checkpoint
from s1rt.runtime.api.files import plan_all
from s1rt.runtime.errors import S1rtError
from s1rt.runtime.families.registry import CUA
from s1rt.runtime.files.text import Json
from s1rt.runtime.plan import Mode, Plan
from s1rt.runtime.progress import Timeline
from s1rt.store.cache import CacheEntry, cached, not_keeping, tool_versions
from s1rt.store.frozen.format import FORMAT, read_native, write_frozen
from s1rt.store.frozen.gates import Gates
from s1rt.store.outputs import staged_output

NATIVE, BOUNDARY = "native", "boundary"


def freeze(
    checkpoint: Checkpoint,
    output: Path,
    *,
    mode: Mode = "standard",
    requests: Mapping[str, Json] | None = None,
    format: str = NATIVE,
    timeline: Timeline | None = None,
) -> None:
    """Write frozen tensors to `output`. `requests`, by name, take the place of the built-in ones."""
    timeline = timeline or Timeline()
    is_traffic = requests is not None
    if requests is None:
        requests = checkpoint.family.samples(mode, checkpoint.planner)
    formats = (NATIVE, BOUNDARY) if checkpoint.family is CUA else (NATIVE,)
    if format not in formats:
        raise S1rtError(
            f"A {checkpoint.family.name} model cannot be frozen as {format!r}. "
            f"Its formats: {', '.join(formats)}."
        )
    if format == BOUNDARY:
        from s1rt.export.reference.cua_boundary import freeze_boundary  # imports transformers

        with not_keeping("reference"):
            freeze_boundary(checkpoint, requests, output, timeline)
    else:
        with staged_output(output, FORMAT) as staging:
            plan_all(checkpoint.planner, requests)  # so that a bad one need not wait for the built-in gates
            built_in = _built_in_gates(checkpoint, timeline) if is_traffic else None
            with not_keeping("frozen", "reference") if is_traffic else contextlib.nullcontext():
                frozen_entry(checkpoint, requests, timeline, built_in).copy_into(staging, ".")


def frozen_entry(
    checkpoint: Checkpoint, requests: Mapping[str, Json], timeline: Timeline, built_in: Gates | None = None
) -> CacheEntry:
    """Return the frozen tensors of these requests, which are a user's if `built_in` gates are given."""
    model, source = checkpoint.model, checkpoint.source

    def make(folder: Path) -> None:
        from s1rt.export.reference.record import record  # transformers takes seconds to import

        cases, gates = record(model, _planned(checkpoint, requests), timeline, built_in)
        write_frozen(folder, cases, gates, source.digest, tool_versions(*TOOLS))

    files = {name: hashlib.sha256(content).hexdigest() for name, content in model.model_files.items()}
    settings = [graph.module.settings for graph in model.graphs]
    # As text, since the order of a request's keys matters and a digest sorts them.
    key = code_key(), runtime_key(), source.digest, settings, files, repr(requests)
    with timeline.activity("freeze answers and gates") as activity:
        entry = cached("frozen", key, make)
        activity.cached, activity.note = entry.cached, f"{len(requests)} requests"
    return entry


def _built_in_gates(checkpoint: Checkpoint, timeline: Timeline) -> Gates | None:
    requests = checkpoint.family.samples("standard", checkpoint.planner)
    return read_native(frozen_entry(checkpoint, requests, timeline).folder).gates


def _planned(checkpoint: Checkpoint, requests: Mapping[str, Json]) -> dict[str, tuple[Json, Plan]]:
    return {name: (requests[name], plan) for name, plan in plan_all(checkpoint.planner, requests).items()}
