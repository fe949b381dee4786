"""Turns the manifest of a format-1 bundle into one of today's format, in memory."""

from s1rt.runtime.files.text import Json


def upgrade_format_1(manifest: Json) -> Json:
    """Each graph had one output and a precision that its variant implied, and engines were for SM89."""
    graphs = [
        graph | {"variants": {name: _upgraded_graph(name, file) for name, file in graph["variants"].items()}}
        for graph in manifest["graphs"]
    ]
    build = manifest.get("build") and manifest["build"] | {"targets": [89]}
    return manifest | {"graphs": graphs, "build": build}


def _upgraded_graph(variant: str, file: Json) -> Json:
    return file | {"outputs": [file["output"]], "precision": "bf16" if variant == "bf16" else "fp32"}
