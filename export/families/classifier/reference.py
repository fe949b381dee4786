"""A classifier as transformers loads and runs it."""

from typing import Any

import torch
import transformers
from torch import Tensor

from s1rt.export.backbones.encoder.reference import EncoderReference, quiet_loading
from s1rt.export.backbones.encoder.saved_model import SavedEncoder
from s1rt.runtime.families.classifier.readouts import TokenReadout
from s1rt.runtime.plan import Readout


class ClassifierReference(EncoderReference):
    def __init__(self, saved: SavedEncoder, tags_tokens: bool) -> None:
        auto: Any = getattr(
            transformers, f"AutoModelFor{'Token' if tags_tokens else 'Sequence'}Classification"
        )
        with quiet_loading():
            self._model = auto.from_pretrained(
                saved.location.folder,
                config=saved.stock,
                dtype=torch.float32,
                local_files_only=True,
                use_safetensors=True,
                trust_remote_code=False,
            ).eval()
        super().__init__(self._model.base_model)

    def logits(self, readout: Readout, states: Tensor, bf16: bool) -> Tensor:
        """The head stays in FP32, as the engines' does."""
        logits: Tensor = self._run(self._model, states, range(0)).logits[0]
        return logits[readout.rows.tolist()] if isinstance(readout, TokenReadout) else logits
