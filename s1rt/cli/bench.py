"""The `bench` command."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.table import Table
from typer import Argument, Option

from s1rt.cli import options
from s1rt.cli.console import print_json, progress, stdout
from s1rt.runtime.files.text import Json

if TYPE_CHECKING:
    from s1rt.runtime.benchmark.measuring import Benchmark

_DETAILS = {
    "cpu_mixers": "Mixers",
    "contexts": "Execution contexts",
    "cuda_graph_tokens": "Buckets that replay as a CUDA graph",
}


def bench(
    bundle: options.BundleSource,
    requests: Annotated[
        list[Path] | None,
        Argument(
            help="Files of requests to time: lines as for batch, or one JSON value.",
            show_default="the built-in requests",
        ),
    ] = None,
    backend: options.Backend = "auto",
    device: options.Device = 0,
    precision: options.PrecisionOption = None,
    threads: options.Threads = None,
    verbose: options.Verbose = False,
    runs: Annotated[int, Option(min=1, help="How often each request is timed.")] = 5,
    clients: Annotated[int, Option(min=1, max=1024, help="Concurrent callers, for the throughput.")] = 8,
    as_json: options.AsJson = False,
) -> None:
    """Measure load time, latency, throughput, memory and the time in each graph."""
    from s1rt.runtime.api.files import read_requests
    from s1rt.runtime.benchmark.measuring import benchmark
    from s1rt.runtime.bundle.bundle import Bundle
    from s1rt.runtime.families.registry import family_named
    from s1rt.runtime.loading import open_planner

    opened = Bundle.open(bundle)
    bodies: dict[str, Json] = {}
    stems = Counter(path.stem for path in requests or ())
    for path in requests or ():
        own, label = read_requests(path), path.stem if stems[path.stem] == 1 else str(path)
        bodies |= {label if len(own) == 1 else f"{label}, {name}": body for name, body in own.items()}
    if not bodies:
        bodies = family_named(opened.manifest.family).samples("standard", open_planner(opened))
    result = benchmark(
        opened,
        backend,
        bodies,
        runs=runs,
        clients=clients,
        timeline=progress(),
        device=device,
        precision=precision,
        threads=threads,
    )
    if as_json:
        print_json(result)
    else:
        _show(result)


def _show(result: "Benchmark") -> None:
    timings, shared = result.timings, result.throughput
    table = Table("", box=None, header_style="bold")
    for timing in timings:
        table.add_column(timing.name, justify="right")
    table.add_row("tokens", *(f"{timing.tokens:,}" for timing in timings))
    table.add_row("p50", *(_milliseconds(timing.p50) for timing in timings))
    table.add_row("p95", *(_milliseconds(timing.p95) for timing in timings))
    table.add_row("tokens/s", *(f"{timing.tokens_per_second:,.0f}" for timing in timings))
    if result.floor_gflops:
        table.add_row(
            "p50 / floor", *(f"{timing.floor_ratio:.2f}" if timing.floor_ratio else "-" for timing in timings)
        )
    if any(timing.launch for timing in timings):
        table.add_row("launch", *(timing.launch for timing in timings))
    table.add_row("host work", *(_milliseconds(timing.host) for timing in timings))
    for graph in dict.fromkeys(graph for timing in timings for graph in timing.graphs or ()):
        table.add_row(
            graph, *(_milliseconds((timing.graphs or {}).get(graph)) for timing in timings), style="dim"
        )

    stdout.print(
        f"{result.model} on {result.backend} in {result.precision} ({result.hardware})", style="bold"
    )
    stdout.print(table)
    lines = [
        f"Load: {result.load_seconds:.1f} s, and {result.warm_up_seconds:.1f} s more of warming up behind it",
        f"{shared.clients} clients sending {shared.request}: {shared.requests_per_second:,.1f} requests/s, "
        f"{shared.tokens_per_second:,.0f} tokens/s, {shared.requests_per_pass:.1f} requests a pass",
        f"Peak host memory: {result.peak_host_bytes / 1e9:.2f} GB",
    ]
    for name, value in result.details.items():
        shown = ", ".join(map(str, value)) or "none" if isinstance(value, list) else value
        lines.append(f"{_DETAILS.get(name, name.capitalize())}: {shown}")
    if result.device_bytes:
        lines.append(f"GPU memory, by the builder's count: {result.device_bytes / 1e9:.2f} GB")
    if result.floor_gflops:
        lines.append(
            f"Floor: the backbone's matrix products in FP32 at {result.floor_gflops:.0f} GFLOP/s, "
            f"the best rate of a test product whose median was {result.median_gflops:.0f}"
        )
    stdout.print("\n".join(lines), soft_wrap=True)


def _milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1e3:,.{0 if seconds >= 0.1 else 2}f} ms"
