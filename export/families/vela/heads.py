"""Vela's heads. They read rows of the last stage's output, and stay in FP32 everywhere."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from s1rt.export.tracing.ops import Traceable, floats, ints

SPAN_HEADS = {"span_router": "span2.", "span_broad": "span_broad."}
"""The prefix of each span head's tensors, by its graph's name."""


class CandidateHead(Traceable):
    """Scores each entry of a choice, score or set question against the question's last token."""

    def __init__(self, hidden: int, size: int) -> None:
        super().__init__(hidden, size)
        self.candidate_norm, self.query_norm = nn.LayerNorm(hidden), nn.LayerNorm(hidden)
        self.key, self.query = nn.Linear(hidden, size, bias=False), nn.Linear(hidden, size, bias=False)
        self.candidate_mlp, self.query_mlp = nn.Linear(hidden, size), nn.Linear(hidden, size, bias=False)
        self.scalar = nn.Linear(size, 1, bias=False)
        self.set_bias = nn.Parameter(torch.empty(()))
        self.inputs = (
            floats("hidden", "reads", hidden),
            ints("entry_rows", "entries"),
            ints("query_rows", "entries"),
            floats("in_set", "entries"),
        )
        self.outputs = (floats("logits", "entries"),)

    def forward(self, hidden: Tensor, entry_rows: Tensor, query_rows: Tensor, in_set: Tensor) -> Tensor:
        entry = self.candidate_norm(hidden.index_select(0, entry_rows))
        query = self.query_norm(hidden.index_select(0, query_rows))
        mixed = self.candidate_mlp(entry) + self.query_mlp(query)
        return _score(self.key(entry), self.query(query), mixed, self.scalar) + in_set * self.set_bias


class SpanHead(Traceable):
    """Scores some (word, label) pairs. Every call sees all words and labels, since both are centred."""

    def __init__(self, hidden: int, size: int, slots: int) -> None:
        super().__init__(hidden, size, slots)
        self.wn, self.ln = nn.LayerNorm(hidden), nn.LayerNorm(hidden)
        self.slot = nn.Embedding(slots, hidden)
        self.K, self.Q = nn.Linear(hidden, size, bias=False), nn.Linear(hidden, size, bias=False)
        self.M, self.N = nn.Linear(hidden, size), nn.Linear(hidden, size, bias=False)
        self.v = nn.Linear(size, 1, bias=False)
        self.inputs = (
            floats("hidden", "reads", hidden),
            ints("word_rows", "words"),
            floats("word_weights", "words"),  # each row's share in the mean over words
            ints("label_rows", "label_tokens"),
            ints("label_owner", "label_tokens"),
            floats("label_row_weights", "label_tokens"),  # each row's share in its label's mean
            ints("label_slots", "labels"),
            floats("label_weights", "labels"),
            ints("pair_words", "pairs"),
            ints("pair_labels", "pairs"),
        )
        self.outputs = (floats("logits", "pairs"),)

    def forward(
        self,
        hidden: Tensor,
        word_rows: Tensor,
        word_weights: Tensor,
        label_rows: Tensor,
        label_owner: Tensor,
        label_row_weights: Tensor,
        label_slots: Tensor,
        label_weights: Tensor,
        pair_words: Tensor,
        pair_labels: Tensor,
    ) -> Tensor:
        words = self.wn(hidden.index_select(0, word_rows))
        words = words - word_weights[None] @ words

        shares = (label_slots[:, None] == label_owner).float() * label_row_weights  # [labels, label tokens]
        labels = self.ln(shares @ hidden.index_select(0, label_rows))
        labels = labels + self.slot(label_slots.clamp(max=self.slot.num_embeddings - 1))
        labels = labels - label_weights[None] @ labels

        keys, queries = self.K(words).index_select(0, pair_words), self.Q(labels).index_select(0, pair_labels)
        mixed = self.M(words).index_select(0, pair_words) + self.N(labels).index_select(0, pair_labels)
        return _score(keys, queries, mixed, self.v)


def _score(keys: Tensor, queries: Tensor, mixed: Tensor, readout: nn.Linear) -> Tensor:
    return (keys * queries).sum(-1) / math.sqrt(keys.shape[-1]) + readout.forward(F.gelu(mixed)).view(-1)
