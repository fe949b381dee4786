"""The `inspect` command."""

from collections.abc import Iterable, Sequence

from rich.table import Table

from s1rt.cli import options
from s1rt.cli.console import print_json, stdout
from s1rt.runtime.bundle.manifest import Build, Kernel
from s1rt.runtime.bundle.precision import Precision


def inspect(bundle: options.BundleSource, as_json: options.AsJson = False) -> None:
    """Show where a bundle came from, what it holds, and whether its engines have run on a GPU."""
    from s1rt.engines.build.memory import memory_summary
    from s1rt.runtime.backends.ort.kernels import kernels_in_use
    from s1rt.runtime.bundle.bundle import Bundle, model_digest
    from s1rt.runtime.bundle.verdict import read_verdict
    from s1rt.runtime.loading import open_planner
    from s1rt.store.qualification import read_qualification

    opened = Bundle.open(bundle)
    manifest, record, name = opened.manifest, read_qualification(opened), open_planner(opened).name
    source, build, verdict = manifest.source, manifest.build, read_verdict(opened)
    held = {
        Precision.FP32: opened.holds("cpu") or opened.holds("fp32"),
        Precision.BF16: any(file.endswith(".engine") for file in manifest.files),
        Precision.INT8: opened.holds("int8"),
    }
    digests = {precision.value: model_digest(manifest, precision) for precision in held if held[precision]}
    mixers = kernels_in_use(opened) if opened.holds("cpu") or opened.holds("int8") else None
    if as_json:
        shown = ("version", "family", "source", "tools", "backbone", "build")
        facts = {key: getattr(manifest, key) for key in shown}
        graphs = [graph.name for graph in manifest.graphs]
        facts |= {
            "graphs": graphs,
            "bytes": opened.size,
            "cpu_mixers": mixers,
            "verdict": verdict,
            "gpu_qualification": record,
        }
        print_json({"model": name, "digests": digests, **facts})
        return
    rows = {
        "Model": f"{name} ({manifest.family})",
        **{f"Digest, {precision}": digest for precision, digest in digests.items()},
        "Checkpoint": "@".join(filter(None, (source.checkpoint, source.revision))),
        "Adapter": source.adapter,
        "Weights digest": source.digest[:16],
        "Window": f"{manifest.backbone.max_tokens:,} tokens",
        "Graphs": ", ".join(graph.name for graph in manifest.graphs),
        "Files": f"{len(manifest.files)}, {opened.size / 1e6:,.1f} MB, format version {manifest.version}",
        "Exported with": ", ".join(f"{tool} {version}" for tool, version in manifest.tools.items()),
        "Mixers on this CPU": mixers,
        "Engines": _engines(build) if build else "none",
        "Kernels": _kernels(build.kernels) if build and build.kernels else None,
        "GPU memory": memory_summary(build) if build else None,
        "Last verification": str(verdict or "none recorded"),
        "Run on a GPU": " ".join([f"{record.summary}.", *record.notices(manifest)]) if record else "no",
    }
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, value in rows.items():
        if value:
            table.add_row(label, value)
    stdout.print(table)


def _engines(build: Build) -> str:
    builder = f"TensorRT ({build.flavour}) {build.tensorrt_version}"
    return f"{len(build.engines)}, {build.kind}, by {builder}, for {_targets(build.targets)}"


def _kernels(kernels: Sequence[Kernel]) -> str:
    mixers = ", ".join(dict.fromkeys(kernel.mixer for kernel in kernels))
    return f"{mixers}, for {_targets(kernel.target for kernel in kernels)}"


def _targets(capabilities: Iterable[int]) -> str:
    return ", ".join(f"SM{capability}" for capability in sorted(set(capabilities)))
