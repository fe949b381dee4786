"""Writes answers as a System One response."""

from collections.abc import Sequence
from dataclasses import dataclass

from s1rt.runtime.families.vela.answers import OptionAnswer, SpanAnswer
from s1rt.runtime.families.vela.rows import RequestLayout
from s1rt.runtime.families.vela.settings import decisions_of
from s1rt.runtime.files.text import Json
from s1rt.runtime.plan import Decision, Tree, require_finite
from s1rt.scoring.arrays import Floats
from s1rt.scoring.probabilities import choice_confidence, expectation, score_confidence
from s1rt.scoring.vela.calibration import NoulCalibration
from s1rt.scoring.vela.spans import clip_spans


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
        extras: dict[str, Json] = {"spans": {}, "span_heads": {}, "sets": {}, "thresholds": {}}
        for answer in self.layout.answers(logits):
            name = answer.question.id
            if isinstance(answer, SpanAnswer):
                answers[name] = _noul(_highest_probability(answer))
                extras["spans"][name] = _spans(answer)
                extras["span_heads"][name] = answer.scorer.route.head
                extras["thresholds"][name] = answer.threshold.value
            elif answer.question.task == "set":
                answers.update((f"{name}.{label}", _noul(p)) for label, p in answer.probabilities.items())
                extras["sets"][name] = {"selected": answer.selected, "probabilities": answer.probabilities}
                extras["thresholds"][name] = answer.threshold
            elif answer.question.noul:
                yes = answer.probabilities["yes"]
                answers[name] = _noul(self.noul_calibration.apply(yes) if self.noul_calibration else yes)
            else:
                answers[name] = _score(answer) if answer.question.task == "score" else _choice(answer)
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


def _highest_probability(answer: SpanAnswer) -> float:
    probabilities = answer.probabilities
    if field := answer.question.field:
        words = answer.scorer.words.ranges
        probabilities = probabilities[(words[:, 0] >= field[0]) & (words[:, 1] <= field[1])]
    return float(probabilities.max(initial=0.0))


def _spans(answer: SpanAnswer) -> list[Json]:
    text, spans, origin = answer.scorer.words.text, answer.spans, 0
    if field := answer.question.field:
        spans, origin = clip_spans(text, spans, *field), field[0]
    names = list(answer.question.entries)
    return [
        {
            "label": names[label],
            "start": start - origin,
            "end": end - origin,
            "text": text[start:end],
            "probability": probability,
        }
        for start, end, label, probability in spans
    ]
