"""A loaded Decider model, with the methods of the publisher's package, and its HTTP API."""

import json
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from inspect import unwrap
from itertools import islice
from typing import TypeAlias, TypedDict, Unpack

from s1rt.runtime.api.json_checks import MAX_DEPTH, MAX_VALUES
from s1rt.runtime.api.refusals import invalid
from s1rt.runtime.api.types import Questions, Response
from s1rt.runtime.errors import S1rtError
from s1rt.runtime.execution.steps import CALLER_LEVEL, Steps, awaitable, blocking
from s1rt.runtime.families.api import Api
from s1rt.runtime.families.decider.planner import DeciderPlanner
from s1rt.runtime.families.decider.request import read_plain
from s1rt.runtime.files.text import Json
from s1rt.runtime.model import Model
from s1rt.runtime.plan import OptionDecision, Plan, require_finite

_CUT_TOKENS = 1536
"""Where the publisher's `decide` cuts a context. Unless cuts are allowed, all of it is read."""


class PlainQuestion(TypedDict):
    question: str
    options: Sequence[str]


class PlainAnswer(TypedDict):
    choice: str | None
    """None if the model was loaded with an `abstain_below` that no option reaches."""
    confidence: float
    """The highest probability."""
    probs: dict[str, float]
    probs_list: list[float]


class CallOptions(TypedDict, total=False):
    """The options of `s1rt.load` that one call of `system_one` may replace."""

    independent: bool
    isolated: bool | None
    max_state_tokens: int


PlainRequest: TypeAlias = tuple[str, Sequence[PlainQuestion]]
"""A context, and the questions about it."""


class DeciderModel(Model[DeciderPlanner]):
    """A loaded Decider model. Every method raises `RequestError` for a request that it cannot use."""

    @blocking
    def system_one(
        self, state: object, questions: Questions, model: str | None = None, **options: Unpack[CallOptions]
    ) -> Steps[Response]:
        """Answer named questions about a state. A question is a dict or a `typesafe_sdk` object.

        `model` has no effect. The `options` `independent`, `isolated` and `max_state_tokens` replace those of
        `load` for this call.
        """
        if unknown := options.keys() - CallOptions.__optional_keys__:
            raise TypeError(f"system_one() got an unexpected keyword argument {min(unknown)!r}")
        adjusted = Model(self.planner.with_options(**options), self.scheduler)
        steps: Steps[Response] = unwrap(Model.system_one)(
            adjusted, _with_text_keys(state), _with_text_keys(questions), model
        )
        return (yield from steps)

    @blocking
    def decide(
        self, context: str, questions: Sequence[PlainQuestion], max_ctx_tokens: int | None = None
    ) -> Steps[list[PlainAnswer]]:
        """Choose an option for each question. They share one prompt, so each sees those before it.

        Each has a "question" and a list of "options". `max_ctx_tokens` replaces `max_state_tokens`.
        """
        (answers,) = yield from self._decide([(context, questions)], max_ctx_tokens)
        return answers

    @blocking
    def decide_batch(
        self, requests: Sequence[PlainRequest], max_ctx_tokens: int | None = None
    ) -> Steps[list[list[PlainAnswer]]]:
        """Answer as `decide` does, for `requests` of (context, questions), in shared passes."""
        if not isinstance(requests, list | tuple) or not all(
            isinstance(pair, list | tuple) and len(pair) == 2 for pair in requests
        ):
            raise invalid((), "requests must be a list of (context, questions)")
        return (yield from self._decide(requests, max_ctx_tokens))

    system_one_async = awaitable(system_one)  # type: ignore[arg-type]  # mypy 2 sees no override in it
    decide_async = awaitable(decide)
    decide_batch_async = awaitable(decide_batch)

    def _calibration_overrides(self) -> Json:
        own = self.planner.config.settings.temperatures
        applied = self.planner.options.temperatures(own)
        return {} if applied == own else {"temperatures": asdict(applied)}

    def _decide(
        self, given: Sequence[PlainRequest], max_tokens: int | None
    ) -> Steps[list[list[PlainAnswer]]]:
        if max_tokens is not None and (not isinstance(max_tokens, int) or max_tokens < 1):
            raise invalid(("max_ctx_tokens",), "max_ctx_tokens must be a whole number of at least 1")
        if max_tokens is None and self.planner.options.overflow == "truncate":
            max_tokens = _CUT_TOKENS
        planner = self.planner.with_options(max_state_tokens=max_tokens)
        requests = [read_plain(context, questions, planner.options) for context, questions in given]
        plans = [planner.plan_request(request) for request in requests if request.wordings]
        if lost := sum(plan.cuts.get("state", 0) for plan in plans):  # the results have no place to say so
            message = f'As overflow is "truncate", {lost:,} tokens were cut from the context.'
            warnings.warn(message, stacklevel=CALLER_LEVEL + 1)
        logits = yield [tree for plan in plans for tree in plan.trees]
        require_finite(logits)
        blocks = iter(logits)
        answers = []
        for plan in plans:
            own = list(islice(blocks, len(plan.scorers)))
            answers.append([self._answer(scorer(own)) for scorer in plan.scorers])
        return [answers.pop(0) if request.wordings else [] for request in requests]

    def _answer(self, decision: OptionDecision) -> PlainAnswer:
        best, values = int(decision.probabilities.argmax()), decision.probabilities.tolist()
        return {
            "choice": decision.names[best] if values[best] >= self.planner.options.abstain_below else None,
            "confidence": values[best],
            "probs": dict(zip(decision.names, values, strict=True)),
            "probs_list": values,
        }


def _with_text_keys(value: object) -> object:
    """Spell keys such as 0 and True as JSON does, since the package takes those too.

    What is too deep or too large, or would lose a key, is left as it is for the planner to refuse.
    """
    remaining = MAX_VALUES

    def spelled(item: object, depth: int) -> object:
        nonlocal remaining
        if not isinstance(item, dict | list | tuple) or depth > MAX_DEPTH:
            return item
        if (remaining := remaining - len(item)) < 0:
            return item
        if not isinstance(item, dict):
            items = [spelled(each, depth + 1) for each in item]
            return items if isinstance(item, list) else tuple(items)  # only a list is shown with its indices
        fields = {
            json.dumps(key) if isinstance(key, int | float | None) else key: spelled(each, depth + 1)
            for key, each in item.items()
        }
        return fields if len(fields) == len(item) else item

    return spelled(dict(value) if isinstance(value, Mapping) else value, 0)


class DeciderApi(Api[DeciderPlanner]):
    def __init__(self, planner: DeciderPlanner, name: str | None) -> None:
        super().__init__(planner, name)
        # With these the published server changes its prompt, which a bundle cannot.
        for variable, own in (("DECIDER_LAYOUT", planner.config.layout), ("DECIDER_SCHEMA_CACHE", "0")):
            if (value := os.environ.get(variable)) and value != own:
                raise S1rtError(f"{variable} is {value!r}, but this bundle serves only {own!r}. Unset it.")

    @property
    def health(self) -> Json:
        return {"status": "ok", "model": self.name, "layout": self.planner.config.layout}

    def plan(self, body: Json) -> Plan:
        """Plan a request, whichever model it names."""
        return replace(self.planner.plan(body), model=self.name)
