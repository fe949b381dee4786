"""Answers rows on one model, in order, with enough of them in flight to fill its passes."""

from collections import deque
from collections.abc import Generator, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import msgspec

from s1rt.runtime.batch.rows import Row
from s1rt.runtime.errors import BackendError, RequestError
from s1rt.runtime.model import Model
from s1rt.runtime.plan import Planner
from s1rt.runtime.requests.files import with_model

IN_FLIGHT = 32
"""The model's queue must hold as many, so that no row is refused for overload."""
HOW_TO_RESUME = "To resume, run the same command again, without --overwrite."


def answer_rows(model: Model[Planner], rows: Iterable[Row]) -> Generator[bytes, None, None]:
    """Yield one line of output for each row. A failure that is not the row's fault ends the stream."""
    pending: deque[Future[bytes]] = deque()
    pool = ThreadPoolExecutor(IN_FLIGHT, "s1rt-batch")
    try:
        for row in rows:
            pending.append(pool.submit(_answer, model, row))
            while pending and (len(pending) == IN_FLIGHT or pending[0].done()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # after an interrupt, nobody wants the rows in flight


def _answer(model: Model[Planner], row: Row) -> bytes:
    if isinstance(row.request, str):
        return _error_line(row, 400, row.request)
    try:
        return _line(row, model.system_one_request(with_model(row.request, model.name)))
    except Exception as error:
        if isinstance(error, RequestError) and error.status < 429:
            return _error_line(row, error.status, str(error))
        raise BackendError(
            f"The model failed at row {row.number}: {str(error) or type(error).__name__} "
            f"The rows before it are saved. {HOW_TO_RESUME}"
        ) from error


def _error_line(row: Row, status: int, message: str) -> bytes:
    return _line(row, {"error": {"status": status, "message": message, "line": row.line}})


def _line(row: Row, fields: Mapping[str, object]) -> bytes:
    carried = {"columns": row.cells} if row.cells else {}
    encoded = msgspec.json.encode({"row": row.number, "id": msgspec.Raw(row.id), **carried, **fields})
    # JSON allows these in a string, but readers such as Python's splitlines() take them for line ends.
    for separator in "\x85\u2028\u2029":
        encoded = encoded.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return encoded + b"\n"
