"""The model that frozen tensors come from: stock transformers layers, loaded one at a time.

It shares no model code with the exported graphs, and knows nothing of packing.
"""

import contextlib
import logging
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.models.qwen3_5 import Qwen3_5TextConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import (
    Qwen3_5DecoderLayer,
    Qwen3_5RMSNorm,
    Qwen3_5TextRotaryEmbedding,
)

from s1rt.export.checkpoint.tensors import SelectedRows, Weight
from s1rt.export.qwen35.lora import OUTPUT_MATRIX, Adapter, LoraConfig, Merged, Update
from s1rt.export.qwen35.saved_model import LANGUAGE, QwenModel
from s1rt.runtime.families.letters import LetterReadout
from s1rt.runtime.files.text import Json
from s1rt.runtime.plan import GraphCall, Readout

M = TypeVar("M", bound=nn.Module)

# Its one warning is that the optional CUDA kernels are missing, which the reference must not use anyway.
transformers.logging.get_logger("transformers.integrations.hub_kernels").setLevel(logging.ERROR)


def to_bf16_and_back(value: Tensor) -> Tensor:
    return value.bfloat16().float()


class _Autocast(TorchFunctionMode):
    """What BF16 autocast does, by rounding, since many CPUs have no BF16 arithmetic."""

    _ROUNDED = (F.linear, F.conv1d, F.conv3d, F.scaled_dot_product_attention)

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Json | None = None
    ) -> Any:
        if func not in self._ROUNDED:
            return func(*args, **(kwargs or {}))
        narrowed = (
            to_bf16_and_back(a) if isinstance(a, Tensor) and a.is_floating_point() else a for a in args
        )
        return to_bf16_and_back(func(*narrowed, **(kwargs or {})))


def precision(bf16: bool) -> contextlib.AbstractContextManager[object]:
    return _Autocast() if bf16 else contextlib.nullcontext()


class Reference(ABC):
    """With `bf16`, each method gives what the publisher's own runtime would on a GPU."""

    def __init__(
        self, text_config: Json, tensors: Mapping[str, Weight], prefix: str, lora: LoraConfig | None
    ) -> None:
        self.tensors = tensors
        self._lora = lora
        self._prefix = prefix
        self._config = Qwen3_5TextConfig(**text_config)
        self._config._attn_implementation = "sdpa"

    @abstractmethod
    def logits(self, readout: Readout, states: Tensor, bf16: bool) -> Tensor:
        """A block's logits, from the final hidden states of its prefix and itself."""

    def encode(self, calls: Sequence[GraphCall]) -> list[tuple[Tensor, Tensor]]:
        """Each image's features, in FP32 and in BF16."""
        raise NotImplementedError(f"{type(self).__name__} has no encoder")

    def between_layers(self, states: Tensor, bf16: bool) -> Tensor:
        """Under autocast, the residual stream stays in FP32."""
        return states

    def embed(self, token_ids: Tensor) -> Tensor:
        distinct, inverse = torch.unique(token_ids, return_inverse=True)
        return SelectedRows(
            self.tensors[f"{self._prefix}embed_tokens.weight"], tuple(distinct.tolist())
        ).read()[inverse]

    def rotary(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """[1, tokens, rotated channels] cosines and sines, for [3, tokens] positions."""
        cos, sin = Qwen3_5TextRotaryEmbedding(self._config)(torch.empty(0), positions[:, None])
        return cos, sin

    def layer(self, index: int) -> nn.Module:
        with torch.device("meta"):
            layer = Qwen3_5DecoderLayer(self._config, index)
        return self.load(layer, f"{self._prefix}layers.{index}.")

    def final_norm(self) -> nn.Module:
        return self.load(
            Qwen3_5RMSNorm(self._config.hidden_size, self._config.rms_norm_eps), f"{self._prefix}norm."
        )

    def load(self, module: M, prefix: str) -> M:
        """Give a module its weights. An adapter stays unmerged: PEFT adds it, from its own config."""
        weights = {name: self.tensors[prefix + name] for name in module.state_dict()}
        updates = {name: weight.update for name, weight in weights.items() if isinstance(weight, Merged)}
        plain = {name: (w.base if isinstance(w, Merged) else w).read() for name, w in weights.items()}
        module.load_state_dict(plain, assign=True)
        if self._lora and updates:
            _inject(self._lora, module, updates)
        return module.eval()


class LetterReference(Reference):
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
