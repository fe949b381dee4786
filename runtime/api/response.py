"""The plan that every family returns, and the one writer of System One responses."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from s1rt.runtime.api.request import ParsedQuestion
from s1rt.runtime.api.types import Response
from s1rt.runtime.files.text import Json
from s1rt.runtime.plan import Decision, OptionDecision, Scaling, SpanDecision, Tree, require_finite
from s1rt.scoring.arrays import Doubles, Floats
from s1rt.scoring.probabilities import confidence_near_mode, confidence_over_chance, expectation, softmax


@dataclass(frozen=True, eq=False)
class OptionScorer:
    """Answers a question about options from some of a plan's blocks."""

    question: ParsedQuestion
    names: tuple[str, ...]
    blocks: Sequence[int]
    temperature: float
    setting: str | None
    """The temperature's name in the bundle, unless it comes from elsewhere."""
    select: Callable[[Doubles], Doubles] = lambda logits: logits[0]
    """Takes the blocks' logits, a row each, to those that `link` takes."""
    link: Callable[[Doubles], Doubles] = softmax
    threshold: float | None = None
    threshold_setting: str | None = None
    windows: Sequence[range] = ()
    """The state's tokens in each block, if a noul reads in windows."""

    def __call__(self, logits: Sequence[Floats]) -> OptionDecision:
        own = self.select(np.array([logits[index] for index in self.blocks], np.float64))
        best = self.link(own[:, None] / self.temperature)[:, 1].argmax() if len(self.windows) > 1 else 0
        return OptionDecision(
            self.question.id,
            self.question.kind,
            self.names,
            self.link(own / self.temperature),
            self.threshold,
            Scaling(self.setting, self.temperature, own, self.link) if self.setting else None,
            self.threshold_setting,
            self.windows[int(best)] if self.windows else None,
        )


@dataclass(frozen=True, eq=False)
class SystemOnePlan:
    """A `Plan`. A family whose publisher's responses differ overrides `confidence`, or extends `respond`."""

    model: str
    questions: Sequence[ParsedQuestion]
    trees: Sequence[Tree]
    scorers: Sequence[Callable[[Sequence[Floats]], Decision]]
    """One for each question. Each is given the logits of all blocks."""
    input_tokens: int
    cuts: Mapping[str, int] = field(default_factory=dict)
    """The tokens that were cut, by the name of the text or of the question."""
    notes: Mapping[str, Mapping[str, object]] = field(default_factory=dict)
    """Further keys of the response, which are known before the model runs."""

    @property
    def truncated(self) -> bool:
        return bool(self.cuts)

    def decisions(self, logits: Sequence[Floats]) -> list[Decision]:
        decisions = [scorer(logits) for scorer in self.scorers]
        return [
            replace(each, threshold=question.fields.get("threshold"))
            if question.kind == "noul" and isinstance(each, OptionDecision)
            else each
            for question, each in zip(self.questions, decisions, strict=True)
        ]

    def confidence(self, kind: str, probabilities: Doubles) -> dict[str, float]:
        """Give the figures that say how sure a choice or a score is."""
        measure = confidence_over_chance if kind == "choice" else confidence_near_mode
        return {"confidence": measure(probabilities)}

    def respond(self, logits: Sequence[Floats]) -> Json:
        require_finite(logits)
        answers, spans, sets, thresholds = {}, {}, {}, {}
        for question, decision in zip(self.questions, self.decisions(logits), strict=True):
            id = question.id
            complete = {"input_coverage": "complete"} if question.fields.get("require_full_input") else {}
            if decision.threshold is not None:
                thresholds[id] = decision.threshold
            if isinstance(decision, SpanDecision):
                answers[id], spans[id] = _noul(decision.highest) | complete, _spans(decision)
            elif decision.kind == "set":
                labels = dict(zip(decision.names, decision.probabilities.tolist(), strict=True))
                answers |= {f"{id}.{label}": _noul(p) | complete for label, p in labels.items()}
                sets[id] = {"selected": list(decision.outcome.picked), "probabilities": labels, **complete}
            else:
                answers[id] = self._answer(question, decision) | complete
        parts = {
            "model": self.model,
            "answers": answers,
            "usage": {"input_tokens": self.input_tokens, "output_tokens": 0},
            "spans": spans,
            "sets": sets,
            "thresholds": thresholds,
            "x_truncated": dict(self.cuts),
            **self.notes,
        }
        return {key: parts[key] for key in Response.__annotations__ if parts.get(key, {}) != {}}

    def _answer(self, question: ParsedQuestion, decision: OptionDecision) -> Json:
        values, listed = decision.probabilities, decision.probabilities.tolist()
        if question.kind == "noul":
            return _noul(listed[1]) | (
                {} if decision.threshold is None else {"choice": decision.outcome.picked[0]}
            )
        if question.kind == "choice":
            return {
                "type": "choice",
                "choice": decision.names[values.argmax()],
                **self.confidence("choice", values),
                "probabilities": dict(zip(decision.names, listed, strict=True)),
            }
        return {
            "type": "score",
            "score": expectation(range(len(listed)), listed),
            **self.confidence("score", values),
            "legend": by_level(question.levels(len(listed))),
            "probabilities": by_level(listed),
        }


def by_level(values: Sequence[object]) -> Json:
    return {str(level): value for level, value in enumerate(values)}


def _noul(probability: float) -> Json:
    return {"type": "noul", "noul": probability}


def _spans(decision: SpanDecision) -> list[Json]:
    assert decision.decoder
    names, origins = list(decision.decoder.inputs), [start for start, _ in decision.decoder.inputs.values()]
    spans = []
    for start, end, label, probability in decision.reported:
        index = bisect_right(origins, start) - 1
        span = {"label": label, "start": start - origins[index], "end": end - origins[index]}
        span |= {"text": decision.text[start:end], "probability": probability}
        spans.append(span | {"input": names[index]} if decision.names_inputs else span)
    return spans
