"""How the heads read a block's hidden states. All rows are indices in prefix + block."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from s1rt.runtime.plan import GraphCall
from s1rt.scoring.arrays import Array, Floats, Ints

AXIS_LIMITS = {"words": 2048, "labels": 2048, "pairs": 65536}


@dataclass(frozen=True, eq=False)
class OptionReadout:
    entries: Ints
    """The last token of each entry."""
    query: int
    in_set: bool

    def calls(self) -> Sequence[GraphCall]:
        count = len(self.entries)
        rows = {"entry_rows": self.entries, "query_rows": np.full(count, self.query, np.int32)}
        return [
            GraphCall("candidate", {"in_set": np.full(count, self.in_set, np.float32)}, rows, batchable=True)
        ]

    def logits(self, outputs: Sequence[Floats]) -> Floats:
        """Return the [entries] logits."""
        return outputs[0]


@dataclass(frozen=True, eq=False)
class SpanReadout:
    """Scores each distinct token once. Every call holds all words and labels, as the head centres both."""

    graph: Literal["span_router", "span_broad"]
    words: Ints
    """The first token of each word. Words may share one."""
    label_ranges: Ints
    """[labels, 2]: the first and the last token of each label."""

    def calls(self) -> Sequence[GraphCall]:
        word_rows, multiplicity = np.unique(self.words, return_counts=True)
        labels = len(self.label_ranges)
        slots = np.arange(labels, dtype=np.int32)
        firsts = self.label_ranges[:, 0]
        lengths = self.label_ranges[:, 1] - firsts + 1
        owner = slots.repeat(lengths)
        label_rows = np.arange(len(owner)) + (firsts - (lengths.cumsum() - lengths))[owner]
        rows = {"word_rows": word_rows, "label_rows": label_rows.astype(np.int32)}
        shared: dict[str, Array] = {
            "word_weights": (multiplicity / len(self.words)).astype(np.float32),
            "label_owner": owner,
            "label_row_weights": (1 / lengths).astype(np.float32)[owner],
            "label_slots": slots,
            "label_weights": np.full(labels, 1 / labels if labels > 1 else 0, np.float32),
        }
        pair_words = np.arange(len(word_rows), dtype=np.int32).repeat(labels)
        pair_labels = np.tile(slots, len(word_rows))
        size = AXIS_LIMITS["pairs"]
        tiles = (slice(start, start + size) for start in range(0, len(pair_words), size))
        return [
            GraphCall(
                self.graph, shared | {"pair_words": pair_words[tile], "pair_labels": pair_labels[tile]}, rows
            )
            for tile in tiles
        ]

    def logits(self, outputs: Sequence[Floats]) -> Floats:
        """Return the [words, labels] logits, repeating those of words that share a first token."""
        word_rows = np.unique(self.words)
        distinct = np.concatenate(outputs).reshape(len(word_rows), len(self.label_ranges))
        return distinct[word_rows.searchsorted(self.words)]
