"""How a classifier's logits are read, and turned into decisions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from s1rt.runtime.families.classifier.config import HEAD, LABELS
from s1rt.runtime.plan import (
    GraphCall,
    MarkedSpan,
    Scaling,
    SpanDecision,
    SpanDecoder,
)
from s1rt.scoring.arrays import Array, Doubles, Floats, Ints
from s1rt.scoring.probabilities import sigmoid, softmax
from s1rt.scoring.tags import Tags
from s1rt.scoring.values import Found, trimmed

_FIRST = np.zeros(1, np.int32)


@dataclass(frozen=True)
class TextReadout:
    """The logits of a whole text, from its first token, or from the mean of its `averaged` tokens."""

    averaged: int = 0

    def calls(self) -> Sequence[GraphCall]:
        rows = {"first": _FIRST}
        if self.averaged:
            tokens = np.arange(self.averaged, dtype=np.int32)
            rows |= {"last": tokens[-1:], "between": tokens}
        return [GraphCall(HEAD, rows=rows, batchable=True)]

    def logits(self, outputs: Sequence[Floats]) -> Floats:
        row: Floats = outputs[0][0]
        return row


@dataclass(frozen=True, eq=False)
class TokenReadout:
    """The logits of some tokens, as [rows, tags]."""

    rows: Ints

    def calls(self) -> Sequence[GraphCall]:
        return [GraphCall(HEAD, rows={"first": self.rows}, batchable=True)]

    def logits(self, outputs: Sequence[Floats]) -> Floats:
        return outputs[0]


@dataclass(frozen=True, eq=False)
class SpanScorer:
    question: str
    labels: tuple[str, ...]
    tags: Tags
    text: str
    """All the inputs, joined."""
    inputs: Mapping[str, tuple[int, int]]
    words: Ints
    breaks: Array
    """Marks the first word of each input."""
    blocks: Sequence[int]
    """Their rows are the words, in order."""
    temperature: float
    threshold: float
    threshold_setting: str | None

    def __call__(self, logits: Sequence[Floats]) -> SpanDecision:
        none = np.empty((0, len(self.tags.opens)))
        by_word = np.concatenate([none, *(logits[index] for index in self.blocks)])
        scaling = Scaling(LABELS, self.temperature, self.tags.margins(by_word, self.labels), sigmoid)
        by_tag = softmax(by_word / self.temperature)

        def find(scores: Doubles, threshold: float) -> dict[MarkedSpan, float]:
            found = {}
            for words, label, tags in self.tags.runs(by_word, self.labels, scores, threshold, self.breaks):
                start, end = int(self.words[words[0], 0]), int(self.words[words[-1], 1])
                # Some tokenizers count the space before a word as part of it.
                if bare := (spanned := self.text[start:end]).strip():
                    start += len(spanned) - len(spanned.lstrip())
                    found[MarkedSpan(start, start + len(bare), label)] = float(by_tag[words, tags].mean())
            return found

        def decode(scores: Doubles, threshold: float) -> tuple[MarkedSpan, ...]:
            return tuple(
                MarkedSpan(*trimmed(self.text, s.start, s.end), s.label) for s in find(scores, threshold)
            )

        spans = find(scaling.probabilities(self.temperature), self.threshold)
        return SpanDecision(
            self.question,
            self.text,
            scaling.logits / self.temperature,
            self.threshold,
            tuple(spans),
            windowed=len(self.blocks) > len(self.inputs),
            scaling=scaling,
            threshold_setting=self.threshold_setting,
            decoder=SpanDecoder(self.labels, self.words, self.inputs, decode),
            reported=[Found(span.start, span.end, span.label, p) for span, p in spans.items()],
            highest=float(scaling.probabilities(self.temperature).max(initial=0)),
            names_inputs=list(self.inputs) != [""],
        )
