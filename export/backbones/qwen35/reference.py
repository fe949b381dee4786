"""Qwen3.5 as transformers runs it, with one layer loaded at a time."""

import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import torch
import transformers
from torch import Tensor, nn
from transformers.models.qwen3_5 import Qwen3_5TextConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import (
    Qwen3_5DecoderLayer,
    Qwen3_5RMSNorm,
    Qwen3_5TextRotaryEmbedding,
)

from s1rt.export.backbones.qwen35.lora import OUTPUT_MATRIX, Adapter, LoraConfig, Merged, Update
from s1rt.export.backbones.qwen35.saved_model import LANGUAGE, QwenModel
from s1rt.export.backbones.reference import Reference, Step, Tokens, to_bf16_and_back
from s1rt.export.checkpoint.tensors import SelectedRows, Weight
from s1rt.runtime.families.letters import LetterReadout
from s1rt.runtime.files.text import Json
from s1rt.runtime.plan import Readout

M = TypeVar("M", bound=nn.Module)

# Its one warning is that the optional CUDA kernels are missing, which the reference must not use anyway.
transformers.logging.get_logger("transformers.integrations.hub_kernels").setLevel(logging.ERROR)


class QwenReference(Reference):
    def __init__(
        self, text_config: Json, tensors: Mapping[str, Weight], prefix: str, lora: LoraConfig | None
    ) -> None:
        self.tensors = tensors
        self._lora = lora
        self._prefix = prefix
        self._config = Qwen3_5TextConfig(**text_config)
        self._config._attn_implementation = "sdpa"

    def embed(self, sequences: Sequence[Tokens], bf16: bool) -> Sequence[Tensor]:
        ids = [sequence.token_ids for sequence in sequences]
        distinct, inverse = torch.unique(torch.cat(ids), return_inverse=True)
        table = SelectedRows(self.tensors[f"{self._prefix}embed_tokens.weight"], tuple(distinct.tolist()))
        words = table.read()[inverse]
        return torch.split(to_bf16_and_back(words) if bf16 else words, list(map(len, ids)))

    def steps(self, layers: range) -> Iterator[Step]:
        for index in layers:
            yield self._layer(index)
        if layers.stop == self._config.num_hidden_layers:
            norm = Qwen3_5RMSNorm(self._config.hidden_size, self._config.rms_norm_eps)
            self.load(norm, f"{self._prefix}norm.")
            yield lambda hidden, _: norm(hidden)

    def rotary(self, sequence: Tokens) -> Tensor:
        """transformers gives each cosine and sine twice, for the two channels that it turns."""
        return torch.cat([twice[0].chunk(2, -1)[0] for twice in self._angles(sequence)], -1)

    def _angles(self, sequence: Tokens) -> tuple[Tensor, Tensor]:
        cos, sin = Qwen3_5TextRotaryEmbedding(self._config)(torch.empty(0), sequence.positions[:, None])
        return cos, sin

    def _layer(self, index: int) -> Step:
        with torch.device("meta"):
            layer = Qwen3_5DecoderLayer(self._config, index)
        self.load(layer, f"{self._prefix}layers.{index}.")
        return lambda hidden, sequence: layer(hidden[None], self._angles(sequence))[0]

    def load(self, module: M, prefix: str) -> M:
        """Give a module its weights. An adapter stays unmerged: PEFT adds it, from its own config."""
        weights = {name: self.tensors[prefix + name] for name in module.state_dict()}
        updates = {name: weight.update for name, weight in weights.items() if isinstance(weight, Merged)}
        plain = {name: (w.base if isinstance(w, Merged) else w).read() for name, w in weights.items()}
        module.load_state_dict(plain, assign=True)
        if self._lora and updates:
            _inject(self._lora, module, updates)
        return module.eval()


class LetterReference(QwenReference):
    """A language model that is read for the logits of a few tokens, as transformers runs it."""

    def __init__(
        self, model: QwenModel, tensors: Mapping[str, Weight], adapter: Adapter | None, letters: Sequence[int]
    ) -> None:
        super().__init__(model.text_fields, tensors, LANGUAGE, adapter.config if adapter else None)
        self._letters = SelectedRows(tensors[OUTPUT_MATRIX], tuple(letters)).read()

    def logits(self, readout: Readout, states: Tensor, bf16: bool) -> Tensor:
        assert isinstance(readout, LetterReadout)
        return self.between_layers(self._letters[: readout.options] @ states[readout.last], bf16)

    def between_layers(self, states: Tensor, bf16: bool) -> Tensor:
        """A model that is loaded in BF16 holds every tensor in BF16, the logits included."""
        return to_bf16_and_back(states) if bf16 else states


def _inject(lora: LoraConfig, module: nn.Module, updates: Mapping[str, Update]) -> None:
    import peft

    # The config's patterns match whole paths, so the module must lie where it did in the adapted model.
    name, update = next(iter(updates.items()))
    root = module
    for step in reversed(f"{update.module}.weight".removesuffix(name).split(".")[:-1]):
        root = nn.ModuleDict({step: root})
    with warnings.catch_warnings(action="ignore"):  # of patterns that match only in other layers
        peft.inject_adapter_in_model(replace(lora, modules_to_save=None).for_peft(), root)
    for update in updates.values():
        for half, tensor in (("A", update.a), ("B", update.b)):
            own = f"lora_embedding_{half}.default" if update.is_table else f"lora_{half}.default.weight"
            root.get_parameter(f"{update.module}.{own}").data = tensor.read()
