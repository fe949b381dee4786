"""Cua-S1's head."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from s1rt.export.tracing.ops import Traceable, floats, ints


class Letters(Traceable):
    """The letters' rows of the output matrix, in FP32: in BF16 their logits would often tie."""

    def __init__(self, hidden: int, letters: int) -> None:
        super().__init__(hidden, letters)
        self.weight = nn.Parameter(torch.empty(letters, hidden))
        self.inputs = (floats("hidden", "reads", hidden), ints("last_rows", "questions"))
        self.outputs = (floats("logits", "questions", letters),)

    def forward(self, hidden: Tensor, last_rows: Tensor) -> Tensor:
        return F.linear(hidden.index_select(0, last_rows), self.weight)
