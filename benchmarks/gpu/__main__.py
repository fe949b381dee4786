"""Checks and times the mixers' kernels on any GPU. It needs no TensorRT, no bundle and no download.

    python -m benchmarks.gpu [--only checks|sanitizer|peers|pass]...

checks     the cubins against f64, through the runtime's launcher, directly and as a CUDA graph
sanitizer  the same under compute-sanitizer
peers      their time against flash-linear-attention (pip install fla-core) and PyTorch's fused attention
pass       a whole pass of Vela 0.8B, with random weights, against BF16 transformers

On an H100 it also runs SM89's PTX. Without a GPU, it interprets the kernels at tiny size and times nothing.
The exit status is 1 if a check fails or a speed misses its target.
"""

import argparse
import itertools
import sys
import tempfile
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import msgspec
import torch

from benchmarks.against_transformers import Stock
from benchmarks.gpu.checks import FORESTS, SANITIZER_TOOLS, Result, check_kernels, sanitize
from benchmarks.gpu.comparisons import Workload, against_peer, against_stock
from benchmarks.gpu.runners import Card, Runner, open_runners
from benchmarks.gpu.whole_pass import SplitModel
from benchmarks.random_checkpoint import FIXTURES, write_vela
from s1rt.engines.kernels.forests import Forest
from s1rt.export.backbones.qwen35.config import BackboneConfig
from s1rt.export.backbones.qwen35.model import mixer_of
from s1rt.runtime.bundle.manifest import Mixer
from s1rt.runtime.errors import S1rtError
from s1rt.runtime.families.registry import VELA
from s1rt.runtime.files.text import Json, read_json

_TINY = FIXTURES / "vela/tiny"
_WORKLOADS = Path(__file__).resolve().parent.parent / "workloads"
_BERT = Mixer("segment_attention", heads=12, key_heads=12, key_size=64, value_size=64)
_ENCODERS = {
    "BERT": _BERT,
    "ModernBERT": replace(_BERT, window=64),
    "DeBERTa": replace(_BERT, table_length=512),
}
_TEXTS = {"one text": [25], "mixed texts": [1, 63, 64, 65, 129, *range(6, 58)], "long texts": [512] * 4}
_VERDICTS = {True: "passed", False: "FAILED", None: "skipped"}


@dataclass
class Suite:
    runners: Sequence[Runner]
    runs: int

    @property
    def on_gpu(self) -> bool:
        return isinstance(self.runners[0], Card)

    def checks(self) -> Iterator[Result]:
        sizes = ("0.8b", "9b") if self.on_gpu else ("tiny",)  # 4B has the heads of 9B
        forests = list(FORESTS) if self.on_gpu else ["forks"]
        for size, forest in itertools.product(sizes, forests):
            for mixer in _mixers(size):
                title = f"{size} {mixer.name} on {forest}"
                yield from check_kernels(self.runners, mixer, FORESTS[forest], title)
        for title, mixer, texts in self._encoder_cases():
            yield from check_kernels(self.runners, mixer, texts, title)

    def sanitizer(self) -> Iterator[Result]:
        for tool in SANITIZER_TOOLS:
            yield (
                sanitize(tool) if self.on_gpu else Result(f"compute-sanitizer {tool}", None, "it needs a GPU")
            )

    def peers(self) -> Iterator[Result]:
        mixers = {mixer.kind: mixer for mixer in _mixers(self._size)}  # not the first layer's
        for kind, runner, workload in itertools.product(sorted(mixers), self.runners, self._workloads):
            title = f"{mixers[kind].name} on {workload.name}"
            yield from against_peer(runner, mixers[kind], title, workload.forest, self.runs)
        for (title, mixer, forest), runner in itertools.product(self._encoder_cases(), self.runners):
            yield from against_peer(runner, mixer, title, forest, self.runs)

    def _encoder_cases(self) -> Iterator[tuple[str, Mixer, Forest]]:
        for (model, mixer), (name, lengths) in itertools.product(_ENCODERS.items(), _TEXTS.items()):
            if self.on_gpu or name == "one text":
                own = mixer if self.on_gpu else replace(mixer, heads=1, key_heads=1)
                yield f"{model}'s attention on {name}", own, [(length, (0,)) for length in lengths]

    def whole_pass(self) -> Iterator[Result]:
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary) if self.on_gpu else _TINY
            if self.on_gpu:
                write_vela(folder, _config(self._size))
            model = SplitModel(folder, _backbone(self._size), self.runners[0].device)
            stock = Stock(folder, self.on_gpu)
        for runner, workload in itertools.product(self.runners, self._workloads):
            yield from against_stock(runner, model, stock, workload, self.runs)

    @property
    def _size(self) -> str:
        return "0.8b" if self.on_gpu else "tiny"

    @cached_property
    def _workloads(self) -> list[Workload]:
        planner = VELA.open_planner(_TINY, ["span_broad"])
        workloads = [
            Workload(name, planner.plan(read_json(_WORKLOADS / f"{name}.json", Json)).trees)
            for name in (("one", "guard", "signals", "long") if self.on_gpu else ("signals",))
        ]
        return (
            workloads if self.on_gpu else [each.shortened(prefix=20, blocks=2, block=5) for each in workloads]
        )


def _config(size: str) -> Json:
    return read_json(_TINY / "config.json" if size == "tiny" else FIXTURES / f"vela/shapes/{size}.json", Json)


def _backbone(size: str) -> BackboneConfig:
    return msgspec.convert(_config(size)["backbone_config"], BackboneConfig)


def _mixers(size: str) -> list[Mixer]:
    config = _backbone(size)
    return list(dict.fromkeys(mixer_of(config, kind, n == 0) for n, kind in enumerate(config.layer_types)))


_PARTS: dict[str, Callable[[Suite], Iterator[Result]]] = {
    "checks": Suite.checks,
    "peers": Suite.peers,
    "pass": Suite.whole_pass,
    "sanitizer": Suite.sanitizer,
}


def _results(suite: Suite, part: str) -> Iterator[Result]:
    """Run a part. If it breaks, the others still run, since time on a GPU may be short."""
    try:
        yield from _PARTS[part](suite)
    except Exception:
        yield Result(f"the rest of `{part}`", False, traceback.format_exc())


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", choices=list(_PARTS), action="append")
    parser.add_argument("--runs", type=int, default=10)
    options = parser.parse_args(arguments)
    if options.runs < 1:
        parser.error("--runs must be at least 1.")
    try:
        suite = Suite(open_runners(), options.runs)
    except S1rtError as error:
        parser.error(str(error))

    where = torch.cuda.get_device_name() if suite.on_gpu else "the CPU, as this torch finds no GPU"
    print(f"On {where}; torch {torch.__version__}", flush=True)
    verdicts: Counter[str] = Counter()
    for part in options.only or _PARTS:
        for result in _results(suite, part):
            verdicts[_VERDICTS[result.passed]] += 1
            print(f"{_VERDICTS[result.passed]:8}{result.name}: {result.detail}", flush=True)
    print(", ".join(f"{verdicts[verdict]} {verdict.lower()}" for verdict in _VERDICTS.values()))
    if not suite.on_gpu:
        print("The kernels were interpreted at tiny size. No cubin ran, and nothing was timed.")
    return int(verdicts[_VERDICTS[False]] > 0)


if __name__ == "__main__":
    sys.exit(main())
