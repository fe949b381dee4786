"""Chooses the head that answers a span question, and the temperature and threshold that go with it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from s1rt.runtime.api.refusals import invalid
from s1rt.runtime.api.types import Head
from s1rt.runtime.families.vela.request import VelaQuestion, uncalibrated
from s1rt.scoring.vela.calibration import Calibration, SpanThreshold, UncalibratedError

_PII_TYPES = frozenset(
    {
        "AGE",
        "CREDIT_CARD",
        "DATE_TIME",
        "DOMAIN_NAME",
        "EMAIL_ADDRESS",
        "GPE",
        "IBAN_CODE",
        "IP_ADDRESS",
        "NRP",
        "ORGANIZATION",
        "PERSON",
        "PHONE_NUMBER",
        "STREET_ADDRESS",
        "TITLE",
        "US_DRIVER_LICENSE",
        "US_SSN",
        "ZIP_CODE",
    }
)
_UNSUPPORTED = "unsupported"
_ALIASES = frozenset(
    {
        _UNSUPPORTED,
        "unsupportedclaim",
        "unsupportedspan",
        "notsupported",
        "hallucinated",
        "hallucination",
        "hallucinatedspan",
        "fabricated",
        "fabrication",
    }
)
"""Labels that mean the trained hallucination label, in lower case and without separators."""
_SEPARATORS = re.compile(r"[\s_-]+")


@dataclass(frozen=True)
class Route:
    head: Head
    reason: str
    entries: Mapping[str, str | None]
    """What the model is shown: the question's entries, or the trained label in place of an alias."""
    temperature: float
    threshold: SpanThreshold
    target_tokens: int


class Routing:
    def __init__(self, calibration: Calibration, has_broad_weights: bool) -> None:
        self._calibration = calibration
        self._broad = calibration.broad_head if has_broad_weights else None
        halu_labels = calibration.halu_schema.labels if calibration.halu_schema else {}
        listed = calibration.broad_head.router_label_sets if calibration.broad_head else None
        self._router_label_sets = listed or (calibration.pii_types, frozenset(halu_labels))
        self._trained_label = {
            _UNSUPPORTED: halu_labels.get(_UNSUPPORTED, "a claim not supported by the context")
        }

    @property
    def has_broad_head(self) -> bool:
        return self._broad is not None

    def route(self, question: VelaQuestion, target_tokens: int) -> Route:
        head, reason = self._choose_head(question)
        entries = question.entries
        given = None if question.threshold is None else SpanThreshold(question.threshold, "given")
        if head == "broad":
            if self._broad is None:
                raise invalid((*question.location, "head"), "this model has no broad head; leave head out")
            threshold = given or SpanThreshold(self._broad.threshold, "broad")
            return Route(head, reason, entries, self._broad.temperature, threshold, target_tokens)
        if is_hallucination_label(entries) and _UNSUPPORTED not in entries:
            entries = self._trained_label
        try:
            threshold = given or self._calibration.router_threshold(
                question.calibrated_as, entries, target_tokens
            )
        except UncalibratedError as missing:
            raise uncalibrated(question.location, missing) from missing
        return Route(head, reason, entries, self._calibration.temperature.span, threshold, target_tokens)

    def _choose_head(self, question: VelaQuestion) -> tuple[Head, str]:
        if question.head:
            return question.head, "override"
        if question.calibrated_as in ("pii", "halu", "toxic"):
            return "router", "id"
        names = frozenset(question.entries)
        if names in self._router_label_sets:
            return "router", "label_set"
        if names <= _PII_TYPES:
            return "router", "pii_subset"
        if is_hallucination_label(question.entries):
            return "router", "halu_alias"
        return ("broad", "default") if self._broad else ("router", "broad_unavailable")


def is_hallucination_label(entries: Mapping[str, object]) -> bool:
    return len(entries) == 1 and _SEPARATORS.sub("", next(iter(entries))).lower() in _ALIASES
