"""Freezes the reference's tensors for the built-in requests, or for the user's own."""

import hashlib
import pkgutil
from collections.abc import Mapping
from pathlib import Path

from s1rt.export.checkpoint import Checkpoint
from s1rt.export.keys import TOOLS, code_key, runtime_key
from s1rt.runtime import frozen
from s1rt.runtime.cache import Entry, cached, tool_versions
from s1rt.runtime.documents import Json
from s1rt.runtime.errors import S1rtError
from s1rt.runtime.families import Mode
from s1rt.runtime.outputs import staged_output
from s1rt.runtime.plan import Plan
from s1rt.runtime.request_files import plan_all
from s1rt.runtime.timeline import Timeline

NATIVE = "native"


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
    if requests is None:
        requests = checkpoint.family.samples(mode, checkpoint.planner)
    writers = {each.option: each.writer for each in checkpoint.family.foreign_formats.values()}
    if format in writers:
        pkgutil.resolve_name(writers[format])(checkpoint, _planned(checkpoint, requests), output, timeline)
    elif format == NATIVE:
        with staged_output(output, frozen.FORMAT) as staging:
            frozen_entry(checkpoint, requests, timeline).link_into(staging, ".")
    else:
        known = ", ".join((NATIVE, *writers))
        raise S1rtError(
            f"A {checkpoint.family.name} model cannot be frozen as {format!r}. Its formats: {known}."
        )


def frozen_entry(checkpoint: Checkpoint, requests: Mapping[str, Json], timeline: Timeline) -> Entry:
    """The cache's folder of frozen tensors for these requests."""
    contents, source = checkpoint.contents, checkpoint.source

    def make(folder: Path) -> None:
        from s1rt.export.recording import record  # transformers takes seconds to import

        cases, gates = record(contents, _planned(checkpoint, requests), timeline)
        frozen.write_frozen(folder, cases, gates, source.digest, tool_versions(*TOOLS))

    files = {name: hashlib.sha256(content).hexdigest() for name, content in contents.model_files.items()}
    settings = [graph.module.settings for graph in contents.graphs]
    # As text, since the order of a request's keys matters and a digest sorts them.
    key = code_key(), runtime_key(), source.digest, settings, files, repr(requests)
    with timeline.activity("freeze answers and gates") as activity:
        entry = cached("frozen", key, make)
        activity.cached, activity.note = entry.cached, f"{len(requests)} requests"
    return entry


def _planned(checkpoint: Checkpoint, requests: Mapping[str, Json]) -> dict[str, tuple[Json, Plan]]:
    return {name: (requests[name], plan) for name, plan in plan_all(checkpoint.planner, requests).items()}
