"""A loaded Vela 2.0 model, with the methods of the published runtime and those of a guardrail."""

import warnings
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any, TypedDict, TypeVar, cast

from s1rt.runtime.api.refusals import invalid, require_json
from s1rt.runtime.api.types import Span
from s1rt.runtime.execution.steps import CALLER_LEVEL, Steps, awaitable, blocking
from s1rt.runtime.families.vela.config import ENTITIES_QUESTION
from s1rt.runtime.families.vela.planner import VelaPlanner
from s1rt.runtime.families.vela.predict import GENERIC, PREDICT, PredictForm, read_request, write_result
from s1rt.runtime.families.vela.request import canonical_text
from s1rt.runtime.files.text import Json
from s1rt.runtime.model import Labels, Model


class Entities(TypedDict):
    entities: dict[str, list[Any]]
    """Texts, or with either flag objects of `text`, `start`, `end` and `confidence`."""


class Hallucinations(TypedDict):
    hallucinated: bool
    spans: list[Span]
    threshold: float


class Relevance(TypedDict):
    score: float
    label: str
    probabilities: dict[str, float]


class Score(TypedDict):
    id: str
    type: str
    answer: str
    probabilities: dict[str, float]
    expected_index: float
    score: float


T = TypeVar("T")


class VelaModel(Model[VelaPlanner]):
    """A loaded Vela model. Every method raises `RequestError` for arguments that it cannot use."""

    @property
    def presets(self) -> list[str]:
        """The names of the ready-made questions, each of which is asked as `{"preset": NAME}`."""
        return list(self.planner.presets)

    @blocking
    def predict(self, req: Json | Sequence[Json]) -> Steps[Any]:
        """Answer a request of `parts` and `questions`, or a list of them in shared passes.

        Each part has a `type` and a `text`. Each question has an `id`, a `type`, a `text`, a `target_part`,
        and `options` or `labels`. A result has `answers` and `meta`.
        """
        return (yield from self._predict(req, PREDICT))

    @blocking
    def predict_generic(self, rows: Json | Sequence[Json]) -> Steps[Any]:
        """Answer as `predict` does, for rows whose parts have a `role` and whose questions have an `over`."""
        return (yield from self._predict(rows, GENERIC))

    @blocking
    def classify_text(
        self,
        text: str,
        labels: Labels | Mapping[str, Labels | Json],
        multi_label: bool = False,
        threshold: float | None = None,
        include_confidence: bool = False,
        question: str | None = None,
        abstain: bool = True,
        context: str | None = None,
    ) -> Steps[Json]:
        """Choose the label, or with `multi_label` the labels, for one task or for several named tasks.

        `labels` are names, names with descriptions, or such labels by task. With `multi_label`, those above
        `threshold` are chosen. `include_confidence` gives each with its probability. `question` replaces the
        default wording, `abstain` shows the model an option for "none", and `context` is a further text.
        """
        require_json(labels, ("labels",))
        named = isinstance(labels, dict) and not all(
            isinstance(value, str | None) for value in labels.values()
        )
        tasks: Json = labels if named and isinstance(labels, dict) else {"label": {"labels": labels}}
        questions = []
        for task, given in zip(map(canonical_text, tasks), tasks.values(), strict=True):
            spec = given if isinstance(given, dict) and "labels" in given else {"labels": given}
            several = spec.get("multi_label", multi_label)
            subject = f"{task} labels" if named else "labels"
            default = (
                f"Which {subject} apply to this text?" if several else f"Which {task} applies to this text?"
            )
            questions.append(
                {
                    "id": task,
                    "type": "set" if several else "choice",
                    "text": spec.get("question") or question or default,
                    "labels": spec["labels"],
                    "threshold": spec.get("cls_threshold", threshold),
                    "abstain": abstain,
                }
            )
        answers = yield from self._ask(_parts(text, context), *questions)
        return {answer["id"]: _classification(answer, include_confidence) for answer in answers}

    @blocking
    def extract_entities(
        self,
        text: str,
        labels: Labels,
        threshold: float | None = None,
        include_confidence: bool = False,
        include_spans: bool = False,
        question: str | None = None,
        head: str | None = None,
    ) -> Steps[Entities]:
        """Find the spans of each label. PII types without descriptions are asked in the trained wording.

        `threshold` replaces the model's own, `question` the default wording, and `head` its choice between
        "router" and "broad". With `include_confidence` or `include_spans`, each entity comes with its offsets
        and probability.
        """
        labels = _described(labels)
        if (pii := self.planner.calibration.pii_schema) and self._are_pii(labels):
            name, default, described = "pii", pii.text, {label: pii.labels[label] for label in labels}
        else:
            name, default = "entities", ENTITIES_QUESTION
            described = {label: description or "" for label, description in labels.items()}
        asked = {"id": name, "type": "span", "text": question or default, "labels": described}
        (answer,) = yield from self._ask({"user": text}, asked | {"threshold": threshold, "head": head})
        entities: dict[str, list[object]] = {label: [] for label in labels}
        for span in answer["spans"]:
            detailed = {key: span[key] for key in ("text", "start", "end")} | {
                "confidence": span["probability"]
            }
            entities[span["label"]].append(detailed if include_confidence or include_spans else span["text"])
        return {"entities": entities}

    @blocking
    def detect_hallucination(
        self, context: str, answer: str, question: str | None = None, threshold: float | None = None
    ) -> Steps[Hallucinations]:
        """Find the spans of `answer` that `context` does not support. `question` is what the user asked.

        A word is unsupported if its probability is above `threshold`, by default the model's own.
        """
        schema = _required(self.planner.calibration.halu_schema, "halu_schema")
        if not isinstance(question, str | None):
            raise invalid(("question",), "question must be a string")
        if question and isinstance(context, str):
            context = f"User request: {canonical_text(question)}\n\n{canonical_text(context)}"
        asked = {"id": "halu", "type": "span", "text": schema.text, "labels": schema.labels}
        parts = {"context": context, "answer": answer}
        (found,) = yield from self._ask(parts, asked | {"target_part": "answer", "threshold": threshold})
        return {
            "hallucinated": bool(found["spans"]),
            "spans": found["spans"],
            "threshold": found["threshold"],
        }

    @blocking
    def score_relevance(self, query: str, document: str) -> Steps[Relevance]:
        """Score how well `document` answers `query`."""
        schema = _required(self.planner.calibration.relevance_schema, "relevance_schema")
        parts = {"user": query, "context": document}
        asked = {"id": "relevance", "type": "score", "text": schema.text, "levels": schema.levels}
        (answer,) = yield from self._ask(parts, asked | {"values": schema.values, "target_part": list(parts)})
        return {"score": answer["score"], "label": answer["answer"], "probabilities": answer["probabilities"]}

    @blocking
    def score(
        self,
        text: str,
        question: str,
        levels: Labels,
        context: str | None = None,
        values: Sequence[float] | Mapping[str, float] | None = None,
        target_part: str | Sequence[str] = "user",
    ) -> Steps[Score]:
        """Place a text on ordered levels.

        `levels` are names, or names with descriptions, lowest first. `values` say what each is worth; by
        default they run evenly from 0 to 1. `target_part` is "user" for `text`, "context", or both.
        """
        asked: Json = {"id": "score", "type": "score", "text": question, "levels": levels}
        asked |= {"values": values, "target_part": target_part}
        (answer,) = yield from self._ask(_parts(text, context), asked)
        return cast(Score, answer)

    predict_async = awaitable(predict)
    predict_generic_async = awaitable(predict_generic)
    classify_text_async = awaitable(classify_text)
    extract_entities_async = awaitable(extract_entities)
    detect_hallucination_async = awaitable(detect_hallucination)
    score_relevance_async = awaitable(score_relevance)
    score_async = awaitable(score)

    def _redaction_question(self, labels: Labels | None) -> tuple[str, Json]:
        if labels is None:
            labels = list(_required(self.planner.calibration.pii_schema, "pii_schema", "give labels").labels)
        described = _described(labels)
        if self._are_pii(described):
            return "pii", {"preset": "pii", "criteria": list(described)}
        return "entities", {"type": "span", "instructions": ENTITIES_QUESTION, "criteria": described}

    def _calibration_overrides(self) -> Json:
        own, applied = self.planner.calibration.noul_calibration, self.planner.noul_calibration is not None
        return {} if applied == bool(own and own.default) else {"noul_calibration": applied}

    def _are_pii(self, labels: Mapping[str, str | None]) -> bool:
        """Tell whether these are trained PII labels, with no descriptions of the caller's own."""
        pii = self.planner.calibration.pii_schema
        return pii is not None and not any(labels.values()) and labels.keys() <= pii.labels.keys()

    def _ask(self, parts: Mapping[str, str], *questions: Json) -> Steps[list[Json]]:
        listed = [{"type": role, "text": text} for role, text in parts.items()]
        result = yield from self._predict({"parts": listed, "questions": questions}, PREDICT)
        if lost := result["meta"].get("x_truncated"):  # these methods' results have no place to say so
            warnings.warn(
                f'As overflow is "truncate", tokens were cut to fit the window: {lost}.',
                stacklevel=CALLER_LEVEL + 1,
            )
        answers: list[Json] = result["answers"]
        return answers

    def _predict(self, given: object, form: PredictForm) -> Steps[Any]:
        """Answer one request with its result, or a list of them with a list."""
        requests = given if isinstance(given, (list, tuple)) else [given]
        planner = self.planner
        layouts = [
            planner.lay_out(read_request(each, form, planner.overflow, planner.legacy)) for each in requests
        ]
        logits = iter((yield [tree for layout in layouts for tree in layout.trees]))
        results = [write_result(layout, list(islice(logits, len(layout.blocks)))) for layout in layouts]
        return results if requests is given else results[0]


def _described(labels: Labels) -> dict[str, str | None]:
    require_json(labels, ("labels",))
    if isinstance(labels, (list, tuple)) and all(isinstance(name, str) for name in labels):
        labels = dict.fromkeys(labels)
    if not isinstance(labels, dict) or not labels:
        raise invalid(("labels",), "labels must be a list of names, or a map of names to descriptions")
    return labels


def _parts(text: str, context: str | None) -> dict[str, str]:
    return {"user": text, "context": context} if context else {"user": text}


def _classification(answer: Json, include_confidence: bool) -> object:
    def shown(name: str) -> object:
        return {"label": name, "confidence": answer["probabilities"][name]} if include_confidence else name

    return [shown(name) for name in answer["answer"]] if answer["type"] == "set" else shown(answer["answer"])


def _required(schema: T | None, key: str, remedy: str = "put the question to predict") -> T:
    if schema is None:
        raise invalid((), f"this model's calibration has no {key}; {remedy} instead")
    return schema
