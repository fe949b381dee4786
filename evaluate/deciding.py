"""Runs rows on a model, in order, and counts those that it refuses or cuts."""

import pickle
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import islice
from typing import Generic, Self, TypeVar

import numpy as np

from s1rt.evaluate.results import Refusal, Run
from s1rt.runtime.batch.model_choice import ModelChoice
from s1rt.runtime.batch.rows import Row
from s1rt.runtime.errors import RequestError
from s1rt.runtime.model import Model
from s1rt.runtime.plan import Decision, OptionDecision, Plan, Planner, SpanDecoder
from s1rt.scoring.arrays import Array, Floats
from s1rt.scoring.outcomes import Outcome
from s1rt.scoring.probabilities import sigmoid

T = TypeVar("T")

Progress = Callable[[int, int], None]
"""Hears the rows that are done, first 0, and their total."""

_GROUP = 32
_REFUSALS_KEPT = 10


@dataclass(frozen=True, eq=False)
class DecidedRow:
    row: Row
    plan: Plan | None
    """None if the row was refused."""
    logits: Sequence[Floats] = ()
    refusal: str = ""

    @property
    def truncated(self) -> bool:
        return self.plan is not None and self.plan.truncated

    def decisions(self) -> dict[str, Decision]:
        return {each.question: each for each in self.plan.decisions(self.logits)} if self.plan else {}


def planned(row: Row, planner: Planner) -> DecidedRow:
    """Plan a row for this model, whichever one it names: traffic names the model that it was sent to."""
    request = row.request | {"model": planner.name} if isinstance(row.request, dict) else row.request
    try:
        return DecidedRow(row, replace(row, request=request).plan(planner))
    except RequestError as error:
        return DecidedRow(row, None, refusal=str(error))


def run_rows(
    choice: ModelChoice,
    rows: Iterable[Row],
    total: int,
    take: Callable[[DecidedRow], None],
    progress: Progress,
) -> Run:
    """Load a model, give `take` its answer to each row, and release it."""
    start, date = time.perf_counter(), datetime.now(UTC).isoformat(timespec="seconds")
    done = refused = truncated = 0
    refusals: list[Refusal] = []
    with choice.load(_GROUP) as model:
        loaded = time.perf_counter()
        progress(0, total)
        for answer in _answers(model, iter(rows)):
            take(answer)
            done += 1
            truncated += answer.truncated
            refused += answer.plan is None
            if answer.plan is None and len(refusals) < _REFUSALS_KEPT:
                refusals.append(Refusal(answer.row.line, answer.refusal))
            progress(done, total)
        seconds = time.perf_counter() - loaded
        return Run(
            bundle=str(choice.bundle),
            model=model.name,
            digest=model.digest,
            backend=model.backend,
            precision=model.precision,
            hardware=model.hardware,
            rows=done,
            refused=refused,
            truncated=truncated,
            refusals=tuple(refusals),
            load_seconds=loaded - start,
            seconds=seconds,
            rows_per_second=(done - refused) / seconds,
            date=date,
        )


def _answers(model: Model[Planner], rows: Iterator[Row]) -> Iterator[DecidedRow]:
    """Run one group of rows at a time, while the next is planned and the last is scored.

    A group is always packed into the same passes, so on the CPU every run gives the same digits.
    """
    group: list[DecidedRow] = []
    running = _submit(model, group)
    try:
        while (following := [planned(row, model.planner) for row in islice(rows, _GROUP)]) or group:
            finished = _finish(model, group, running)
            group, running = following, _submit(model, following)
            yield from finished
    finally:
        running.cancel()


def _submit(model: Model[Planner], group: Sequence[DecidedRow]) -> Future[list[Floats]]:
    try:
        return model.submit(*(answer.plan for answer in group if answer.plan))
    except RequestError as error:  # one of them is longer than the backend's largest pass
        refused: Future[list[Floats]] = Future()
        refused.set_exception(error)
        return refused


def _finish(
    model: Model[Planner], group: Sequence[DecidedRow], running: Future[list[Floats]]
) -> list[DecidedRow]:
    try:
        logits = iter(running.result())
    except RequestError as error:
        if len(group) == 1:
            return [DecidedRow(group[0].row, None, refusal=str(error))]
        return [_finish(model, [alone], _submit(model, [alone]))[0] for alone in group]
    blocks = (sum(len(tree.blocks) for tree in answer.plan.trees) if answer.plan else 0 for answer in group)
    return [replace(a, logits=list(islice(logits, count))) for a, count in zip(group, blocks, strict=True)]


def outcome_of(decision: Decision) -> Outcome:
    """Return what a response reports of a decision. It names a score's levels by their index."""
    if isinstance(decision, OptionDecision):
        levels = tuple(map(str, range(len(decision.names))))
        return (replace(decision, names=levels) if decision.kind == "score" else decision).outcome
    decoder = decision.decoder
    assert decoder
    probabilities, kept = sigmoid(decision.logits), reported_words(decoder)
    spans = decoder.decode(probabilities, decision.threshold)
    return Outcome(decoder.names, probabilities[kept], spans=spans, words=decoder.words[kept])


def reported_words(decoder: SpanDecoder) -> Array:
    """Mark the words that lie in an input, and not in what the prompt puts between inputs."""
    starts, ends = np.array(list(decoder.inputs.values())).T
    inside: Array = ((decoder.words[:, :1] < ends) & (decoder.words[:, 1:] > starts)).any(axis=1)
    return inside


class TemporaryList(Generic[T]):
    """Keeps values in order in a nameless temporary file, so that they take no memory."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._count = 0

    def add(self, value: T) -> None:
        pickle.dump(value, self._file)
        self._count += 1

    def __iter__(self) -> Iterator[T]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._count))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()
