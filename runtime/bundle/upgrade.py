"""Turns the manifest of a format-1 bundle into one of today's format, in memory."""

from dataclasses import dataclass

import msgspec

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
