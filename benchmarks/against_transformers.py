"""Times s1rt and stock transformers on the same requests, turn about, in one run.

    python -m benchmarks.against_transformers CHECKPOINT BUNDLE benchmarks/workloads/*.json [--gpu]

transformers runs in its best fair form: each prefix once, each block from a copy of the prefix's cache,
no padding, and no token that s1rt skips. It is timed on the backbone alone, and s1rt on the whole request.
With --gpu, it runs in BF16 against the TensorRT engines; install flash-linear-attention and causal-conv1d
for its fast kernels.
"""

import argparse
import copy
import statistics
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table
from transformers import DynamicCache
from transformers.models.qwen3_5 import Qwen3_5TextConfig, Qwen3_5TextModel

import s1rt
from s1rt.export.checkpoint.locate import locate
from s1rt.export.checkpoint.tensors import model_tensors
from s1rt.export.families.vela.checkpoint import BACKBONE
from s1rt.runtime.backends.host import thread_count
from s1rt.runtime.benchmark.floor import Floor
from s1rt.runtime.benchmark.measuring import seconds_of
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.execution.packing import computed_tokens, trimmed_blocks
from s1rt.runtime.files.text import Json, read_json
from s1rt.runtime.plan import Tree
from s1rt.scoring.arrays import Ints


class Stock:
    def __init__(self, folder: Path, gpu: bool) -> None:
        self._device, dtype = ("cuda", torch.bfloat16) if gpu else ("cpu", torch.float32)
        config = Qwen3_5TextConfig(**read_json(folder / "config.json", Json)["backbone_config"])
        config._attn_implementation = "sdpa"
        with torch.device("meta"):
            self._model = Qwen3_5TextModel(config).train(False)
        tensors = model_tensors(locate(str(folder)))
        weights = {
            name: tensors[BACKBONE + name].read().to(self._device, dtype) for name in self._model.state_dict()
        }
        self._model.load_state_dict(weights, assign=True)
        self._model.rotary_emb = type(self._model.rotary_emb)(config).to(self._device)

    @torch.inference_mode()
    def run(self, trees: Sequence[Tree]) -> list[torch.Tensor]:
        """The last hidden state of each block."""
        states = []
        for tree, blocks in trimmed_blocks(trees):
            if len(blocks) == 1:  # one call is faster than two
                states.append(self._last_state([tree.prefix, blocks[0].ids], None))
                continue
            cache = DynamicCache(config=self._model.config)
            self._last_state([tree.prefix], cache)
            states += [self._last_state([trimmed.ids], copy.deepcopy(cache)) for trimmed in blocks]
        return [state.cpu() for state in states]

    def _last_state(self, parts: list[Ints], cache: DynamicCache | None) -> torch.Tensor:
        ids = torch.cat([torch.tensor(part) for part in parts]).long().to(self._device)
        # The cache goes by position, as older versions of transformers give it another name.
        output = self._model(ids[None], None, None, cache, use_cache=cache is not None)
        state: torch.Tensor = output.last_hidden_state[0, -1]
        return state


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkpoint", help="Vela: a folder or a Hub id")
    parser.add_argument("bundle", type=Bundle.open)
    parser.add_argument("requests", type=Path, nargs="+")
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.gpu and not torch.cuda.is_available():
        parser.error("This torch finds no GPU. Install a CUDA build of it.")
    torch.set_num_threads(thread_count())
    stock = Stock(locate(arguments.checkpoint).folder, arguments.gpu)
    floor = None if arguments.gpu else Floor(arguments.bundle.manifest.backbone.matrix_weights)

    results = []
    with s1rt.load(arguments.bundle.folder, "tensorrt" if arguments.gpu else "cpu") as model:
        for path in arguments.requests:
            body = read_json(path, Json)
            trees = model.planner.plan(body).trees
            rivals = partial(model.system_one_request, body), partial(stock.run, trees)
            times = []
            for _ in range(1 + arguments.runs):  # the first warms up
                if floor:
                    floor.probe()
                times.append([seconds_of(rival) for rival in rivals])
            ours, theirs = map(statistics.median, zip(*times[1:], strict=True))
            results.append((path.stem, computed_tokens(trees), ours, theirs))

    columns = ["", "tokens", "s1rt", "transformers", "speed-up"]
    table = Table(*columns, *(["s1rt / floor", "transformers / floor"] if floor else []), box=None)
    for name, tokens, ours, theirs in results:
        ratios = [f"{seconds / floor.seconds(tokens):.2f}" for seconds in (ours, theirs)] if floor else []
        table.add_row(
            name,
            f"{tokens:,}",
            f"{ours * 1e3:,.1f} ms",
            f"{theirs * 1e3:,.1f} ms",
            f"{theirs / ours:.2f}",
            *ratios,
        )
    rate = (
        f"; floor at {floor.rate / 1e9:.0f} GFLOP/s (median {floor.median_rate / 1e9:.0f})" if floor else ""
    )
    Console(width=120).print(f"{model.name} on {model.hardware}{rate}", table, markup=False)


if __name__ == "__main__":
    main()
