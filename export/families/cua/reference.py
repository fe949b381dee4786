"""Cua-S1 as its publisher runs it: the stock vision tower, and the adapter unmerged, through PEFT."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from transformers.models.qwen3_5 import Qwen3_5VisionConfig, Qwen3_5VisionModel

from s1rt.export.backbones.qwen35.lora import Adapter
from s1rt.export.backbones.qwen35.reference import LetterReference
from s1rt.export.backbones.qwen35.saved_model import VISION, QwenModel
from s1rt.export.backbones.reference import precision
from s1rt.export.checkpoint.tensors import Weight
from s1rt.runtime.plan import GraphCall


class CuaReference(LetterReference):
    def __init__(
        self, model: QwenModel, tensors: Mapping[str, Weight], adapter: Adapter | None, letters: Sequence[int]
    ) -> None:
        super().__init__(model, tensors, adapter, letters)
        self._vision_config = Qwen3_5VisionConfig(**model.vision_fields or {})
        self._vision_config._attn_implementation = "sdpa"

    def encode(self, calls: Sequence[GraphCall]) -> list[tuple[Tensor, Tensor]]:
        with torch.device("meta"):
            tower = Qwen3_5VisionModel(self._vision_config)
        tower.rotary_emb = type(tower.rotary_emb)(self._vision_config)  # its buffer is in no checkpoint
        tower = self.load(tower, VISION)

        def features(call: GraphCall, bf16: bool) -> Tensor:
            pixels = torch.tensor(call.inputs["pixels"]).flatten(0, 1)
            grid = torch.tensor([[1, *(call.inputs["grid_positions"].max(axis=(0, 1)) + 1)]])
            hooks = [
                b.register_forward_hook(lambda _, __, out: self.between_layers(out, bf16))
                for b in tower.blocks
            ]
            with precision(bf16):
                output: Tensor = tower(pixels, grid).pooler_output
            for hook in hooks:
                hook.remove()
            return output

        return [(features(call, False), features(call, True)) for call in calls]
