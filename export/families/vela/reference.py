"""Vela's heads as their formulas read: whole, in f64, with none of the graphs' tiling or index tables."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from s1rt.export.backbones.qwen35.reference import QwenReference
from s1rt.export.families.vela.heads import SPAN_HEADS
from s1rt.runtime.families.vela.readouts import OptionReadout, SpanReadout
from s1rt.runtime.plan import Readout


class VelaReference(QwenReference):
    def logits(self, readout: Readout, states: Tensor, bf16: bool) -> Tensor:
        """The published heads leave autocast, so `bf16` changes nothing here."""
        if isinstance(readout, OptionReadout):
            return self._options(readout, states).float()
        assert isinstance(readout, SpanReadout)
        return self._spans(readout, states).float()

    def _options(self, readout: OptionReadout, states: Tensor) -> Tensor:
        entries = self._norm("head.candidate_norm", states[readout.entries.tolist()])
        query = self._norm("head.query_norm", states[readout.query])
        keys = self._linear("head.key", entries)
        mixed = self._linear("head.candidate_mlp", entries) + self._linear("head.query_mlp", query)
        logits = keys @ self._linear("head.query", query) / math.sqrt(keys.shape[1])
        logits += self._linear("head.scalar", F.gelu(mixed))[:, 0]
        return logits + self._weight("set_bias") if readout.in_set else logits

    def _spans(self, readout: SpanReadout, states: Tensor) -> Tensor:
        head = SPAN_HEADS[readout.graph]
        words = self._norm(f"{head}wn", states[readout.words.tolist()])
        words -= words.mean(0)
        slots = self._weight(f"{head}slot.weight")
        means = torch.stack(
            [states[first : last + 1].double().mean(0) for first, last in readout.label_ranges]
        )
        labels = self._norm(f"{head}ln", means) + slots[[min(i, len(slots) - 1) for i in range(len(means))]]
        if len(labels) > 1:
            labels -= labels.mean(0)

        keys, by_word = self._linear(f"{head}K", words), self._linear(f"{head}M", words)
        readout_weights = self._weight(f"{head}v.weight")[0]
        mixed = [
            F.gelu(by_word + by_label) @ readout_weights for by_label in self._linear(f"{head}N", labels)
        ]
        return keys @ self._linear(f"{head}Q", labels).T / math.sqrt(keys.shape[1]) + torch.stack(mixed, 1)

    def _norm(self, name: str, x: Tensor) -> Tensor:
        return F.layer_norm(
            x.double(), x.shape[-1:], self._weight(f"{name}.weight"), self._weight(f"{name}.bias")
        )

    def _linear(self, name: str, x: Tensor) -> Tensor:
        bias = self._weight(f"{name}.bias") if f"{name}.bias" in self.tensors else None
        return F.linear(x, self._weight(f"{name}.weight"), bias)

    def _weight(self, name: str) -> Tensor:
        return self.tensors[name].read().double()
