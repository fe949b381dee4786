"""A loaded classifier."""

from s1rt.runtime.api.refusals import invalid
from s1rt.runtime.families.classifier.config import LABELS
from s1rt.runtime.families.classifier.planner import ClassifierPlanner
from s1rt.runtime.files.text import Json
from s1rt.runtime.model import Labels, Model


class ClassifierModel(Model[ClassifierPlanner]):
    """A loaded classifier, tagger or NLI model. Its methods raise `RequestError` for what it cannot do."""

    @property
    def presets(self) -> list[str]:
        """The names of the ready-made questions, each of which is asked as `{"preset": NAME}`."""
        return list(self.planner.presets)

    def _redaction_question(self, labels: Labels | None) -> tuple[str, Json]:
        if self.planner.config.task != "tokens":
            raise invalid((), "this model classifies whole texts, so it cannot redact; use an entity tagger")
        return LABELS, {"preset": LABELS, "criteria": labels, "x_split_words": True}

    def _screening_question(self, question: str) -> Json:
        if self.planner.config.task == "tokens":
            raise invalid((), "this model tags words, so it cannot screen; use a text classifier")
        return {"instructions" if self.planner.config.task == "nli" else "preset": question}
