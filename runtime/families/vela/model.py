"""A loaded Vela 2.0 model, with the methods of the published runtime."""

import warnings
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import TypeAlias, TypeVar, overload

from s1rt.runtime.families.vela.planner import VelaPlanner
from s1rt.runtime.families.vela.predict import GENERIC, PREDICT, Dialect, read_request, write_result
from s1rt.runtime.families.vela.refusals import invalid, require_json
from s1rt.runtime.families.vela.request import text_of
from s1rt.runtime.files.text import Json
from s1rt.runtime.model import Model

Labels: TypeAlias = Sequence[str] | Mapping[str, str | None]
"""Names, or names with their descriptions."""

T = TypeVar("T")


class VelaModel(Model[VelaPlanner]):
    """A loaded Vela model. Every method raises `RequestError` for arguments that it cannot use."""

    @overload
    def predict(self, req: Json) -> Json: ...
    @overload
    def predict(self, req: Sequence[Json]) -> list[Json]: ...
    def predict(self, req: Json | Sequence[Json]) -> Json | list[Json]:
        """Answer a request of `parts` and `questions`, or a list of them in shared passes."""
        return (
            self._predict(req, PREDICT)
            if isinstance(req, (list, tuple))
            else self._predict([req], PREDICT)[0]
        )

    @overload
    def predict_generic(self, rows: Json) -> Json: ...
    @overload
    def predict_generic(self, rows: Sequence[Json]) -> list[Json]: ...
    def predict_generic(self, rows: Json | Sequence[Json]) -> Json | list[Json]:
        """Answer as `predict` does, for rows whose parts have a `role` and whose questions have an `over`."""
        if isinstance(rows, (list, tuple)):
            return self._predict(rows, GENERIC)
        return self._predict([rows], GENERIC)[0]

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
    ) -> Json:
        """Choose the label, or with `multi_label` the labels, for one task or for several named tasks."""
        require_json(labels, ("labels",))
        named = isinstance(labels, dict) and not all(
            isinstance(value, str | None) for value in labels.values()
        )
        tasks: Json = labels if named and isinstance(labels, dict) else {"label": {"labels": labels}}
        questions = []
        for task, given in zip(map(text_of, tasks), tasks.values(), strict=True):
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
        answers = self._ask(_parts(text, context), *questions)
        return {answer["id"]: _classification(answer, include_confidence) for answer in answers}

    def extract_entities(
        self,
        text: str,
        labels: Labels,
        threshold: float | None = None,
        include_confidence: bool = False,
        include_spans: bool = False,
        question: str | None = None,
        head: str | None = None,
    ) -> Json:
        """Find the spans of each label. PII types without descriptions are asked in the trained wording."""
        require_json(labels, ("labels",))
        if isinstance(labels, (list, tuple)) and all(isinstance(name, str) for name in labels):
            labels = dict.fromkeys(labels)
        if not isinstance(labels, dict) or not labels:
            raise invalid(("labels",), "labels must be a list of names, or a map of names to descriptions")
        pii = self.planner.calibration.pii_schema
        if pii and not any(labels.values()) and labels.keys() <= pii.labels.keys():
            name, default, described = "pii", pii.text, {label: pii.labels[label] for label in labels}
        else:
            name, default = "entities", "Which spans are named entities of these types?"
            described = {label: description or "" for label, description in labels.items()}
        asked = {"id": name, "type": "span", "text": question or default, "labels": described}
        (answer,) = self._ask({"user": text}, asked | {"threshold": threshold, "head": head})
        entities: dict[str, list[object]] = {label: [] for label in labels}
        for span in answer["spans"]:
            detailed = {key: span[key] for key in ("text", "start", "end")} | {
                "confidence": span["probability"]
            }
            entities[span["label"]].append(detailed if include_confidence or include_spans else span["text"])
        return {"entities": entities}

    def detect_hallucination(
        self, context: str, answer: str, question: str | None = None, threshold: float | None = None
    ) -> Json:
        """Find the spans of `answer` that `context` does not support. `question` is what the user asked."""
        schema = _required(self.planner.calibration.halu_schema, "halu_schema")
        if not isinstance(question, str | None):
            raise invalid(("question",), "question must be a string")
        if question and isinstance(context, str):
            context = f"User request: {text_of(question)}\n\n{text_of(context)}"
        asked = {"id": "halu", "type": "span", "text": schema.text, "labels": schema.labels}
        parts = {"context": context, "answer": answer}
        (found,) = self._ask(parts, asked | {"target_part": "answer", "threshold": threshold})
        return {
            "hallucinated": bool(found["spans"]),
            "spans": found["spans"],
            "threshold": found["threshold"],
        }

    def score_relevance(self, query: str, document: str) -> Json:
        """Score how well `document` answers `query`."""
        schema = _required(self.planner.calibration.relevance_schema, "relevance_schema")
        parts = {"user": query, "context": document}
        asked = {"id": "relevance", "type": "score", "text": schema.text, "levels": schema.levels}
        (answer,) = self._ask(parts, asked | {"values": schema.values, "target_part": list(parts)})
        return {"score": answer["score"], "label": answer["answer"], "probabilities": answer["probabilities"]}

    def score(
        self,
        text: str,
        question: str,
        levels: Labels,
        context: str | None = None,
        values: Sequence[float] | Mapping[str, float] | None = None,
        target_part: str | Sequence[str] = "user",
    ) -> Json:
        """Place a text on ordered levels."""
        asked = {"id": "score", "type": "score", "text": question, "levels": levels}
        return self._ask(_parts(text, context), asked | {"values": values, "target_part": target_part})[0]

    def _ask(self, parts: Mapping[str, str], *questions: Json) -> list[Json]:
        listed = [{"type": role, "text": text} for role, text in parts.items()]
        result = self.predict({"parts": listed, "questions": questions})
        if lost := result["meta"].get("x_truncated"):  # these methods' results have no place to say so
            message = (
                f'Tokens were cut to fit the window: {lost}. Load with overflow="error" to refuse instead.'
            )
            warnings.warn(message, stacklevel=3)
        answers: list[Json] = result["answers"]
        return answers

    def _predict(self, requests: Sequence[object], dialect: Dialect) -> list[Json]:
        layouts = [self.planner.lay_out(read_request(request, dialect)) for request in requests]
        logits = iter(self._scheduler.run([tree for layout in layouts for tree in layout.trees]))
        return [write_result(layout, list(islice(logits, len(layout.blocks)))) for layout in layouts]


def _parts(text: str, context: str | None) -> dict[str, str]:
    return {"user": text, "context": context} if context else {"user": text}


def _classification(answer: Json, include_confidence: bool) -> object:
    def shown(name: str) -> object:
        return {"label": name, "confidence": answer["probabilities"][name]} if include_confidence else name

    return [shown(name) for name in answer["answer"]] if answer["type"] == "set" else shown(answer["answer"])


def _required(schema: T | None, key: str) -> T:
    if schema is None:
        raise invalid((), f"this model's calibration has no {key}; put the question to predict instead")
    return schema
