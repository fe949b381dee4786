"""Counts and times the host's part of a request, through the real TensorRT backend on a GPU that is idle.

    python -m benchmarks.host BUNDLE benchmarks/workloads/*.json

Each call into CUDA or TensorRT does nothing but release the GIL, so the times leave out the libraries' own.
They run from a tokenised request to its logits.
"""

import argparse
import contextlib
import statistics
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.table import Table

from benchmarks.idle_gpu import idle_gpu
from benchmarks.pass_costs import plain_sequence
from s1rt.runtime.backends.tensorrt.backend import TensorRtBackend
from s1rt.runtime.benchmark.measuring import seconds_of
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.errors import S1rtError
from s1rt.runtime.execution.scheduler import Scheduler
from s1rt.runtime.files.text import Json, read_json
from s1rt.runtime.http.server import SWITCH_SECONDS
from s1rt.runtime.loading import open_planner
from s1rt.runtime.plan import Tree

_OTHER_TOKENS = 1536, 6144
"""A bucket in each profile that no workload has."""


@dataclass(frozen=True)
class HostCost:
    """Of one request. Times are medians, in seconds."""

    passes: int
    warm_calls: Counter[str]
    """When it follows itself."""
    rebound_calls: Counter[str]
    """When it follows a pass of another bucket."""
    cpu: float
    alone: float
    contended: float
    """Beside a busy Python thread."""
    contended_in_serve: float
    """The same, with the switch interval that `s1rt serve` sets."""


def host_costs(bundle: Bundle, requests: Mapping[str, Sequence[Tree]], runs: int) -> dict[str, HostCost]:
    if (build := bundle.manifest.build) is None:
        raise S1rtError(f"{bundle.folder} has no engines. Run `s1rt build` on it.")
    with (
        idle_gpu(bundle, build) as calls,
        contextlib.closing(Scheduler(TensorRtBackend(bundle), bundle.manifest)) as scheduler,
    ):
        scheduler.backend.finish_warm_up()
        return {name: _host_cost(scheduler, calls, trees, runs) for name, trees in requests.items()}


def _host_cost(scheduler: Scheduler, calls: Counter[str], trees: Sequence[Tree], runs: int) -> HostCost:
    run = partial(scheduler.run, trees)

    def counted() -> Counter[str]:
        calls.clear()
        run()
        return calls.copy()

    def timed() -> float:
        return statistics.median(seconds_of(run) for _ in range(runs))

    run()
    for tokens in _OTHER_TOKENS:
        scheduler.run(plain_sequence(min(tokens, scheduler.backend.limits["tokens"])))
    rebound, before = counted(), scheduler.counters.passes
    warm, passes = counted(), scheduler.counters.passes - before
    start = time.process_time()
    alone, cpu = timed(), (time.process_time() - start) / runs
    with _busy_thread(sys.getswitchinterval()):
        contended = timed()
    with _busy_thread(SWITCH_SECONDS):
        return HostCost(passes, warm, rebound, cpu, alone, contended, timed())


@contextlib.contextmanager
def _busy_thread(switch_seconds: float) -> Iterator[None]:
    done = threading.Event()

    def spin() -> None:
        while not done.is_set():
            pass

    thread, usual = threading.Thread(target=spin), sys.getswitchinterval()
    sys.setswitchinterval(switch_seconds)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        sys.setswitchinterval(usual)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("bundle", type=Path)
    parser.add_argument("requests", type=Path, nargs="+")
    parser.add_argument("--runs", type=int, default=11)
    arguments = parser.parse_args()
    if arguments.runs < 1:
        parser.error("--runs must be at least 1.")
    try:
        bundle = Bundle.open(arguments.bundle)
        planner = open_planner(bundle)
        requests = {path.stem: planner.plan(read_json(path, Json)).trees for path in arguments.requests}
        results = host_costs(bundle, requests, arguments.runs)
    except S1rtError as error:
        parser.error(str(error))

    counts = "passes", "calls, warm", "after another bucket"
    table = Table(
        "",
        *counts,
        "CPU time",
        "alone",
        "beside a busy thread",
        "the same, in serve",
        box=None,
    )
    for name, cost in results.items():
        times = cost.cpu, cost.alone, cost.contended, cost.contended_in_serve
        amounts = cost.passes, cost.warm_calls.total(), cost.rebound_calls.total()
        table.add_row(name, *map(str, amounts), *(f"{seconds * 1e3:.1f} ms" for seconds in times))
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
