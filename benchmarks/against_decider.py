"""Times s1rt and Decider's own package on the same requests, on the CPU, turn about, in one run.

    python -m benchmarks.against_decider CHECKPOINT BUNDLE benchmarks/workloads/decider/*.json

Compile the bundle with --precision int8, and run `pip install --no-deps decider-ai`. The package runs as its
README shows, which on a CPU is in FP32 with one padded prompt for each question. Each side is timed from the
request to the response. All three models are in memory at once: about 16 GB for the 2B.
"""

import argparse
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.table import Table

import s1rt
from s1rt.runtime.backends.host import thread_count
from s1rt.runtime.benchmark.measuring import seconds_of
from s1rt.runtime.files.text import Json, read_json

PACKAGE, FP32, INT8 = "decider-ai", "s1rt FP32", "s1rt INT8"

Response = Mapping[str, Any]
SystemOne = Callable[[object, Json], Response]


@dataclass(frozen=True)
class Timing:
    seconds: list[float]
    response: Response

    @property
    def probabilities(self) -> list[float]:
        answers = self.response["answers"].values()
        return [p for each in answers for p in each.get("probabilities", {"": each.get("noul")}).values()]


def turn_about(rivals: Mapping[str, SystemOne], body: Json, runs: int) -> dict[str, Timing]:
    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    responses = {}

    def ask(name: str) -> None:
        responses[name] = rivals[name](body["state"], body["questions"])

    for _ in range(runs):
        for name in rivals:
            seconds[name].append(seconds_of(partial(ask, name)))
    return {name: Timing(seconds[name], responses[name]) for name in rivals}


def table_of(results: Mapping[str, Mapping[str, Timing]]) -> Table:
    columns = ("", "", "tokens", "median", "speed-up", "in each turn", "largest change in a probability")
    table = Table(*columns, box=None)
    for request, timings in results.items():
        theirs = timings[PACKAGE]
        for name, timing in timings.items():
            median = statistics.median(timing.seconds)
            ratios = [other / own for other, own in zip(theirs.seconds, timing.seconds, strict=True)]
            changes = (abs(a - b) for a, b in zip(theirs.probabilities, timing.probabilities, strict=True))
            table.add_row(
                request,
                name,
                f"{timing.response['usage']['input_tokens']:,}",
                f"{median * 1e3:,.1f} ms",
                f"{statistics.median(theirs.seconds) / median:.2f}",
                f"{min(ratios):.2f} to {max(ratios):.2f}",
                f"{max(changes):.4f}",
            )
    return table


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkpoint", type=Path, help="a local folder")
    parser.add_argument("bundle", type=Path)
    parser.add_argument("requests", type=Path, nargs="+")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    if not arguments.checkpoint.is_dir():
        parser.error(f"There is no folder {arguments.checkpoint}. Download the checkpoint first.")
    if arguments.runs < 1:
        parser.error("--runs must be at least 1.")
    if not find_spec("decider"):
        parser.error("The package is missing. Run `pip install --no-deps decider-ai`.")
    from decider.infer import Decider

    torch.set_num_threads(thread_count())
    try:
        bodies = {path.stem: read_json(path, Json) for path in arguments.requests}
        with (
            s1rt.load(arguments.bundle, "cpu", precision="int8") as int8,
            s1rt.load(arguments.bundle, "cpu", precision="fp32") as fp32,
        ):
            package = Decider(str(arguments.checkpoint), device="cpu")
            rivals: dict[str, SystemOne] = {
                PACKAGE: package.system_one,
                FP32: fp32.system_one,
                INT8: int8.system_one,
            }
            turn_about(rivals, next(iter(bodies.values())), runs=1)  # to warm up
            results = {name: turn_about(rivals, body, arguments.runs) for name, body in bodies.items()}
    except s1rt.S1rtError as error:
        parser.error(str(error))
    Console(width=120).print(f"{fp32.name} on {fp32.hardware}", table_of(results), markup=False)


if __name__ == "__main__":
    main()
