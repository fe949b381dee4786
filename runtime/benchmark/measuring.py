"""Times requests on a loaded model, and then each graph on its own."""

import contextlib
import resource
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import numpy as np

from s1rt.runtime.api.files import plan_all, with_model
from s1rt.runtime.backends.contract import Backend, Program
from s1rt.runtime.backends.names import BackendChoice
from s1rt.runtime.backends.selection import start_backend
from s1rt.runtime.benchmark.floor import Floor
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.bundle.precision import Precision
from s1rt.runtime.execution.packing import Size, computed_tokens, split
from s1rt.runtime.execution.passes import Pass
from s1rt.runtime.files.text import Json
from s1rt.runtime.loading import open_planner, start_model
from s1rt.runtime.model import Model
from s1rt.runtime.plan import Plan, Planner
from s1rt.runtime.progress import Timeline
from s1rt.scoring.arrays import Floats

_HOST_RUNS = 25


@dataclass(frozen=True)
class Timing:
    """Of one request. Times are in seconds."""

    name: str
    tokens: int
    """Those that are computed: each prefix once, and each block up to its last token that is read."""
    runs: int
    p50: float
    p95: float
    tokens_per_second: float
    peak_host_bytes: int
    """Of the process so far, so list requests from the smallest."""
    floor_ratio: float | None = None
    """p50 over the FP32 floor, whatever the precision; on the CPU only."""
    host: float | None = None
    """Tokenising, packing and scoring."""
    graphs: dict[str, float] | None = None
    launch: Literal["captured", "direct"] | None = None
    """On TensorRT: whether the backbone always replayed as one CUDA graph, or was enqueued call by call."""


@dataclass(frozen=True)
class Throughput:
    request: str
    clients: int
    requests_per_second: float
    tokens_per_second: float
    requests_per_pass: float


@dataclass(frozen=True)
class Benchmark:
    model: str
    backend: str
    precision: Precision
    hardware: str
    load_seconds: float
    timings: tuple[Timing, ...]
    throughput: Throughput
    peak_host_bytes: int
    device_bytes: int | None
    """What the builder says that the engines need at most."""
    floor_gflops: float | None
    median_gflops: float | None
    """Of the same product that sets the floor with its best rate."""
    warm_up_seconds: float = 0.0
    """After loading, while the model already answers."""
    details: dict[str, object] = field(default_factory=dict)
    """What the backend says of itself."""


def benchmark(
    bundle: Bundle,
    backend: BackendChoice,
    requests: Mapping[str, Json],
    *,
    runs: int,
    clients: int,
    timeline: Timeline,
    device: int = 0,
    precision: str | None = None,
    threads: int | None = None,
) -> Benchmark:
    planner = open_planner(bundle)
    requests = {name: with_model(body, planner.name) for name, body in requests.items()}
    plans = plan_all(planner, requests)
    del planner  # a second tokenizer would count towards the peak memory
    with timeline.activity("load") as loading:
        model = start_model(
            bundle, open_planner(bundle), backend, clients, device, precision, threads, eager=True
        )
    with model:
        with timeline.activity("finish warming up") as warming:
            model.scheduler.backend.finish_warm_up()
        floor = Floor(bundle.manifest.backbone.matrix_weights, threads) if model.backend == "cpu" else None
        timings = []
        for name, body in requests.items():
            with timeline.activity(f"time {name}"):
                timings.append(_timing(model, name, body, runs, floor))
        shortest = min(timings, key=lambda timing: timing.tokens)
        with timeline.activity(f"time {clients} clients"):
            throughput = _throughput(model, shortest, requests[shortest.name], clients, runs)
    peak = peak_host_bytes()

    with (
        timeline.activity("time each graph"),
        contextlib.closing(
            start_backend(bundle, model.backend, device, model.precision, threads, eager=True)
        ) as bare,
    ):
        bare.warm_up()
        bare.finish_warm_up()
        for index, timing in enumerate(timings):
            passes = _passes(plans[timing.name], bundle, bare)
            seconds, outputs = _graph_seconds(bare, passes)
            host = partial(_host_work, model.planner, requests[timing.name], bundle, bare, outputs)
            timings[index] = replace(
                timing,
                floor_ratio=timing.p50 / floor.seconds(timing.tokens) if floor else None,
                host=float(np.median([seconds_of(host) for _ in range(_HOST_RUNS)])),
                graphs=seconds,
                launch=_launch(bare, passes) if model.backend == "tensorrt" else None,
            )
        details = bare.details
    build = bundle.manifest.build if model.backend == "tensorrt" else None
    return Benchmark(
        model.name,
        model.backend,
        model.precision,
        model.hardware,
        loading.seconds,
        tuple(timings),
        throughput,
        peak,
        build.device_bytes if build else None,
        floor.rate / 1e9 if floor else None,
        floor.median_rate / 1e9 if floor else None,
        warming.seconds,
        details,
    )


def _timing(model: Model[Planner], name: str, body: Json, runs: int, floor: Floor | None) -> Timing:
    tokens = computed_tokens(model.planner.plan(body).trees)
    seconds = []
    for _ in range(1 + runs):  # the first may grow buffers or compile kernels
        if floor:
            floor.probe()
        seconds.append(seconds_of(lambda: model.system_one_request(body)))
    p50, p95 = np.percentile(seconds[1:], [50, 95]).tolist()
    return Timing(name, tokens, runs, p50, p95, tokens / p50, peak_host_bytes())


def _throughput(model: Model[Planner], timing: Timing, body: Json, clients: int, runs: int) -> Throughput:
    model.scheduler.merges_prefixes = False  # real clients would send different texts
    count, passes = clients * runs, model.counters.passes
    with ThreadPoolExecutor(clients) as pool:
        rate = count / seconds_of(lambda: list(pool.map(model.system_one_request, [body] * count)))
    return Throughput(
        timing.name, clients, rate, rate * timing.tokens, count / max(1, model.counters.passes - passes)
    )


def _passes(plan: Plan, bundle: Bundle, backend: Backend) -> list[Pass]:
    return [
        Pass([piece], bundle.manifest, backend.graphs)
        for piece in split(plan.trees, Size.capacity(backend.limits))
    ]


def _graph_seconds(backend: Backend, passes: list[Pass]) -> tuple[dict[str, float], list[dict[str, Floats]]]:
    """Each graph's time, summed over the passes; and each pass's outputs."""
    seconds: dict[str, float] = defaultdict(float)
    results = []
    for steps, packed in ((packed.program.steps, packed) for packed in passes):
        if backend.name == "cpu":
            outputs: dict[str, Floats] = {}
            for step in steps:
                start = time.perf_counter()
                outputs |= backend.run(step.alone(outputs))
                seconds[step.graph] += time.perf_counter() - start
        else:
            # Alone, a step would also pay for copies. So it counts as what it adds to the steps before it.
            starts = (partial(backend.run, Program(steps[: stop + 1], ())) for stop in range(len(steps)))
            totals = [min(seconds_of(start) for _ in range(5)) for start in starts]
            for step, added in zip(steps, np.diff(totals, prepend=0).clip(0).tolist(), strict=True):
                seconds[step.graph] += added
            outputs = backend.run(packed.program)
        results.append({name: outputs[name] for name in packed.program.fetch})
    return dict(seconds), results


def _launch(backend: Backend, passes: list[Pass]) -> Literal["captured", "direct"]:
    before = backend.replayed_passes
    for packed in passes:
        backend.run(packed.program)
    return "captured" if backend.replayed_passes - before == len(passes) else "direct"


def _host_work(
    planner: Planner, body: Json, bundle: Bundle, backend: Backend, outputs: list[dict[str, Floats]]
) -> None:
    plan = planner.plan(body)
    passes = zip(_passes(plan, bundle, backend), outputs, strict=True)
    plan.respond([logits for packed, own in passes for _, logits in packed.logits(own)])


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def peak_host_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
