"""Times a bundle's FP32 and INT8 graphs on the CPU, turn about, in one run.

    python -m benchmarks.precisions BUNDLE benchmarks/workloads/{one,guard,signals}.json [--turns 3]
    python -m benchmarks.precisions BUNDLE benchmarks/workloads/guard.json --loading

--loading starts a new process each time, which loads the bundle and answers the requests once. It gives the
time to load, hashes and the known answer included, and the process's peak memory.
"""

import argparse
import multiprocessing
import time
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.table import Table

import s1rt
from benchmarks.turns import Turns
from s1rt.runtime.benchmark.floor import Floor
from s1rt.runtime.benchmark.measuring import peak_host_bytes, seconds_of
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.execution.packing import computed_tokens
from s1rt.runtime.files.text import Json, read_json

_PRECISIONS = ("fp32", "int8")


def compare_answering(bundle: Bundle, requests: Mapping[str, Json], count: int) -> Table:
    """Loading has replayed the known answer, so both models are warm."""
    floor, results = Floor(bundle.manifest.backbone.matrix_weights), []
    fp32, int8 = (s1rt.load(bundle.folder, "cpu", precision=precision) for precision in _PRECISIONS)

    def seconds(model: s1rt.Model, body: Json) -> float:  # type: ignore[type-arg]
        floor.probe()
        return seconds_of(lambda: model.system_one_request(body))

    with fp32, int8:
        for name, body in requests.items():
            turns = Turns.take(
                {model.precision: partial(seconds, model, body) for model in (fp32, int8)}, count
            )
            results.append((name, computed_tokens(fp32.planner.plan(body).trees), turns))
    rates = f"floor at {floor.rate / 1e9:.0f} GFLOP/s (median {floor.median_rate / 1e9:.0f})"
    columns = "", "tokens", *_PRECISIONS, "speed-up", *(f"{precision} / floor" for precision in _PRECISIONS)
    table = Table(*columns, box=None, title=f"{fp32.hardware}; {rates}")
    for name, tokens, turns in results:
        medians = [turns.median(precision) for precision in _PRECISIONS]
        table.add_row(
            name,
            f"{tokens:,}",
            *(f"{median:.2f} s" for median in medians),
            turns.ratio(*_PRECISIONS),
            *(f"{median / floor.seconds(tokens):.2f}" for median in medians),
        )
    return table


def compare_loading(bundle: Bundle, requests: Mapping[str, Json], count: int) -> Table:
    peaks = dict.fromkeys(_PRECISIONS, 0)

    def seconds(precision: str) -> float:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            loading, peak = process.submit(_load_and_answer, bundle.folder, precision, requests).result()
        peaks[precision] = max(peaks[precision], peak)
        return loading

    turns = Turns.take({precision: partial(seconds, precision) for precision in _PRECISIONS}, count)
    table = Table("", *_PRECISIONS, "int8 / fp32", box=None)
    table.add_row("load", *(f"{turns.median(p):.1f} s" for p in _PRECISIONS), turns.ratio("int8", "fp32"))
    table.add_row("peak RAM", *(f"{peaks[p] / 1e9:.2f} GB" for p in _PRECISIONS))
    return table


def _load_and_answer(folder: Path, precision: str, requests: Mapping[str, Json]) -> tuple[float, int]:
    start = time.perf_counter()
    with s1rt.load(folder, "cpu", precision=precision) as model:
        loading = time.perf_counter() - start
        for body in requests.values():
            model.system_one_request(body)
    return loading, peak_host_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("bundle", type=Bundle.open)
    parser.add_argument("requests", type=Path, nargs="+")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--loading", action="store_true")
    arguments = parser.parse_args()
    requests = {path.stem: read_json(path, Json) for path in arguments.requests}
    compare = compare_loading if arguments.loading else compare_answering
    Console(width=120).print(compare(arguments.bundle, requests, arguments.turns))


if __name__ == "__main__":
    main()
