"""Counts a pass's kernels, traffic and arithmetic, and estimates an RTX 4090's floor from them.

    python -m benchmarks.pass_costs BUNDLE benchmarks/workloads/*.json [--engines split --engines staged]

It reads the builder's log and the mixers' launch lists, and needs no GPU. It measures no time: the floors are
estimates from the card's published peak rates.
"""

import argparse
import multiprocessing
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args

import numpy as np
from rich.console import Console
from rich.table import Table

from benchmarks.arithmetic import Kind, count, count_mixer, launch_bytes
from benchmarks.builder_log import EngineStep, engine_steps
from s1rt.engines.build.build import builder_options, profile_tokens
from s1rt.engines.build.memory import memory_summary
from s1rt.engines.build.worker import BuilderOptions, ShapeRange
from s1rt.engines.kernels.launches import launches_of
from s1rt.runtime.backends.contract import Backend, Program
from s1rt.runtime.backends.tensorrt.mixers import CHUNK_TABLE, as_kernels
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.bundle.manifest import EngineKind, Graph, Mixer
from s1rt.runtime.bundle.shapes import axis_limits, bucketed, pass_tokens, shape_at
from s1rt.runtime.errors import S1rtError
from s1rt.runtime.execution.passes import STATES
from s1rt.runtime.execution.scheduler import Scheduler
from s1rt.runtime.files.text import Json, read_json
from s1rt.runtime.loading import open_planner
from s1rt.runtime.plan import Block, GraphCall, Tree
from s1rt.scoring.arrays import Floats, Ints


@dataclass(frozen=True)
class Peaks:
    """A card's published rates: dense BF16 with FP32 accumulation, plain FP32, and its memory's."""

    bf16: float
    fp32: float
    bytes_per_second: float

    def seconds(self, operations: Counter[Kind], moved: int) -> float:
        arithmetic = sum(
            n / (self.fp32 if kind == "FP32 products" else self.bf16) for kind, n in operations.items()
        )
        return max(arithmetic, moved / self.bytes_per_second)


PEAKS = {  # from NVIDIA's architecture papers and data sheets
    "rtx4090": Peaks(165.2e12, 82.6e12, 1008e9),
    "rtx3090": Peaks(71e12, 35.6e12, 936e9),
    "rtx5090": Peaks(209.5e12, 104.8e12, 1792e9),
    "l4": Peaks(121e12, 30.3e12, 300e9),
    "l40s": Peaks(362e12, 91.6e12, 864e9),
    "a10": Peaks(125e12, 31.2e12, 600e9),
    "a100": Peaks(312e12, 19.5e12, 1555e9),
}
TARGET = 89
PLAIN_TOKENS = 1024


@dataclass(frozen=True)
class Cost:
    padded_tokens: int = 0
    kernels: int = 0
    bytes: int = 0
    """Each kernel's tensors count once, whether or not the GPU's cache holds them."""
    operations: Counter[Kind] = field(default_factory=Counter)
    jumps: int = 0
    host_copies: int = 0
    seconds: float = 0.0
    """An estimate: the slower of a product's arithmetic and its traffic, plus all other traffic."""

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(**{name: value + getattr(other, name) for name, value in vars(self).items()})


class CountingBackend(Backend):
    """Adds up what each pass would cost with one kind of engines, and answers with zeros."""

    name = "counting"

    def __init__(self, bundle: Bundle, kind: EngineKind, builder: Executor, peaks: Peaks) -> None:
        bundle.require_variant("bf16", kind)
        manifest = bundle.manifest
        self._folder, self._builder, self._peaks = bundle.folder, builder, peaks
        self._order = {graph.name: graph for graph in manifest.running_order(kind)}
        self.graphs = {
            name: as_kernels(file) if self._order[name].mixer else file
            for name, file in bundle.graphs("bf16", kind).items()
        }
        tokens = manifest.build.profiles[-1].limits["tokens"] if manifest.build else None
        self._profiles = [
            axis_limits(manifest, n) for n in profile_tokens(pass_tokens(manifest.backbone), tokens)
        ]
        self.limits = self._profiles[-1]
        self.cost = Cost()

    def close(self) -> None:
        pass

    def _run(self, program: Program, axes: list[dict[str, int]]) -> dict[str, Floats]:
        outputs = {}
        for step, sizes in zip(program.steps, axes, strict=True):
            graph = self._order[step.graph]
            if graph.mixer:
                self.cost += _mixer_cost(graph.mixer, np.asarray(step.inputs[CHUNK_TABLE.name]), self._peaks)
            else:
                self.cost += self._engine_cost(graph, self._padded(graph, sizes))
            if step.output in program.fetch:
                outputs[step.output] = np.zeros(
                    shape_at(self.graphs[step.graph].outputs[0], sizes), np.float32
                )
        return outputs

    def _padded(self, graph: Graph, sizes: Mapping[str, int]) -> dict[str, int]:
        padded = bucketed(sizes, self.limits)
        if graph.role == "split" and "reads" in padded:
            padded["reads"] = min(padded["reads"], padded["tokens"])
        return padded

    def _engine_cost(self, graph: Graph, sizes: Mapping[str, int]) -> Cost:
        file = self.graphs[graph.name]
        steps = sized = self._steps(graph, builder_options(file, self._profiles[:1], "rtx", (TARGET,)))
        # The log gives -1 for any dynamic axis. Those of a split graph are all alike, but a stage's are not,
        # so it is built again at this one size. Of a head or an encoder, only the weights count.
        rows = sizes.get("reads", sizes["tokens"]) if graph.role in ("input", "split") else 0
        if graph.role == "stage":
            shapes = {spec.name: ShapeRange(*3 * [shape_at(spec, sizes)]) for spec in file.inputs}
            sized = self._steps(graph, BuilderOptions("rtx", (TARGET,), (shapes,)))
        moved = sum(step.bytes(rows) for step in sized if step.is_kernel)
        in_products = sum(step.bytes(rows) for step in sized if step.is_product)
        operations = count(self._folder / file.path, file, sizes)
        return Cost(
            padded_tokens=sizes["tokens"] if graph.role == "input" else 0,
            kernels=sum(step.is_kernel for step in steps),
            bytes=moved,
            operations=operations,
            jumps=sum(step.is_jump for step in steps),
            host_copies=sum(step.is_copy_to_host for step in steps),
            seconds=self._peaks.seconds(operations, in_products)
            + (moved - in_products) / self._peaks.bytes_per_second,
        )

    def _steps(self, graph: Graph, options: BuilderOptions) -> list[EngineStep]:
        return engine_steps(self._folder / self.graphs[graph.name].path, options, self._builder)


def _mixer_cost(mixer: Mixer, chunk_table: Ints, peaks: Peaks) -> Cost:
    launches, operations = launches_of(mixer), count_mixer(mixer, chunk_table)
    moved = sum(launch_bytes(mixer, launch, chunk_table) for launch in launches)
    return Cost(
        kernels=len(launches), bytes=moved, operations=operations, seconds=peaks.seconds(operations, moved)
    )


@dataclass(frozen=True)
class _AllStates:
    tokens: int

    def calls(self) -> list[GraphCall]:
        return [GraphCall(STATES, rows={"rows": np.arange(self.tokens, dtype=np.int32)})]

    def logits(self, outputs: Sequence[Floats]) -> Floats:
        return outputs[0]


def plain_sequence(tokens: int) -> list[Tree]:
    """Make a request for the final hidden states of one sequence, which runs the backbone and no head."""
    return [Tree(np.zeros(tokens, np.int32), (Block("states", np.zeros(0, np.int32), _AllStates(tokens)),))]


def costs(
    bundle: Bundle, kind: EngineKind, requests: Mapping[str, Sequence[Tree]], peaks: Peaks = PEAKS["rtx4090"]
) -> Iterator[Cost]:
    """Yield each request's cost, over the passes that the scheduler makes of it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as builder:
        backend = CountingBackend(bundle, kind, builder, peaks)
        scheduler = Scheduler(backend, bundle.manifest)
        try:
            for trees in requests.values():
                backend.cost = Cost()
                scheduler.run(trees)
                yield backend.cost
        finally:
            scheduler.close()


def _table(kind: EngineKind, names: Sequence[str], results: Sequence[Cost]) -> Table:
    table = Table(f"{kind} engines", *names, box=None)
    table.add_row("padded tokens", *(f"{cost.padded_tokens:,}" for cost in results))
    table.add_row("kernels", *(f"{cost.kernels:,}" for cost in results))
    table.add_row("GB moved", *(f"{cost.bytes / 1e9:.2f}" for cost in results))
    table.add_row("jumps in engines' loops", *(f"{cost.jumps}" for cost in results))
    table.add_row("copies to the host in engines", *(f"{cost.host_copies}" for cost in results))
    for name in get_args(Kind):
        table.add_row(f"GFLOP of {name}", *(f"{cost.operations[name] / 1e9:,.1f}" for cost in results))
    table.add_row("estimated floor", *(f"{cost.seconds * 1e3:.1f} ms" for cost in results))
    return table


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("bundle", type=Path)
    parser.add_argument("requests", type=Path, nargs="*")
    parser.add_argument(
        "--engines", choices=get_args(EngineKind), action="append", help="by default, the bundle's own kind"
    )
    arguments = parser.parse_args()
    console = Console(width=120)
    try:
        bundle = Bundle.open(arguments.bundle)
        manifest, planner = bundle.manifest, open_planner(bundle)
        if "split" in (arguments.engines or ()) and not manifest.split_graphs:
            raise S1rtError(f"{bundle.folder} has no split graphs. Export it again.")
        requests = {f"{PLAIN_TOKENS:,} tokens": plain_sequence(PLAIN_TOKENS)} | {
            path.stem: list(planner.plan(read_json(path, Json)).trees) for path in arguments.requests
        }
        for kind in arguments.engines or [manifest.engine_kind]:
            console.print(_table(kind, list(requests), list(costs(bundle, kind, requests))))
            if manifest.build and manifest.build.kind == kind:
                console.print(f" GPU memory: {memory_summary(manifest.build)}", markup=False, highlight=False)
    except S1rtError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
