"""Turns a tagger's logits for words into spans. Tags are BIO, BIOES or BILOU, or plain labels."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from s1rt.scoring.arrays import Array, Doubles, Ints

_OUTSIDE = "O"
_TAG = re.compile(r"(?:([BIESLU])-)?(.*)", re.DOTALL)


@dataclass(frozen=True, eq=False)
class Tags:
    labels: dict[str, Array]
    """Each label, with a mask of the tags that have it."""
    opens: Array
    closes: Array
    """Masks of the tags that only a span's first word has, and only its last."""

    @classmethod
    def named(cls, tags: Sequence[str]) -> "Tags":
        prefixes, labels = np.array([m.groups("I") for m in map(_TAG.fullmatch, tags) if m]).T
        masks = {label: labels == label for label in dict.fromkeys(labels.tolist()) if label != _OUTSIDE}
        return cls(masks, np.isin(prefixes, [*"BSU"]), np.isin(prefixes, [*"ELSU"]))

    def margins(self, logits: Doubles, labels: Sequence[str]) -> Doubles:
        """Compute [words, labels]: how far each label's best tag leads the best tag of another, or of none.

        So a margin is positive just if the word's likeliest tag has that label.
        """
        margins = np.empty((len(logits), len(labels)))
        lowest = logits.min(initial=0)
        for column, own in enumerate(self.labels[label] for label in labels):
            margins[:, column] = logits[:, own].max(axis=1) - logits[:, ~own].max(axis=1, initial=lowest)
        return margins

    def runs(
        self, logits: Doubles, labels: Sequence[str], scores: Doubles, threshold: float, breaks: Array
    ) -> Iterator[tuple[range, str, Ints]]:
        """Yield the words, the label and the words' tags of each span.

        A word takes its best label if that one's score is above `threshold`. A word in `breaks` opens a span.
        """
        words = np.flatnonzero(scores.max(axis=1) > threshold)
        if not words.size:
            return
        chosen = scores[words].argmax(axis=1)
        masks = np.array([self.labels[label] for label in labels])
        tags = np.where(masks[chosen], logits[words], -np.inf).argmax(axis=1)
        opens = self.opens[tags] | breaks[words]
        opens[1:] |= (np.diff(words) > 1) | (np.diff(chosen) != 0) | self.closes[tags[:-1]]
        opens[0] = True
        firsts = np.flatnonzero(opens).tolist()
        for first, stop in zip(firsts, [*firsts[1:], len(words)], strict=True):
            yield range(words[first], words[stop - 1] + 1), labels[chosen[first]], tags[first:stop]
