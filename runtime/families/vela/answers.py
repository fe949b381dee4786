"""Scores each question from the logits of its blocks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from s1rt.runtime.families.vela.request import VelaQuestion
from s1rt.runtime.families.vela.routing import Route
from s1rt.runtime.plan import MarkedSpan, OptionDecision, SpanDecision
from s1rt.scoring.arrays import Doubles, Floats, Ints
from s1rt.scoring.probabilities import sigmoid, softmax
from s1rt.scoring.vela.calibration import SpanThreshold
from s1rt.scoring.vela.spans import ScoredSpan, decode_spans
from s1rt.scoring.vela.windows import merge_windows


@dataclass(frozen=True, eq=False)
class OptionAnswer:
    question: VelaQuestion
    logits: Doubles
    """Divided by the temperature, with the abstain entry's last if it was shown."""
    probabilities: dict[str, float]
    threshold: float | None
    """None unless the question is a set."""
    window: range | None = None

    @property
    def best(self) -> str:
        return list(self.probabilities)[int(self.logits[: len(self.probabilities)].argmax())]

    @property
    def selected(self) -> list[str]:
        threshold = self.threshold
        return [name for name, p in self.probabilities.items() if threshold is not None and p > threshold]

    def decision(self) -> OptionDecision:
        names, values = tuple(self.probabilities), np.array(list(self.probabilities.values()))
        return OptionDecision(
            self.question.id, self.question.kind, names, values, self.threshold, window=self.window
        )


@dataclass(frozen=True, eq=False)
class EntryScorer:
    question: VelaQuestion
    blocks: tuple[str, ...]
    """One, unless a noul reads in windows. Then the window that most says yes gives the answer."""
    temperature: float
    threshold: float | None
    windows: Sequence[range] = ()
    """The tokens of its first target in each block, if it reads in windows."""

    def answer(self, blocks: Mapping[str, Floats]) -> OptionAnswer:
        names = self.question.entries
        by_block = [blocks[name].astype(np.float64) for name in self.blocks]
        best = int(np.argmax([each[1] - each[0] for each in by_block])) if self.windows else 0
        logits, window = by_block[best] / self.temperature, self.windows[best] if self.windows else None
        values = sigmoid(logits) if self.question.task == "set" else softmax(logits[: len(names)])
        return OptionAnswer(
            self.question, logits, dict(zip(names, values.tolist(), strict=True)), self.threshold, window
        )


@dataclass(frozen=True, eq=False)
class Words:
    """The words of a part that have a token."""

    text: str
    ranges: Ints
    first_tokens: Ints
    units: Ints

    def between(self, start: int, end: int) -> slice:
        """Select the words whose first token is in this range."""
        return slice(*self.first_tokens.searchsorted(np.array((start, end), np.int32)).tolist())

    def __getitem__(self, kept: slice) -> "Words":
        return Words(self.text, self.ranges[kept], self.first_tokens[kept], self.units[kept])

    def __len__(self) -> int:
        return len(self.ranges)


@dataclass(frozen=True, eq=False)
class SpanScorer:
    question: VelaQuestion
    route: Route
    words: Words
    blocks: Mapping[str, slice]
    """The words that each block scores."""
    windows: int
    """0 if the target was read whole."""

    def answer(self, blocks: Mapping[str, Floats]) -> "SpanAnswer":
        words = self.words
        scored = ((kept, blocks[name]) for name, kept in self.blocks.items())
        logits = merge_windows(scored, len(words), len(self.route.entries))
        logits /= self.route.temperature
        probabilities = sigmoid(logits)

        def decode(threshold: float) -> list[ScoredSpan]:
            return decode_spans(words.text, words.ranges, words.units, probabilities, threshold)

        threshold = self.route.threshold
        if len(words):
            threshold = threshold.after_sparse_rule(lambda probe: len(decode(probe)))
        return SpanAnswer(self, logits, probabilities, threshold, decode(threshold.value))


@dataclass(frozen=True, eq=False)
class SpanAnswer:
    scorer: SpanScorer
    logits: Doubles
    """[words, labels], divided by the temperature."""
    probabilities: Doubles
    threshold: SpanThreshold
    spans: list[ScoredSpan]

    @property
    def question(self) -> VelaQuestion:
        return self.scorer.question

    def decision(self) -> SpanDecision:
        names, sparse = list(self.question.entries), self.scorer.route.threshold.sparse
        return SpanDecision(
            self.question.id,
            self.scorer.words.text,
            self.logits,
            self.threshold.value,
            tuple(MarkedSpan(span.start, span.end, names[span.label]) for span in self.spans),
            windowed=self.scorer.windows > 0,
            probe_threshold=sparse.probe_threshold if sparse else None,
        )


Scorer = EntryScorer | SpanScorer
Answer = OptionAnswer | SpanAnswer
