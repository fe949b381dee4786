"""A System One response, and the one function that writes it from a model's decisions."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, TypeAlias

import msgspec
from msgspec import Meta, Struct

from s1rt.runtime.api.request import Content, Request
from s1rt.runtime.files.text import Json
from s1rt.runtime.plan import Decision, OptionDecision, SpanDecision
from s1rt.scoring.probabilities import confidence_near_mode, confidence_over_chance, expectation, sigmoid

Probability: TypeAlias = Annotated[float, Meta(ge=0, le=1)]
Coverage: TypeAlias = Annotated[
    Literal["complete"] | None, Meta(description="Present if the question had `require_full_input`.")
]


class _Answer(Struct, tag_field="type", kw_only=True, omit_defaults=True):
    input_coverage: Coverage = None


class NoulAnswer(_Answer, tag="noul"):
    noul: Probability


class ChoiceAnswer(_Answer, tag="choice"):
    choice: str
    confidence: Probability
    probabilities: dict[str, Probability]


class ScoreAnswer(_Answer, tag="score"):
    score: Annotated[float, Meta(description="The expected index of the level.")]
    confidence: Probability
    legend: dict[str, Content]
    probabilities: dict[str, Probability]


class Usage(Struct):
    input_tokens: int
    output_tokens: int


class Selection(Struct, omit_defaults=True):
    selected: list[str]
    probabilities: dict[str, Probability]
    input_coverage: Coverage = None


class Span(Struct, omit_defaults=True):
    """`start` and `end` count code points, in the text that `input` names if the state has several."""

    label: str
    start: int
    end: int
    text: str
    probability: Probability
    input: str = ""


class Response(Struct, omit_defaults=True):
    """A set answers as a noul for each ID.LABEL, and spans as one noul, for the likeliest word."""

    model: str
    answers: dict[str, NoulAnswer | ChoiceAnswer | ScoreAnswer]
    usage: Usage
    spans: dict[str, list[Span]] = {}
    sets: dict[str, Selection] = {}
    thresholds: dict[str, Probability] = {}
    x_truncated: Annotated[
        dict[str, int], Meta(description="The tokens that each question did not read.")
    ] = {}
    x_windows: Annotated[dict[str, int], Meta(description="The windows that each noul was put to.")] = {}


def write_response(
    model: str,
    request: Request,
    decisions: Sequence[Decision],
    input_tokens: int,
    truncated: Mapping[str, int],
    windows: Mapping[str, int],
) -> Json:
    response = Response(model, {}, Usage(input_tokens, 0), x_truncated={**truncated}, x_windows={**windows})
    for decision in decisions:
        name, question = decision.question, request.questions[decision.question]
        coverage: Coverage = "complete" if question.require_full_input else None
        if decision.threshold is not None:
            response.thresholds[name] = decision.threshold
        if isinstance(decision, SpanDecision):
            response.spans[name] = _spans(decision)
            highest = float(sigmoid(decision.logits).max(initial=0))
            response.answers[name] = NoulAnswer(highest, input_coverage=coverage)
        elif decision.kind == "set":
            labels = dict(zip(decision.names, decision.probabilities.tolist(), strict=True))
            response.sets[name] = Selection(list(decision.outcome.picked), labels, coverage)
            response.answers |= {
                f"{name}.{n}": NoulAnswer(p, input_coverage=coverage) for n, p in labels.items()
            }
        else:
            response.answers[name] = _answer(decision, list(question.criteria or ()))
            response.answers[name].input_coverage = coverage
    written: Json = msgspec.to_builtins(response)
    return written


def _answer(decision: OptionDecision, levels: Sequence[object]) -> NoulAnswer | ChoiceAnswer | ScoreAnswer:
    values, listed = decision.probabilities, decision.probabilities.tolist()
    if decision.kind == "noul":
        return NoulAnswer(listed[1])
    if decision.kind == "choice":
        by_name = dict(zip(decision.names, listed, strict=True))
        return ChoiceAnswer(decision.names[values.argmax()], confidence_over_chance(values), by_name)
    keys = list(map(str, range(len(listed))))
    return ScoreAnswer(
        expectation(range(len(listed)), listed),
        confidence_near_mode(values),
        dict(zip(keys, levels, strict=True)),
        dict(zip(keys, listed, strict=True)),
    )


def _spans(decision: SpanDecision) -> list[Span]:
    assert decision.decoder
    names, origins = list(decision.decoder.inputs), [start for start, _ in decision.decoder.inputs.values()]
    spans = []
    for span, probability in zip(decision.spans, decision.span_probabilities, strict=True):
        index = bisect_right(origins, span.start) - 1
        start, end = span.start - origins[index], span.end - origins[index]
        spans.append(
            Span(span.label, start, end, decision.text[span.start : span.end], probability, names[index])
        )
    return spans
