"""Holds the kernels to the f64 reference, launched directly and as a CUDA graph."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from benchmarks.gpu.runners import Card, Runner
from s1rt.engines.kernels.forests import Forest, random_inputs
from s1rt.engines.kernels.interpret import SAMPLE
from s1rt.engines.kernels.reference import emulate, error_limit, reference, relative_error
from s1rt.runtime.bundle.manifest import Mixer

FORESTS: dict[str, Forest] = {
    "forks": SAMPLE,
    "edges": ((1, (0,)), (63, (0,)), (64, (1, 63, 64, 65)), (65, (64,))),
    "long": ((700, (130, 0, 65, 1)), (300, (200,))),
}
SANITIZER_TOOLS = "memcheck", "racecheck"

_SPARE = 3
_SANITIZER_SECONDS = 180


@dataclass(frozen=True)
class Result:
    name: str
    passed: bool | None
    """None if it was skipped."""
    detail: str


def within(name: str, error: float, limit: float) -> Result:
    return Result(name, error <= limit, f"error {error:.2e}, limit {limit:.2e}")


def check_kernels(runners: Sequence[Runner], mixer: Mixer, forest: Forest, title: str) -> Iterator[Result]:
    """Run a mixer with NaN in its padding, scratch and output, and compare all its heads."""
    inputs = random_inputs(mixer, forest)
    expected = reference(mixer, forest, inputs)
    limit = error_limit(emulate(mixer, forest, inputs), expected)
    ways = [(runner, False) for runner in runners] + [(r, True) for r in runners if isinstance(r, Card)]
    for runner, captured in ways:
        tensors = runner.tensors(mixer, inputs, _SPARE)
        scratch = runner.scratch(mixer, len(tensors["chunk_table"]))
        work = runner.prepare(mixer, tensors, scratch)
        if captured and isinstance(runner, Card):
            work = runner.gpu.capture(work)
        work()
        output, padding = torch.split(tensors["output"].float().cpu(), [len(expected), _SPARE])
        name = f"{title}, {runner.name}{', captured' if captured else ''}"
        if not torch.isnan(padding).all():
            yield Result(name, False, "it wrote past the last token")
        else:
            yield within(name, relative_error(output.numpy().reshape(expected.shape), expected), limit)


def sanitize(tool: str) -> Result:
    """Repeat the checks in another process, under one of compute-sanitizer's tools."""
    name = f"compute-sanitizer {tool}"
    if not (program := shutil.which("compute-sanitizer")):
        return Result(name, None, "it is not on the PATH")
    # The launcher checks every call itself, and libraries make calls that may fail, to see what exists.
    options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    command = [program, *options, sys.executable, "-m", "benchmarks.gpu", "--only", "checks"]
    # Otherwise torch would cut the tensors from one allocation, inside which no overrun shows.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    try:
        run = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=_SANITIZER_SECONDS
        )
    except subprocess.TimeoutExpired:
        return Result(name, False, f"it did not finish in {_SANITIZER_SECONDS} s")
    if "Device not supported" in run.stdout + run.stderr:
        return Result(name, None, "it does not support this GPU")
    if run.returncode:
        return Result(name, False, f"{run.stdout[:2000]}\n...\n{run.stdout[-2000:]}\n{run.stderr[-2000:]}")
    return Result(name, True, run.stdout.strip().rpartition("\n")[2].strip("= "))
