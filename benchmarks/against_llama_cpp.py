"""Times s1rt on the CPU and llama.cpp's llama-bench on plain sequences, turn about, in one run.

    python -m benchmarks.against_llama_cpp BUNDLE LLAMA_BENCH GGUF [--tokens 181 885]

The bundle needs INT8 graphs, and `benchmarks.random_gguf` writes a GGUF of the same dimensions. Compile
llama-bench for this machine (-DGGML_NATIVE=ON): a generic build can be half as fast. Both sides are warm, use
the same number of threads, and finish only the last token. llama.cpp also computes that token's logits.
"""

import argparse
import contextlib
import json
import subprocess
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.table import Table

from benchmarks.turns import Turns
from s1rt.runtime.backends.host import thread_count
from s1rt.runtime.backends.selection import start_backend
from s1rt.runtime.benchmark.measuring import seconds_of
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.bundle.manifest import Backbone
from s1rt.runtime.execution.passes import STATES
from s1rt.runtime.execution.scheduler import Scheduler
from s1rt.runtime.plan import Block, GraphCall, Tree
from s1rt.scoring.arrays import Floats

_PEER = "llama.cpp"


class _LastState:
    def __init__(self, tokens: int) -> None:
        self._rows = np.array([tokens - 1], np.int32)

    def calls(self) -> list[GraphCall]:
        return [GraphCall(STATES, rows={"rows": self._rows})]

    def logits(self, outputs: Sequence[Floats]) -> Floats:
        return outputs[0]


def llama_seconds(program: Path, model: Path, tokens: int, backbone: Backbone) -> float:
    """Run llama-bench once, after its own warm-up. It fails unless the model is as large as the backbone."""
    options = f"--n-prompt {tokens} --n-gen 0 --repetitions 1 --threads {thread_count()} --output json"
    done = subprocess.run([program, "--model", model, *options.split()], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{program} failed: {done.stderr[-1000:]}")
    (result,) = json.loads(done.stdout)
    ours = backbone.matrix_weights + backbone.vocab_size * backbone.hidden_size
    if not 0.99 < result["model_n_params"] / ours < 1.01:
        raise SystemExit(f"{model} has {result['model_n_params']:,} weights, and the bundle about {ours:,}.")
    return float(result["avg_ns"]) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("bundle", type=Bundle.open)
    parser.add_argument("llama_bench", type=Path)
    parser.add_argument("gguf", type=Path)
    parser.add_argument("--tokens", type=int, nargs="+", default=[181, 885])
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    bundle, backbone = arguments.bundle, arguments.bundle.manifest.backbone

    rates = (f"{name} tokens/s" for name in ("fp32", "int8", _PEER))
    table = Table("tokens", *rates, "fp32 speed-up", "int8 speed-up", box=None)
    with contextlib.ExitStack() as stack:
        ours = {}
        for precision in ("fp32", "int8"):
            ours[precision] = Scheduler(start_backend(bundle, "cpu", precision=precision), bundle.manifest)
            stack.callback(ours[precision].close)
        for tokens in arguments.tokens:
            ids = np.random.default_rng(0).integers(0, backbone.vocab_size, tokens, np.int32)
            trees = [Tree(ids, (Block("last", ids[:0], _LastState(tokens)),))]
            rivals: dict[str, Callable[[], float]] = {
                name: partial(seconds_of, partial(scheduler.run, trees)) for name, scheduler in ours.items()
            }
            Turns.take(rivals, 1)  # warms up
            rivals[_PEER] = partial(llama_seconds, arguments.llama_bench, arguments.gguf, tokens, backbone)
            turns = Turns.take(rivals, arguments.turns)
            speeds = (f"{tokens / turns.median(name):,.0f}" for name in rivals)
            table.add_row(f"{tokens:,}", *speeds, *(turns.ratio(_PEER, name) for name in ours))
    Console(width=140).print(ours["int8"].backend.hardware, table, markup=False)


if __name__ == "__main__":
    main()
