"""Vela's plan: turns its answers into decisions, with the temperature and threshold behind each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from s1rt.runtime.api.request import ParsedRequest
from s1rt.runtime.api.response import SystemOnePlan
from s1rt.runtime.families.vela.answers import OptionAnswer, Scorer, SpanAnswer, SpanScorer
from s1rt.runtime.families.vela.layout import RequestLayout
from s1rt.runtime.families.vela.settings import BROAD, PII
from s1rt.runtime.families.vela.spans import ranges_of, reported_spans, reported_words
from s1rt.runtime.families.vela.state import State
from s1rt.runtime.files.text import Json
from s1rt.runtime.plan import Decision, MarkedSpan, OptionDecision, Scaling, SpanDecision, SpanDecoder
from s1rt.scoring.arrays import Doubles, Floats
from s1rt.scoring.probabilities import choice_confidence, score_confidence, sigmoid, softmax
from s1rt.scoring.values import Found
from s1rt.scoring.vela.calibration import NoulCalibration
from s1rt.scoring.vela.spans import decode_spans


@dataclass(frozen=True, eq=False, kw_only=True)
class VelaPlan(SystemOnePlan):
    layout: RequestLayout

    def confidence(self, kind: str, probabilities: Doubles) -> dict[str, float]:
        measure = choice_confidence if kind == "choice" else score_confidence
        return {"confidence": measure(probabilities.tolist())}


def plan_of(request: ParsedRequest[State], layout: RequestLayout, noul: NoulCalibration | None) -> VelaPlan:
    """Make the plan of a request that is laid out. `noul` is the noul calibration, if that is on."""
    places = {block.name: index for index, block in enumerate(layout.blocks)}

    def decide(scorer: Scorer, logits: Sequence[Floats]) -> Decision:
        own = {name: logits[places[name]] for name in scorer.blocks}
        if isinstance(scorer, SpanScorer):
            return _span_decision(scorer.answer(own))
        return _option_decision(scorer.answer(own), scorer.temperature, noul)

    spans = {each.question.id: each for each in layout.scorers if isinstance(each, SpanScorer)}
    notes: dict[str, Json] = {
        "span_heads": {id: each.route.head for id, each in spans.items()},
        "x_span_inputs": {
            id: {
                "part": each.question.targets[0],
                "read": [*keys.read],
                "left": [*keys.left],
                "parsed": keys.parsed,
            }
            for id, each in spans.items()
            if (keys := each.question.reading.coverage)
        },
        "x_windows": {each.question.id: len(each.blocks) for each in layout.scorers if each.question.window},
    }
    scorers = [partial(decide, scorer) for scorer in layout.scorers]
    return VelaPlan(
        request.body["model"],
        request.questions,
        layout.trees,
        scorers,
        layout.input_tokens,
        layout.truncated,
        notes,
        layout=layout,
    )


def _option_decision(
    answer: OptionAnswer, temperature: float, noul: NoulCalibration | None
) -> OptionDecision:
    question, decision = answer.question, answer.decision()
    scaling = Scaling(question.task, temperature, answer.logits[: len(decision.names)] * temperature)
    if question.task == "set":
        setting = f"set:{question.id}" if question.threshold is None else None
        return replace(decision, scaling=replace(scaling, link=sigmoid), threshold_setting=setting)
    if question.noul and noul:
        scaling = replace(scaling, link=_CalibratedNoul(noul))
        return replace(decision, probabilities=scaling.probabilities(temperature), scaling=scaling)
    return replace(decision, scaling=scaling)


@dataclass(frozen=True)
class _CalibratedNoul:
    calibration: NoulCalibration

    def __call__(self, logits: Doubles) -> Doubles:
        yes = np.vectorize(self.calibration.apply)(softmax(logits)[..., 1])
        return np.stack([1 - yes, yes], axis=-1)


def _span_decision(answer: SpanAnswer) -> SpanDecision:
    question, scorer, route = answer.question, answer.scorer, answer.scorer.route
    if question.threshold is not None:
        setting = None
    elif route.head == "broad":
        setting = BROAD
    else:
        setting = PII if route.threshold.rule.startswith("pii:") else f"span:{question.calibrated_as}"
    temperature = BROAD if route.head == "broad" else "span"
    inputs, names = ranges_of(scorer), list(question.entries)
    reported = reported_spans(scorer, answer.spans, answer.probabilities, answer.threshold.value)
    return replace(
        answer.decision(),
        scaling=Scaling(temperature, route.temperature, answer.logits * route.temperature, sigmoid),
        threshold_setting=setting,
        tokens=route.target_tokens if setting == PII else 0,
        decoder=SpanDecoder(tuple(question.entries), scorer.words.ranges, inputs, partial(_decode, scorer)),
        reported=[Found(start, end, names[label], p) for start, end, label, p in reported],
        highest=float(answer.probabilities[reported_words(scorer)].max(initial=0.0)),
        names_inputs=question.reading.names_inputs,
    )


def _decode(scorer: SpanScorer, probabilities: Doubles, threshold: float) -> tuple[MarkedSpan, ...]:
    words, names = scorer.words, list(scorer.question.entries)
    spans = decode_spans(words.text, words.ranges, words.units, probabilities, threshold)
    spans = reported_spans(scorer, spans, probabilities, threshold)
    return tuple(MarkedSpan(span.start, span.end, names[span.label]) for span in spans)
