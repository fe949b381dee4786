"""The model object that `s1rt.load` returns."""

from collections.abc import Mapping
from concurrent.futures import Future
from functools import cached_property
from typing import Generic, Self, TypeVar, cast

from numpy.typing import ArrayLike

from s1rt.runtime.bundle.identity import model_digest
from s1rt.runtime.bundle.precision import Precision
from s1rt.runtime.execution.scheduler import Counters, Scheduler
from s1rt.runtime.execution.steps import Steps, awaitable, blocking
from s1rt.runtime.files.digests import digest_of
from s1rt.runtime.files.text import Json
from s1rt.runtime.hidden_states import tree_from_token_ids
from s1rt.runtime.plan import Plan, Planner
from s1rt.runtime.requests.types import Questions, Request, Response, Untyped
from s1rt.scoring.arrays import Floats

P = TypeVar("P", bound=Planner, covariant=True)


class Model(Generic[P]):
    """A loaded model, safe to call from many threads. Close it, or use `with`, to release the device.

    Each method that runs the model has a form that ends in `_async`. Cancelling that drops the request.
    """

    def __init__(self, planner: P, scheduler: Scheduler) -> None:
        self.planner = planner
        self._scheduler = scheduler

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
    hidden_states_async = awaitable(hidden_states)

    def close(self) -> None:
        """Finish the queued requests and release the backend. Safe to call twice."""
        self._scheduler.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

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
