"""Times this s1rt and another one on the CPU, each in its own process, turn about.

    python -m benchmarks.against_release BUNDLE OTHER_PYTHON OTHER_BUNDLE benchmarks/workloads/*.json

OTHER_PYTHON is the interpreter of an environment that has the other s1rt, and OTHER_BUNDLE is that one's
export of the same checkpoint. Loading is timed from the start of a new process. In INT8, this s1rt also runs
on one thread.
"""

import argparse
import contextlib
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.table import Table

from benchmarks.turns import Turns
from s1rt.runtime.backends.host import thread_count
from s1rt.runtime.benchmark.floor import Floor
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.execution.packing import computed_tokens
from s1rt.runtime.files.text import Json, read_json
from s1rt.runtime.loading import open_planner

_WORKER = """
import json, pathlib, sys, s1rt
with s1rt.load(sys.argv[1], "cpu", precision=sys.argv[2], threads=int(sys.argv[3])) as model:
    while True:
        print(pathlib.Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0], flush=True)
        if not (path := sys.stdin.readline().strip()):
            break
        model.system_one_request(json.loads(pathlib.Path(path).read_bytes()))
"""


class _Worker:
    def __init__(self, python: str, bundle: Path, precision: str, threads: int) -> None:
        self._command = [python, "-P", "-c", _WORKER, str(bundle), precision, str(threads)]
        self._process: subprocess.Popen[str] | None = None
        self.peak_bytes = 0

    def load(self) -> float:
        self.close()
        self._process = subprocess.Popen(
            self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        return self._wait()

    def answer(self, request: Path, floor: Floor) -> float:
        assert self._process
        floor.probe()
        print(request, file=self._process.stdin, flush=True)
        return self._wait()

    def close(self) -> None:
        if self._process:
            self._process.communicate()

    def _wait(self) -> float:
        assert self._process and self._process.stdout
        start = time.perf_counter()
        self.peak_bytes = 1024 * int(self._process.stdout.readline())
        return time.perf_counter() - start


def compare(
    bundle: Bundle, python: str, other: Path, requests: list[Path], precision: str, count: int
) -> Table:
    planner, floor = open_planner(bundle), Floor(bundle.manifest.backbone.matrix_weights)
    ours = partial(_Worker, sys.executable, bundle.folder, precision)
    workers = {"this": ours(thread_count()), "other": _Worker(python, other, precision, thread_count())}
    table = Table(
        precision, "tokens", "this", "other", "speed-up", "/ floor", "1 thread / this", "peak GB", box=None
    )
    with contextlib.ExitStack() as stack:
        for worker in workers.values():
            stack.callback(worker.close)
        rows = [
            (
                "load",
                0,
                Turns.take({name: each.load for name, each in workers.items()}, count),
                _peaks(workers),
            )
        ]
        if precision == "int8":
            workers["one"] = stack.enter_context(contextlib.closing(ours(1)))
            workers["one"].load()
        for path in requests:
            turns = Turns.take(
                {name: partial(each.answer, path, floor) for name, each in workers.items()}, count
            )
            rows.append(
                (
                    path.stem,
                    computed_tokens(planner.plan(read_json(path, Json)).trees),
                    turns,
                    _peaks(workers),
                )
            )
    for name, tokens, turns, peaks in rows:
        times = *(f"{turns.median(each):.2f} s" for each in ("this", "other")), turns.ratio("other", "this")
        over_floor = f"{turns.median('this') / floor.seconds(tokens):.2f}" if tokens else ""
        table.add_row(
            name,
            str(tokens or ""),
            *times,
            over_floor,
            turns.ratio("one", "this") if "one" in turns.seconds else "",
            peaks,
        )
    table.title = f"floor at {floor.rate / 1e9:.0f} GFLOP/s (median {floor.median_rate / 1e9:.0f})"
    return table


def _peaks(workers: dict[str, _Worker]) -> str:
    return " against ".join(f"{workers[name].peak_bytes / 1e9:.2f}" for name in ("this", "other"))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("bundle", type=Bundle.open)
    parser.add_argument("other_python")
    parser.add_argument("other_bundle", type=Path)
    parser.add_argument("requests", type=Path, nargs="+", help="smallest first, since a peak is that so far")
    parser.add_argument("--precision", choices=("fp32", "int8"), default="int8")
    parser.add_argument("--turns", type=int, default=3)
    given = parser.parse_args()
    table = compare(
        given.bundle, given.other_python, given.other_bundle, given.requests, given.precision, given.turns
    )
    Console(width=150).print(table)


if __name__ == "__main__":
    main()
