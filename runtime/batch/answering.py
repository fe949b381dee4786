"""Answers rows on one model, in order, with enough of them in flight to fill its passes."""

from collections import deque
from collections.abc import Generator, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass

import msgspec

from s1rt.runtime.api.files import with_model
from s1rt.runtime.batch.rows import Row
from s1rt.runtime.errors import BackendError, RequestError
from s1rt.runtime.model import Model
from s1rt.runtime.plan import Plan, Planner
from s1rt.scoring.arrays import Floats

IN_FLIGHT = 32
"""The model's queue must hold as many, so that no row is refused for overload."""
HOW_TO_RESUME = "To resume, run the same command again, without --overwrite."


@dataclass(frozen=True)
class _Submitted:
    row: Row
    plan: Plan | None
    logits: Future[list[Floats]]
    """Holds the error, if the row has no plan."""


def answer_rows(model: Model[Planner], rows: Iterable[Row]) -> Generator[bytes, None, None]:
    """Yield one line of output for each row. A failure that is not the row's fault ends the stream.

    One thread plans and responds while the model's worker runs passes. More would only fight it for the GIL.
    """
    pending: deque[_Submitted] = deque()
    try:
        for row in rows:
            pending.append(_submit(model, row))
            while pending and (len(pending) == IN_FLIGHT or pending[0].logits.done()):
                yield _answer(pending.popleft())
        while pending:
            yield _answer(pending.popleft())
    finally:
        for submitted in pending:  # after an interrupt, nobody wants the rows in flight
            submitted.logits.cancel()


def _submit(model: Model[Planner], row: Row) -> _Submitted:
    try:
        if isinstance(row.request, str):
            raise RequestError(400, row.request)
        plan = model.planner.plan(with_model(row.request, model.name))
        return _Submitted(row, plan, model.submit(plan))
    except Exception as error:
        failed: Future[list[Floats]] = Future()
        failed.set_exception(error)
        return _Submitted(row, None, failed)


def _answer(submitted: _Submitted) -> bytes:
    row = submitted.row
    try:
        logits = submitted.logits.result()
        assert submitted.plan
        return _line(row, submitted.plan.respond(logits))
    except Exception as error:
        if isinstance(error, RequestError) and error.status < 429:
            return _error_line(row, error.status, str(error))
        raise BackendError(
            f"The model failed at row {row.number}: {str(error) or type(error).__name__} "
            f"The rows before it are saved. {HOW_TO_RESUME}"
        ) from error
    finally:
        submitted.logits.cancel()


def _error_line(row: Row, status: int, message: str) -> bytes:
    return _line(row, {"error": {"status": status, "message": message, "line": row.line}})


def _line(row: Row, fields: Mapping[str, object]) -> bytes:
    carried = {"columns": row.cells} if row.cells else {}
    encoded = msgspec.json.encode({"row": row.number, "id": msgspec.Raw(row.id), **carried, **fields})
    # JSON allows these in a string, but readers such as Python's splitlines() take them for line ends.
    for separator in "\x85\u2028\u2029":
        encoded = encoded.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return encoded + b"\n"
