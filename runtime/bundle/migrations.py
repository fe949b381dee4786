"""All that converts stored data of an earlier format, in memory.

A field that was only added needs nothing here: its default says what data without it means. Those fields are
`legacy` in frozen tensors and batch journals, `int8_limit` in a known answer, `bulk` in a gate, `runs`
and `coverage` in a GPU record, and `causal` and `persistent` in a manifest, by which format 3 differs from 2.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath

import msgspec

from s1rt.runtime.bundle.manifest import Source
from s1rt.runtime.files.text import Json

_TARGETS = (89,)
"""Format 1 had engines for SM89 alone."""


@dataclass(frozen=True)
class _Graph:
    name: str
    role: str
    variants: dict[str, Json]


@dataclass(frozen=True)
class _Manifest:
    """The parts of format 1 that have changed since."""

    graphs: tuple[_Graph, ...]
    build: Json | None = None


def upgrade_format_1(manifest: Json) -> Json:
    """Add what format 1 left implicit. Raises `msgspec.ValidationError` if the manifest is malformed."""
    old = msgspec.convert(manifest, _Manifest)
    graphs = [
        vars(graph) | {"variants": {name: _upgraded(name, file) for name, file in graph.variants.items()}}
        for graph in old.graphs
    ]
    return manifest | {"graphs": graphs, "build": old.build and old.build | {"targets": _TARGETS}}


def _upgraded(variant: str, file: Json) -> Json:
    """Give a graph file a list of its one output, and the precision that its variant implied."""
    return file | {"outputs": [file.get("output")], "precision": "bf16" if variant == "bf16" else "fp32"}


def without_folders(source: Source) -> Source:
    """Keep only the last name of a path on the build machine, which format 1 recorded whole."""
    checkpoint = source.checkpoint if source.revision else PurePath(source.checkpoint).name
    adapter = source.adapter
    if adapter and not re.search(r"@[0-9a-f]{40}$", adapter):
        adapter = PurePath(adapter).name
    return replace(source, checkpoint=checkpoint, adapter=adapter)


@dataclass(frozen=True)
class _Coverage:
    """As records beside bundles of format 2 have it."""

    graphs: tuple[str, ...] = ()
    shared_pass: bool = False
    buckets: tuple[int, ...] = ()


def upgrade_gpu_record(record: Json, backbone: str, shared_pass: str) -> Json:
    """List what ran by graph and axis, under the given names. Format 2 noted no size but that of a pass."""
    runs = msgspec.convert(record.get("runs", []), list[Json])
    for run in runs:
        if (old := msgspec.convert(run.get("coverage") or {}, _Coverage)).buckets:
            sizes = {backbone: {"tokens": old.buckets}, **{graph: {} for graph in old.graphs}}
            run["coverage"] = run["coverage"] | {"sizes": sizes, "branches": [shared_pass] * old.shared_pass}
    return record | {"runs": runs}


def as_frozen(frozen: Json | None, response: Json) -> Json:
    """Leave `x_span_inputs` out of a response, if it is to be compared with a frozen one that predates it."""
    return {key: value for key, value in response.items() if key != "x_span_inputs" or key in (frozen or {})}


_WHOLE_STATE = ("state", "text", "image")
_USUAL_TEXTS = (
    *("title", "subject", "message", "body", "content", "comment", "description", "review", "sentence"),
    *("request", "user", "prompt", "query", "question", "input", "answer", "response", "output"),
    *("source", "context", "document"),
)


def guessed_text_columns(names: Sequence[str], id: str, over: Collection[str]) -> list[str]:
    """Find the columns that a batch read if its journal is `legacy`, which holds only their digest."""
    others = [name for name in names if name != id and (name != "expected" or name in over)]
    whole = [name for name in _WHOLE_STATE if name in others][:1]
    usual = whole or [name for name in others if name in _USUAL_TEXTS] or others
    return [name for name in others if name in usual or name in over]
