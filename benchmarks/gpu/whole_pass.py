"""Runs the backbone as split engines would, with torch in TensorRT's place and our kernels in between.

Torch fuses none of the small operators, so this pass is slower than the engines' should be.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TypeVar
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.gpu.runners import Runner
from s1rt.export.backbones.contract import shift_layer
from s1rt.export.backbones.qwen35.config import BackboneConfig
from s1rt.export.backbones.qwen35.model import Input, mixer_of
from s1rt.export.backbones.qwen35.split import Split
from s1rt.export.checkpoint.locate import locate
from s1rt.export.checkpoint.tensors import model_tensors
from s1rt.export.families.vela.checkpoint import BACKBONE
from s1rt.export.tracing import ops
from s1rt.runtime.bundle.manifest import Mixer
from s1rt.runtime.execution.tables import IndexTables

M = TypeVar("M", bound=nn.Module)

_IN_FP32 = "layers.0.linear_attn.in_proj_qkv.weight"


class SplitModel:
    """A Vela checkpoint's backbone, in the engines' precisions."""

    def __init__(self, folder: Path, config: BackboneConfig, device: str) -> None:
        stored, count = model_tensors(locate(str(folder))), config.num_hidden_layers
        self._device, self._hidden_size = device, config.hidden_size
        self.conv_width = config.linear_conv_kernel_dim

        @cache  # neighbouring split graphs have a layer in common
        def weight(name: str, large: bool) -> Tensor:
            dtype = torch.bfloat16 if large and name != _IN_FP32 else torch.float32
            return stored[BACKBONE + name].read().to(device, dtype).contiguous()

        def loaded(module: M, first_layer: int) -> M:
            kinds = ops.Projection, nn.Embedding
            large = {f"{name}.weight" for name, part in module.named_modules() if isinstance(part, kinds)}
            weights = {n: weight(shift_layer(n, first_layer), n in large) for n in module.state_dict()}
            module.load_state_dict(weights, assign=True)
            return module

        with torch.device("meta"):
            embedding = Input(config)
            spans = [range(max(index - 1, 0), min(index + 1, count)) for index in range(count + 1)]
            splits = [
                Split(
                    config.cut_to(layers), "first" if index == 0 else "last" if index == count else "middle"
                )
                for index, layers in enumerate(spans)
            ]
        self._input = loaded(embedding, 0)
        self._splits = [loaded(split, layers.start) for split, layers in zip(splits, spans, strict=True)]
        self._mixers = [mixer_of(config, kind, n == 0) for n, kind in enumerate(config.layer_types)]
        self._taps = [
            {"taps": weight(f"layers.{n}.linear_attn.conv1d.weight", False)} if mixer.conv_width else {}
            for n, mixer in enumerate(self._mixers)
        ]

    def prepare(self, runner: Runner, tables: IndexTables, reads: Sequence[int]) -> Callable[[], Tensor]:
        """Return a call that takes a pass from the host's tokens to the host's copy of the states read."""
        given = {name: getattr(tables, name) for name in ("previous", "chunk_table", "segment_table")}
        given["read_rows"] = reads
        fixed = {n: torch.tensor(table, dtype=torch.int32, device=self._device) for n, table in given.items()}
        scratch = {mixer: runner.scratch(mixer, len(tables.chunk_table)) for mixer in set(self._mixers)}
        fixed["embedded"] = self._embed(tables)
        if self._device == "cpu":
            return lambda: self._layers(runner, fixed, scratch)

        self._layers(runner, fixed, scratch)  # loads the kernels and starts cuBLAS, which a capture cannot
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            output = self._layers(runner, fixed, scratch)

        # The graph knows only the addresses of `scratch`, so this holds on to it.
        def replay(_: object = scratch) -> Tensor:
            fixed["embedded"].copy_(self._embed(tables))
            graph.replay()
            return output.cpu()

        return replay

    @torch.no_grad()
    def _embed(self, tables: IndexTables) -> Tensor:
        with torch.device(self._device), mock.patch.object(ops, "look_up", _look_up):
            ids, rows, positions = map(torch.tensor, (tables.token_ids, tables.feature_row, tables.positions))
            return self._input.forward(ids, rows, torch.zeros(1, self._hidden_size), positions)

    @torch.no_grad()
    def _layers(self, runner: Runner, fixed: Mapping[str, Tensor], scratch: Mapping[Mixer, Tensor]) -> Tensor:
        known = dict(fixed)
        with mock.patch.multiple(ops, project=_project, gated_mlp=_gated_mlp):
            for split, mixer, taps in zip(self._splits, self._mixers, self._taps, strict=False):
                outputs = _run(split, known)
                hidden = outputs.pop("output")
                mixed = hidden.new_empty(len(hidden), mixer.heads, mixer.value_size, dtype=torch.bfloat16)
                runner.prepare(mixer, {**fixed, **outputs, **taps, "output": mixed}, scratch[mixer])()
                known = {**fixed, "hidden": hidden, "mixed": mixed} | {
                    f"mixed_{n}": t for n, t in outputs.items()
                }
            return _run(self._splits[-1], known)["output"]


def _run(split: Split, known: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Run a split graph, whose tensors cross in their declared types and are FP32 inside it."""
    inputs = (known[s.name].float() if s.dtype == "bfloat16" else known[s.name] for s in split.inputs)
    return {
        spec.name: output.to(getattr(torch, spec.dtype)).contiguous()
        for spec, output in zip(split.outputs, split.forward(*inputs), strict=True)
    }


def _project(rows: Tensor, weight: Tensor) -> Tensor:
    return F.linear(rows.bfloat16(), weight).float()


def _gated_mlp(rows: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    rows = rows.bfloat16()
    return _project(F.silu(F.linear(rows, gate)) * F.linear(rows, up), down)


def _look_up(indices: Tensor, table: Tensor) -> Tensor:
    return F.embedding(indices, table).float()
