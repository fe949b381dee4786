"""Laya as transformers' encoder, with PyTorch's own layers on top."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from s1rt.export.backbones.encoder.reference import EncoderReference, quiet_loading
from s1rt.export.backbones.reference import Step, Tokens
from s1rt.export.checkpoint.tensors import Weight
from s1rt.runtime.families.laya.answers import MarkerReadout
from s1rt.runtime.plan import Readout


class LayaReference(EncoderReference):
    def __init__(self, stock: Any, head_layers: int, tensors: Mapping[str, Weight]) -> None:
        self._weights, width = {name: tensor.read() for name, tensor in tensors.items()}, stock.hidden_size
        auto: Any = transformers.MODEL_MAPPING[type(stock)]
        with quiet_loading():
            super().__init__(
                auto.from_pretrained(
                    None, config=stock, state_dict=self._under("encoder."), dtype=torch.float32
                ).eval()
            )
        self._top = [
            nn.TransformerEncoderLayer(
                width, max(1, width // 64), 4 * width, batch_first=True, norm_first=True
            ).eval()
            for _ in range(head_layers)
        ]
        for number, layer in enumerate(self._top):
            layer.load_state_dict(self._under(f"head.layers.{number}."), assign=True)

    def steps(self, layers: range) -> Iterator[Step]:
        count = len(self._layers)
        if layers.start < count:
            yield from super().steps(range(layers.start, min(layers.stop, count)))
        if count - 1 in layers:
            yield lambda hidden, tokens: hidden + self._weights["type_emb.weight"][tokens.token_types]
        for layer in self._top[max(0, layers.start - count) : max(0, layers.stop - count)]:
            yield lambda hidden, _, layer=layer: layer(hidden[None])[0]  # type: ignore[misc]

    def logits(self, readout: Readout, states: Tensor, bf16: bool) -> Tensor:
        """The head stays in FP32, as the engines' does."""
        assert isinstance(readout, MarkerReadout)
        normed = F.layer_norm(states[readout.markers.tolist()], states.shape[1:], **self._under("scorer.0."))
        logits = self._linear("scorer.3.", F.gelu(self._linear("scorer.1.", normed)))[:, 0]
        p, count = logits.softmax(0), max(2, len(logits))
        best, second, *_ = *sorted(p.tolist(), reverse=True), 0.0
        features = [best, best - second, float(torch.special.entr(p).sum()) / math.log(count), count / 255]
        inner = F.gelu(self._linear("act_head.0.", torch.cat([states[0], torch.tensor(features)])))
        return torch.cat([logits, self._linear("act_head.2.", inner).softmax(0)[:1]])

    def _embedded_types(self, sequence: Tokens) -> Tensor:
        """The types name the question's kind, of which the encoder knows nothing."""
        return torch.zeros_like(sequence.token_types)

    def _linear(self, prefix: str, x: Tensor) -> Tensor:
        return F.linear(x, **self._under(prefix))

    def _under(self, prefix: str) -> dict[str, Any]:
        return {
            name.removeprefix(prefix): each for name, each in self._weights.items() if name.startswith(prefix)
        }
