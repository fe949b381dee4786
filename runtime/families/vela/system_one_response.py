"""Writes answers as a System One response."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from s1rt.runtime.families.vela.answers import OptionAnswer, SpanAnswer
from s1rt.runtime.families.vela.layout import RequestLayout
from s1rt.runtime.families.vela.reported_spans import ranges_of, reported_spans, reported_words
from s1rt.runtime.families.vela.settings import decisions_of
from s1rt.runtime.files.text import Json
from s1rt.runtime.plan import Decision, Tree, require_finite
from s1rt.scoring.arrays import Floats
from s1rt.scoring.probabilities import choice_confidence, expectation, score_confidence
from s1rt.scoring.vela.calibration import NoulCalibration


@dataclass(frozen=True, eq=False)
class VelaPlan:
    model: str
    layout: RequestLayout
    noul_calibration: NoulCalibration | None

    @property
    def trees(self) -> Sequence[Tree]:
        return self.layout.trees

    @property
    def truncated(self) -> bool:
        return bool(self.layout.truncated)

    def decisions(self, logits: Sequence[Floats]) -> Sequence[Decision]:
        return decisions_of(self.layout, logits, self.noul_calibration)

    def respond(self, logits: Sequence[Floats]) -> Json:
        require_finite(logits)
        answers: Json = {}
        keys = ("spans", "span_heads", "sets", "thresholds", "x_truncated", "x_span_inputs", "x_windows")
        extras: dict[str, Json] = {key: {} for key in keys}
        for scorer, answer in zip(self.layout.scorers, self.layout.answers(logits), strict=True):
            question, name = answer.question, answer.question.id
            complete = {"input_coverage": "complete"} if question.require_full_input else {}
            if isinstance(answer, SpanAnswer):
                highest = answer.probabilities[reported_words(answer.scorer)].max(initial=0.0)
                answers[name] = _noul(float(highest)) | complete
                extras["spans"][name] = _spans(answer)
                extras["span_heads"][name] = answer.scorer.route.head
                extras["thresholds"][name] = answer.threshold.value
                if coverage := question.reading.coverage:
                    extras["x_span_inputs"][name] = {
                        "part": question.targets[0],
                        "read": list(coverage.read),
                        "left": list(coverage.left),
                        "parsed": coverage.parsed,
                    }
            elif question.task == "set":
                labels = answer.probabilities
                answers.update((f"{name}.{label}", _noul(p) | complete) for label, p in labels.items())
                extras["sets"][name] = {"selected": answer.selected, "probabilities": labels, **complete}
                extras["thresholds"][name] = answer.threshold
            elif question.noul:
                yes, calibration = answer.probabilities["yes"], self.noul_calibration
                answers[name] = _noul(calibration.apply(yes) if calibration else yes) | complete
                if question.window:
                    extras["x_windows"][name] = len(scorer.blocks)
            else:
                answers[name] = (_score(answer) if question.task == "score" else _choice(answer)) | complete
        extras["x_truncated"] = dict(self.layout.truncated)
        usage = {"input_tokens": self.layout.input_tokens, "output_tokens": 0}
        present = {key: value for key, value in extras.items() if value}
        return {"model": self.model, "answers": answers, "usage": usage, **present}


def _noul(probability: float) -> Json:
    return {"type": "noul", "noul": probability}


def _choice(answer: OptionAnswer) -> Json:
    return {
        "type": "choice",
        "choice": answer.best,
        "confidence": choice_confidence(list(answer.probabilities.values())),
        "probabilities": answer.probabilities,
    }


def _score(answer: OptionAnswer) -> Json:
    probabilities = list(answer.probabilities.values())
    return {
        "type": "score",
        "score": expectation(range(len(probabilities)), probabilities),
        "confidence": score_confidence(probabilities),
        "legend": {str(index): level for index, level in enumerate(answer.question.legend)},
        "probabilities": {str(index): p for index, p in enumerate(probabilities)},
    }


def _spans(answer: SpanAnswer) -> list[Json]:
    scorer, labels = answer.scorer, list(answer.question.entries)
    ranges = ranges_of(scorer)
    names, origins = list(ranges), [start for start, _ in ranges.values()]
    spans = []
    for span in reported_spans(scorer, answer.spans, answer.probabilities, answer.threshold.value):
        index = bisect_right(origins, span.start) - 1
        spans.append(
            {
                "label": labels[span.label],
                "start": span.start - origins[index],
                "end": span.end - origins[index],
                "text": scorer.words.text[span.start : span.end],
                "probability": span.probability,
                **({"input": names[index]} if answer.question.reading.names_inputs else {}),
            }
        )
    return spans
