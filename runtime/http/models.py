"""The models that a server holds: their names, which one a request means, and their replacement."""

import asyncio
import contextlib
import logging
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from s1rt.runtime.api.refusals import parse_body
from s1rt.runtime.errors import RequestError, S1rtError
from s1rt.runtime.execution.scheduler import Counters
from s1rt.runtime.families.api import ALIAS, Api
from s1rt.runtime.families.registry import family_named
from s1rt.runtime.files.text import Json, valid_unicode
from s1rt.runtime.model import Model
from s1rt.runtime.plan import Planner

_log = logging.getLogger("s1rt")


@dataclass(frozen=True, eq=False)
class Served:
    api: Api[Planner]
    model: Model[Planner]

    @property
    def name(self) -> str:
        return self.api.name


@dataclass(frozen=True)
class Reload:
    """The latest reload. After one that failed, the old models still serve."""

    number: int
    """From 1, since the server started."""
    outcome: Literal["running", "done", "failed"]
    date: str
    reason: str = ""


class ServedModels:
    """It exists before its models have loaded, and their names stay the same when they are replaced."""

    def __init__(self, apis: Sequence[Api[Planner]], max_tokens: int | None) -> None:
        self.apis = tuple(apis)
        self.names = tuple(api.name for api in apis)
        _check_names(self.names)
        self.served: tuple[Served, ...] = ()
        self.reloads: Counter[str] = Counter(done=0, failed=0)
        self.last_reload: Reload | None = None
        self._max_tokens = max_tokens
        self._leases: Counter[tuple[Served, ...]] = Counter()
        self._retiring: tuple[Served, ...] = ()
        self._retired_work = dict.fromkeys(self.names, Counters())
        self._changed = threading.Condition()
        self._loaded: Future[None] = Future()
        self._loaded.set_running_or_notify_cancel()  # so that no waiting request can cancel it for the rest

    @property
    def state(self) -> Literal["loading", "ready", "failed"]:
        if not self._loaded.done():
            return "loading"
        return "ready" if self.served and all(each.model.healthy for each in self.served) else "failed"

    def start(self, models: Sequence[Model[Planner]]) -> None:
        """Hand over a model for each name, or none if they did not load."""
        if models:
            self._serve(models)
        self._loaded.set_result(None)

    def replace(self, models: Sequence[Model[Planner]]) -> None:
        """Send new requests to these models. Then wait for the old ones' requests, and close the old ones."""
        with self._changed:
            old = self.served
            self._serve(models)
            self._retiring = old
            self._changed.wait_for(lambda: not self._leases[old])
            self._leases.pop(old, None)
        for each in old:
            each.model.close()
        with self._changed:
            self._retiring = ()
            for each in old:
                self._retired_work[each.name] += each.model.counters

    def note_reload(self, outcome: Literal["running", "done", "failed"], reason: str = "") -> None:
        date = datetime.now(UTC).isoformat(timespec="seconds")
        self.last_reload = Reload(self.reloads.total() + 1, outcome, date, valid_unicode(reason))
        if outcome != "running":
            self.reloads[outcome] += 1

    async def wait_until_loaded(self) -> None:
        if not self._loaded.done():
            await asyncio.wrap_future(self._loaded)

    @contextlib.contextmanager
    def lease(self) -> Iterator[tuple[Served, ...]]:
        """Yield the current models, and keep them open. One version plans, runs and scores a request."""
        with self._changed:
            if not (served := self.served):
                raise not_running()
            self._leases[served] += 1
        try:
            yield served
        finally:
            with self._changed:
                self._leases[served] -= 1
                self._changed.notify_all()

    def work_done(self, name: str) -> Counters:
        """Add up the work of every version that has been served under a name."""
        with self._changed:
            return sum((model.counters for model in self._versions(name)), self._retired_work[name])

    def queued(self, name: str) -> int:
        with self._changed:
            return sum(model.queued for model in self._versions(name))

    def _versions(self, name: str) -> list[Model[Planner]]:
        return [each.model for each in (*self.served, *self._retiring) if each.name == name]

    def _serve(self, models: Sequence[Model[Planner]]) -> None:
        served = []
        for name, model in zip(self.names, models, strict=True):
            api = family_named(model.family).make_api(model.planner, name)
            api.max_tokens = self._max_tokens
            served.append(Served(api, model))
            _log.info(
                "Serving %s on %s in %s, digest %s.", name, model.backend, model.precision, model.digest
            )
        self.served, self.apis = tuple(served), tuple(each.api for each in served)


def route(served: Sequence[Served], raw: bytes) -> tuple[Served, Json]:
    """Parse a body, and find the model that it names."""
    if len(served) == 1:
        return served[0], served[0].api.parse(raw)
    body = parse_body(raw)
    for each in served:
        if body.get("model") in (each.name, ALIAS):
            return each, each.api.parse(raw, body)
    raise served[0].api.unknown_model([each.name for each in served])


def not_running() -> RequestError:
    return RequestError(503, "The model is not running. The server's log and /health say why.")


def _check_names(names: Sequence[str]) -> None:
    if not names:
        raise S1rtError("There is no model to serve. Give at least one.")
    if not all(name.strip() for name in names):
        raise S1rtError("A served name is blank. Give one, or leave it out for the model's own.")
    [(name, count)] = Counter(names).most_common(1)
    if count > 1:
        raise S1rtError(
            f"{count} models are named {name!r}, so requests could not tell "
            "them apart. Give --name once for each bundle, in their order."
        )
    if ALIAS in names[1:]:
        raise S1rtError(f"{ALIAS} always means the first model. Put that one first, or give it another name.")
