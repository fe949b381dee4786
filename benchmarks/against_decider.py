"""Times s1rt and Decider's own package on the same requests, on the CPU, turn about, in one run.

    python -m benchmarks.against_decider CHECKPOINT BUNDLE benchmarks/workloads/decider/*.json

Compile the bundle with --precision int8, and run `pip install --no-deps decider-ai`. The package runs as its
README shows, which on a CPU is in FP32 with one padded prompt for each question. Each side is timed from the
request to the response. All three models are in memory at once: about 16 GB for the 2B.
"""

import argparse
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.console import Console
from rich.table import Table

import s1rt
from benchmarks.turns import Turns
from s1rt.runtime.backends.host import thread_count
from s1rt.runtime.benchmark.measuring import seconds_of
from s1rt.runtime.files.text import Json, read_json
from s1rt.scoring.arrays import Doubles

PACKAGE, FP32, INT8 = "decider-ai", "s1rt FP32", "s1rt INT8"

SystemOne = Callable[[object, Json], Mapping[str, Any]]


def compare(rivals: Mapping[str, SystemOne], body: Json, turns: int) -> list[tuple[str, ...]]:
    """Time one request, and return each rival's row of the table."""
    responses: dict[str, Mapping[str, Any]] = {}

    def ask(name: str) -> None:
        responses[name] = rivals[name](body["state"], body["questions"])

    taken = Turns.take({name: partial(seconds_of, partial(ask, name)) for name in rivals}, turns)
    theirs = _probabilities(responses[PACKAGE])
    return [
        (
            name,
            f"{responses[name]['usage']['input_tokens']:,}",
            f"{taken.median(name) * 1e3:,.1f} ms",
            taken.ratio(PACKAGE, name),
            f"{np.abs(_probabilities(responses[name]) - theirs).max():.4f}",
        )
        for name in rivals
    ]


def _probabilities(response: Mapping[str, Any]) -> Doubles:
    answers = response["answers"].values()
    return np.hstack(
        [each["noul"] if "noul" in each else [*each["probabilities"].values()] for each in answers]
    )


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

    table = Table("", "", "tokens", "median", "speed-up", "largest change in a probability", box=None)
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
            compare(rivals, next(iter(bodies.values())), turns=1)  # to warm up
            for request, body in bodies.items():
                for row in compare(rivals, body, arguments.runs):
                    table.add_row(request, *row)
    except s1rt.S1rtError as error:
        parser.error(str(error))
    Console(width=120).print(f"{fp32.name} on {fp32.hardware}", table, markup=False)


if __name__ == "__main__":
    main()
