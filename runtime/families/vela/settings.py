"""Names the temperature and the threshold behind each of Vela's decisions, and writes new ones.

A temperature is named after its task, and a threshold by its key in `calibration.json`. The broad head has
one of each, and the rules for PII count as one threshold.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from s1rt.runtime.families.contract import FittedSettings
from s1rt.runtime.families.vela.answers import OptionAnswer, OptionScorer, SpanAnswer, SpanScorer
from s1rt.runtime.families.vela.config import CALIBRATION, read_calibration
from s1rt.runtime.families.vela.layout import RequestLayout
from s1rt.runtime.families.vela.reported_spans import ranges_of, reported_spans
from s1rt.runtime.files.text import Json, read_settings
from s1rt.runtime.plan import Decision, MarkedSpan, OptionDecision, Scaling, SpanDecision, SpanDecoder
from s1rt.scoring.arrays import Doubles, Floats
from s1rt.scoring.probabilities import rescaled, sigmoid, softmax
from s1rt.scoring.vela.calibration import Calibration, NoulCalibration
from s1rt.scoring.vela.spans import decode_spans

_BROAD, _PII = "broad", "pii"


def decisions_of(
    layout: RequestLayout, logits: Sequence[Floats], noul: NoulCalibration | None
) -> list[Decision]:
    """Make each question's decision, with what governs it. `noul` is the noul calibration, if that is on."""
    decisions: list[Decision] = []
    for scorer, answer in zip(layout.scorers, layout.answers(logits), strict=True):
        if isinstance(answer, SpanAnswer):
            decisions.append(_span_decision(answer))
        else:
            assert isinstance(scorer, OptionScorer)
            decisions.append(_option_decision(answer, scorer.temperature, noul))
    return decisions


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
        setting = _BROAD
    else:
        setting = _PII if route.threshold.rule.startswith("pii:") else f"span:{question.calibrated_as}"
    temperature = _BROAD if route.head == "broad" else "span"
    inputs = ranges_of(scorer)
    return replace(
        answer.decision(),
        scaling=Scaling(temperature, route.temperature, answer.logits * route.temperature, sigmoid),
        threshold_setting=setting,
        tokens=route.target_tokens if setting == _PII else 0,
        decoder=SpanDecoder(tuple(question.entries), scorer.words.ranges, inputs, partial(_decode, scorer)),
    )


def _decode(scorer: SpanScorer, probabilities: Doubles, threshold: float) -> tuple[MarkedSpan, ...]:
    words, names = scorer.words, list(scorer.question.entries)
    spans = decode_spans(words.text, words.ranges, words.units, probabilities, threshold)
    spans = reported_spans(scorer, spans, probabilities, threshold)
    return tuple(MarkedSpan(span.start, span.end, names[span.label]) for span in spans)


def write_settings(folder: Path, settings: FittedSettings) -> None:
    """Edit `calibration.json`, in the form that the published runtime reads.

    A threshold that gets no new value moves with its temperature, so that it selects what it did before.
    """
    old, blocks = read_calibration(folder), read_settings(folder / CALIBRATION, Json)
    for name, temperature in settings.temperatures.items():
        if name == _BROAD:
            assert old.broad_head
            threshold = rescaled(old.broad_head.threshold, old.broad_head.temperature / temperature)
            blocks["broad_head"] |= {"temperature": temperature, "threshold": threshold}
        else:
            blocks["temperature"] = (blocks.get("temperature") or {}) | {name: temperature}
            _move_thresholds(blocks, old, name, getattr(old.temperature, name) / temperature)
    for name, threshold in settings.thresholds.items():
        if name == _BROAD:
            blocks["broad_head"]["threshold"] = threshold
        elif name == _PII and name in settings.lengths:
            _move_pii_threshold(blocks, threshold, *settings.lengths[name])
        elif name == _PII:  # verify replays stored records, of which some name no lengths
            blocks["pii_length_rule"] = {"anchors": [{"n_tokens": 1, "threshold": threshold}]}
            blocks.pop("pii_sparse_gate", None)
        else:
            blocks["thresholds"][name] = threshold
    (folder / CALIBRATION).write_text(json.dumps(blocks, indent=2) + "\n", "ascii")


def _move_pii_threshold(blocks: Json, threshold: float, shortest: int, longest: int) -> None:
    """Give texts of these lengths a threshold. Those under half or over twice as long keep theirs."""
    old = msgspec.convert(blocks, Calibration)
    if rule := old.pii_length_rule:
        anchors: dict[float, float] = {
            edge: rule.threshold(edge) for edge in (shortest // 2 or 1, 2 * longest)
        }
        anchors |= {anchor.n_tokens: anchor.threshold for anchor in rule.anchors}
        anchors |= {n: threshold for n in (*anchors, shortest, longest) if shortest <= n <= longest}
        blocks["pii_length_rule"]["anchors"] = [
            {"n_tokens": n, "threshold": anchors[n]} for n in sorted(anchors)
        ]
    else:
        buckets = blocks["pii_buckets"]
        before = [each | {"max_tokens": min(each["max_tokens"], shortest - 1)} for each in buckets]
        fitted = {"name": "fitted", "max_tokens": longest, "threshold": threshold}
        blocks["pii_buckets"] = [*before, fitted, *buckets]  # the first that holds a text counts
    if sparse := old.pii_sparse_gate:
        blocks["pii_sparse_gate"]["x_off_for_tokens"] = [*sparse.x_off_for_tokens, (shortest, longest)]


def _move_thresholds(blocks: Json, old: Calibration, task: str, factor: float) -> None:
    def move(holder: Json, key: str, value: float) -> None:
        holder[key] = rescaled(value, factor)

    for key, value in old.thresholds.items():
        if key.startswith(f"{task}:"):
            move(blocks["thresholds"], key, value)
    if task != "span":
        return
    if rule := old.pii_length_rule:
        for holder, anchor in zip(blocks["pii_length_rule"]["anchors"], rule.anchors, strict=True):
            move(holder, "threshold", anchor.threshold)
    for index, bucket in enumerate(old.pii_buckets):
        move(blocks["pii_buckets"][index], "threshold", bucket.threshold)
    if sparse := old.pii_sparse_gate:
        move(blocks["pii_sparse_gate"], "t_sparse", sparse.t_sparse)
        move(blocks["pii_sparse_gate"], "probe_threshold", sparse.probe_threshold)
