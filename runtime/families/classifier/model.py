"""A loaded classifier, in Python and over HTTP."""

from collections.abc import Callable, Sequence

from s1rt.runtime.api import guard
from s1rt.runtime.api.redaction import Redaction
from s1rt.runtime.api.request import Request
from s1rt.runtime.api.response import Response
from s1rt.runtime.execution.steps import Steps, awaitable, blocking
from s1rt.runtime.families.api import ALIAS, Schemas
from s1rt.runtime.families.classifier.config import LABELS
from s1rt.runtime.families.classifier.planner import ClassifierPlanner
from s1rt.runtime.families.classifier.samples import samples
from s1rt.runtime.families.fastapi_dialect import Error, FastApiDialect
from s1rt.runtime.files.text import Json
from s1rt.runtime.model import Model
from s1rt.runtime.plan import Plan
from s1rt.runtime.requests.refusals import invalid
from s1rt.runtime.requests.types import Span


class ClassifierModel(Model[ClassifierPlanner]):
    """A loaded classifier, tagger or NLI model. Its methods raise `RequestError` for what it cannot do."""

    @property
    def presets(self) -> list[str]:
        """The names of the ready-made questions, each of which is asked as `{"preset": NAME}`."""
        return list(self.planner.presets)

    @blocking
    def redact(
        self,
        text: str,
        threshold: float | None = None,
        labels: Sequence[str] | None = None,
        placeholder: str | Callable[[Span], str] = "[{label}]",
    ) -> Steps[Redaction]:
        """Replace a tagger's entities in a text of any length, or only those that have some `labels`.

        A `threshold` below 0.5 removes more. `placeholder` is a string, or a function of the span.
        """
        if self.planner.config.task != "tokens":
            raise invalid((), "this model classifies whole texts, so it cannot redact; use an entity tagger")
        question = {"preset": LABELS, "criteria": labels, "threshold": threshold, "x_split_words": True}
        return (yield from guard.redact(self.planner, text, LABELS, question, placeholder))

    @blocking
    def screen(self, text: str, question: str, *, window: int = 512) -> Steps[float]:
        """Return the highest probability of yes in any `window` tokens of a text. They overlap by a quarter.

        `question` is one of a classifier's labels, or a statement for an NLI model to judge.
        """
        config = self.planner.config
        if config.task == "tokens":
            raise invalid((), "this model tags words, so it cannot screen; use a text classifier")
        asked: Json = {"instructions": question} if config.task == "nli" else {"preset": question}
        asked |= {"type": "noul", "overflow": "window", "x_window_tokens": window}
        return (yield from guard.screen(self.planner, text, asked))

    redact_async = awaitable(redact)
    screen_async = awaitable(screen)


class ClassifierApi(FastApiDialect[ClassifierPlanner]):
    @property
    def schemas(self) -> Schemas:
        example = next(iter(samples("fast", self.planner).values()))
        return Schemas(Request, Response, Error, example | {"model": self.name})

    def plan(self, raw: bytes) -> Plan:
        body = self.parse(raw)
        if body.get("model") not in (None, ALIAS, self.name):
            raise self.unknown_model([self.name])
        return self.planner.plan(body)
