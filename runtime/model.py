"""The model object that `s1rt.load` returns."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import cached_property
from typing import Generic, Self, TypeAlias, TypeVar, cast

from numpy.typing import ArrayLike

from s1rt.runtime.api import guard
from s1rt.runtime.api.guard import TextOrMessages
from s1rt.runtime.api.refusals import invalid
from s1rt.runtime.api.request import DEFAULT_WINDOW
from s1rt.runtime.api.results import Redaction, Screening
from s1rt.runtime.api.types import Questions, Request, Response, Span, Untyped
from s1rt.runtime.bundle.bundle import model_digest
from s1rt.runtime.bundle.precision import Precision
from s1rt.runtime.bundle.verdict import Verdict
from s1rt.runtime.execution.scheduler import Counters, Scheduler
from s1rt.runtime.execution.steps import Steps, awaitable, blocking
from s1rt.runtime.files.digests import digest_of
from s1rt.runtime.files.text import Json
from s1rt.runtime.hidden_states import tree_from_token_ids
from s1rt.runtime.plan import Plan, Planner
from s1rt.scoring.arrays import Floats

P = TypeVar("P", bound=Planner, covariant=True)

Labels: TypeAlias = Sequence[str] | Mapping[str, str | None]
"""Names, or names with their descriptions."""


class Model(Generic[P]):
    """A loaded model, safe to call from many threads. Close it, or use `with`, to release the device.

    Each method that runs the model has a form that ends in `_async`. Cancelling that drops the request.
    """

    def __init__(self, planner: P, scheduler: Scheduler) -> None:
        self.planner = planner
        self._scheduler = scheduler
        self.verdict: Verdict | None = None
        """What the last `s1rt verify` of its bundle concluded, if that was recorded."""

    @property
    def name(self) -> str:
        return self.planner.name

    @property
    def family(self) -> str:
        return self._scheduler.manifest.family

    @property
    def backend(self) -> str:
        """The backend in use: "tensorrt", "cuda" or "cpu"."""
        return self._scheduler.backend.name

    @property
    def precision(self) -> Precision:
        return self._scheduler.backend.precision

    @cached_property
    def digest(self) -> str:
        """The SHA-256 that identifies the weights, calibration and precision that answer."""
        own, overrides = model_digest(self._scheduler.manifest, self.precision), self._calibration_overrides()
        return digest_of(own, overrides) if overrides else own

    @property
    def hardware(self) -> str:
        return self._scheduler.backend.hardware

    @property
    def healthy(self) -> bool:
        """False once the model is closed, or has lost its device."""
        return self._scheduler.healthy

    @property
    def queued(self) -> int:
        """The requests that wait for a pass."""
        return self._scheduler.queued

    @property
    def max_queue(self) -> int:
        return self._scheduler.max_queue

    @property
    def counters(self) -> Counters:
        return self._scheduler.counters

    @property
    def scheduler(self) -> Scheduler:
        """The queue in front of the backend, for callers that plan by themselves, such as the server."""
        return self._scheduler

    @blocking
    def system_one_request(self, body: Request | Untyped) -> Steps[Response]:
        """Answer the `body` of one System One request, or raise `RequestError`."""
        return (yield from self._respond(body))

    @blocking
    def system_one(self, state: object, questions: Questions, model: str | None = None) -> Steps[Response]:
        """Answer named questions about a state. A question is a dict or a `typesafe_sdk` object.

        `state` is a text, or JSON that holds texts. `model` is the name to put in the request, by default
        this model's own.
        """
        body: Json = {"state": state, "model": self.name if model is None else model, "questions": questions}
        if isinstance(questions, Mapping):
            body["questions"] = {name: _plain(question) for name, question in questions.items()}
        return (yield from self._respond(body))

    @blocking
    def redact(
        self,
        text: TextOrMessages,
        threshold: float | None = None,
        labels: Labels | None = None,
        placeholder: str | Callable[[Span], str] = "[{label}]",
        numbered: bool = False,
    ) -> Steps[Redaction]:
        """Replace the values that the model finds in a text or a conversation. Reads all of it, or raises.

        `text` is a string, or a list of chat messages as the OpenAI and Anthropic APIs spell them.
        `labels` are names, or for Vela names with descriptions; by default, Vela's PII types or all of a
        tagger's entities. A word is removed if its probability is above `threshold`, by default the model's
        own. `placeholder` is a string, in which "{label}" stands for the span's label, or a function of the
        span. With `numbered`, each value has its own placeholder wherever it occurs, such as "[PERSON_1]",
        and the result can `restore` a reply.
        """
        name, question = self._redaction_question(labels)
        asked = question | {"threshold": threshold}
        return (yield from guard.redact(self.planner, text, name, asked, placeholder, numbered))

    @blocking
    def screen(
        self,
        text: TextOrMessages,
        question: str,
        criteria: Mapping[str, str] | None = None,
        window: int = DEFAULT_WINDOW,
    ) -> Steps[Screening]:
        """Put a yes/no question to each `window` tokens of a text, and return the highest probability of yes.

        `text` is a string or a list of chat messages. The result is a float that also says where that was.
        For a classifier, `question` is one of its labels, and for an NLI model a statement. `criteria` may
        describe "true" and "false". Windows overlap by a quarter. A blank text gives 0.
        """
        asked = {"type": "noul", "overflow": "window", "x_window_tokens": window}
        asked |= self._screening_question(question) | ({} if criteria is None else {"criteria": criteria})
        return (yield from guard.screen(self.planner, text, asked))

    def submit(self, *plans: Plan) -> Future[list[Floats]]:
        """Queue plans as one job. Its future can be cancelled, and gives all their logits in order."""
        return self._scheduler.submit([tree for plan in plans for tree in plan.trees])

    @blocking
    def hidden_states(
        self,
        token_ids: ArrayLike,
        image_features: ArrayLike | None = None,
        position_ids: ArrayLike | None = None,
    ) -> Steps[Floats]:
        """Compute the [S, hidden] states after the final norm, for `token_ids` of shape [S] or [1, S].

        `image_features` replace the embeddings of the image placeholders, in order. `position_ids` are
        [3, 1, S] or [3, S]: time, height and width.
        """
        tree = tree_from_token_ids(self._scheduler.manifest.backbone, token_ids, image_features, position_ids)
        (states,) = yield [tree]
        return states

    system_one_request_async = awaitable(system_one_request)
    system_one_async = awaitable(system_one)
    redact_async = awaitable(redact)
    screen_async = awaitable(screen)
    hidden_states_async = awaitable(hidden_states)

    def close(self) -> None:
        """Finish the queued requests and release the backend. Safe to call twice."""
        self._scheduler.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _redaction_question(self, labels: Labels | None) -> tuple[str, Json]:
        """Return the span question that `redact` asks, with its id."""
        raise invalid((), "this model finds no spans, so it cannot redact; use Vela or an entity tagger")

    def _screening_question(self, question: str) -> Json:
        """Return the fields that put a yes/no question to this model."""
        return {"instructions": question}

    def _calibration_overrides(self) -> Json:
        """Return the options that make the model calibrate its answers otherwise than its bundle says."""
        return {}

    def _respond(self, body: object) -> Steps[Response]:
        plan = self.planner.plan(body)
        return cast(Response, plan.respond((yield plan.trees)))


def _plain(question: object) -> object:
    """Turn an SDK question into a dict. It is known by its method, so that pydantic is not imported."""
    if callable(dump := getattr(question, "model_dump", None)):
        return {key: value for key, value in dump().items() if value is not None}
    return question
