"""The classification heads: some tokens' states or their mean, at most one hidden layer, and the logits."""

from dataclasses import dataclass
from typing import Any

import msgspec
import torch
from torch import Tensor, nn

from s1rt.export.backbones.encoder.model import ACTIVATIONS, Activation, EncoderConfig
from s1rt.export.tracing.ops import Traceable, floats, ints

_POOLERS = {
    "bert": ("bert.pooler.dense", "tanh", "classifier"),
    "roberta": ("classifier.dense", "tanh", "classifier.out_proj"),
    "xlm-roberta": ("classifier.dense", "tanh", "classifier.out_proj"),
    "distilbert": ("pre_classifier", "relu", "classifier"),
    "deberta-v2": ("pooler.dense", "gelu", "classifier"),
}
"""Of a sequence classifier: its hidden layer's name and activation, and its output layer's name."""


@dataclass(frozen=True)
class HeadConfig:
    labels: int
    activation: Activation | None = None
    """Of the hidden layer; None if there is none."""
    dense_bias: bool = True
    normed: bool = False
    averages: bool = False


def head_of(stock: Any, tags_tokens: bool) -> tuple[HeadConfig, dict[str, str]]:
    """Describe the head in transformers' config, and give the checkpoint's names for its modules."""
    dense, activation, output = "", None, "classifier"
    fields: dict[str, object] = {}
    if stock.model_type == "modernbert":
        dense, activation = "head.dense", stock.classifier_activation
        averages = stock.classifier_pooling == "mean" and not tags_tokens
        fields = {"dense_bias": stock.classifier_bias, "normed": True, "averages": averages}
    elif not tags_tokens:
        dense, activation, output = _POOLERS[stock.model_type]
        activation = stock.pooler_hidden_act if stock.model_type == "deberta-v2" else activation
    config = msgspec.convert({"labels": stock.num_labels, "activation": activation, **fields}, HeadConfig)
    return config, {"head.dense": dense, "head.norm": "head.norm", "head.classifier": output}


class Head(Traceable):
    """Gives a row of logits for each token in `first`, or for the mean of the states from there to `last`."""

    def __init__(self, encoder: EncoderConfig, config: HeadConfig) -> None:
        super().__init__(encoder.hidden_size, encoder.norm_eps, encoder.norm_bias, config)
        self.config, width = config, encoder.hidden_size
        self.dense = nn.Linear(width, width, config.dense_bias) if config.activation else nn.Identity()
        self.norm = encoder.norm() if config.normed else nn.Identity()
        self.classifier = nn.Linear(width, config.labels)
        ends = ("first", "last") if config.averages else ("first",)
        self.inputs = (floats("hidden", "reads", width), *(ints(name, "rows") for name in ends))
        self.outputs = (floats("logits", "rows", config.labels),)

    def forward(self, hidden: Tensor, first: Tensor, last: Tensor | None = None) -> Tensor:
        if last is None:
            x = hidden.index_select(0, first)
        else:
            index = torch.arange(hidden.shape[0], dtype=torch.int32)
            members = ((first[:, None] <= index) & (index <= last[:, None])).float()  # [rows, reads]
            x = members @ hidden / (last - first + 1).float()[:, None]
        if self.config.activation:
            x = ACTIVATIONS[self.config.activation](self.dense(x))
        return self.classifier.forward(self.norm(x))
