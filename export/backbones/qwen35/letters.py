"""The head of a model that answers with a letter: those letters' rows of the output matrix."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from s1rt.export.checkpoint.graphs import GraphSource
from s1rt.export.checkpoint.tensors import SelectedRows, Weight
from s1rt.export.tracing.ops import Traceable, floats, ints
from s1rt.runtime.families.letters import LETTERS_GRAPH


class Letters(Traceable):
    """The letters' rows of the output matrix, in FP32: in BF16 their logits would often tie."""

    def __init__(self, hidden: int, letters: int) -> None:
        super().__init__(hidden, letters)
        self.weight = nn.Parameter(torch.empty(letters, hidden))
        self.inputs = (floats("hidden", "reads", hidden), ints("last_rows", "questions"))
        self.outputs = (floats("logits", "questions", letters),)

    def forward(self, hidden: Tensor, last_rows: Tensor) -> Tensor:
        return F.linear(hidden.index_select(0, last_rows), self.weight)


def letters_graph(output_matrix: Weight, token_ids: Sequence[int]) -> GraphSource:
    """Make the head that gives the logits of these tokens, and of no others."""
    rows = SelectedRows(output_matrix, tuple(token_ids))
    with torch.device("meta"):
        return GraphSource(LETTERS_GRAPH, "head", Letters(rows.shape[1], len(token_ids)), {"weight": rows})
