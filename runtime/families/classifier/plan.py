"""How a classifier's logits are read, and turned into decisions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from s1rt.runtime.api.request import Request
from s1rt.runtime.api.response import write_response
from s1rt.runtime.families.classifier.config import HEAD, LABELS
from s1rt.runtime.files.text import Json
from s1rt.runtime.plan import (
    Decision,
    GraphCall,
    MarkedSpan,
    OptionDecision,
    Scaling,
    SpanDecision,
    SpanDecoder,
    Tree,
    require_finite,
)
from s1rt.scoring.arrays import Array, Doubles, Floats, Ints
from s1rt.scoring.probabilities import sigmoid, softmax
from s1rt.scoring.tags import Tags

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


@dataclass(frozen=True)
class HighestYes:
    """A noul's link: from [windows, labels] logits to no and yes, by one label's best window."""

    label: int

    def __call__(self, logits: Doubles) -> Doubles:
        yes = softmax(logits)[..., self.label].max(axis=-1)
        return np.stack([1 - yes, yes], axis=-1)


class Scorer(Protocol):
    def decide(self, logits: Sequence[Floats]) -> Decision:
        """Answer one question from the logits of all a plan's blocks."""


@dataclass(frozen=True, eq=False)
class OptionScorer:
    question: str
    kind: str
    names: tuple[str, ...]
    blocks: Sequence[int]
    select: Callable[[Doubles], Doubles]
    """Takes the blocks' [blocks, labels] logits to those that `link` takes."""
    link: Callable[[Doubles], Doubles]
    setting: str
    temperature: float
    threshold: float | None
    threshold_setting: str | None

    def decide(self, logits: Sequence[Floats]) -> OptionDecision:
        own = np.array([logits[index] for index in self.blocks], np.float64)
        scaling = Scaling(self.setting, self.temperature, self.select(own), self.link)
        probabilities = scaling.probabilities(self.temperature)
        return OptionDecision(
            self.question,
            self.kind,
            self.names,
            probabilities,
            self.threshold,
            scaling,
            self.threshold_setting,
        )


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

    def decide(self, logits: Sequence[Floats]) -> SpanDecision:
        none = np.empty((0, len(self.tags.opens)))
        by_word = np.concatenate([none, *(logits[index] for index in self.blocks)])
        scaling = Scaling(LABELS, self.temperature, self.tags.margins(by_word, self.labels), sigmoid)
        by_tag = softmax(by_word / self.temperature)

        def find(scores: Doubles, threshold: float) -> dict[MarkedSpan, float]:
            found = {}
            for words, label, tags in self.tags.runs(by_word, self.labels, scores, threshold, self.breaks):
                start, end = int(self.words[words[0], 0]), int(self.words[words[-1], 1])
                # Some tokenizers count the space before a word as part of it.
                if trimmed := (spanned := self.text[start:end]).strip():
                    start += len(spanned) - len(spanned.lstrip())
                    found[MarkedSpan(start, start + len(trimmed), label)] = float(by_tag[words, tags].mean())
            return found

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
            decoder=SpanDecoder(self.labels, self.words, self.inputs, lambda *given: tuple(find(*given))),
            span_probabilities=tuple(spans.values()),
        )


@dataclass(frozen=True, eq=False)
class ClassifierPlan:
    model: str
    request: Request
    trees: Sequence[Tree]
    """Each has one block, with no tokens."""
    scorers: Sequence[Scorer]
    unread: Mapping[str, int]
    """The tokens that were cut, by question."""
    windows: Mapping[str, int]

    @property
    def truncated(self) -> bool:
        return bool(self.unread)

    def decisions(self, logits: Sequence[Floats]) -> list[Decision]:
        return [scorer.decide(logits) for scorer in self.scorers]

    def respond(self, logits: Sequence[Floats]) -> Json:
        require_finite(logits)
        tokens = sum(len(tree.prefix) for tree in self.trees)
        return write_response(
            self.model, self.request, self.decisions(logits), tokens, self.unread, self.windows
        )
