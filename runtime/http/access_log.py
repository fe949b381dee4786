"""What is known about one request, for the metrics and the access log. None of it is the request's text."""

import json
import logging
import re
import sys
import time
import uuid
from dataclasses import dataclass, field
from datetime import UTC, datetime

from starlette.requests import Request

from s1rt.runtime.execution.jobs import Job
from s1rt.runtime.http.models import Served

REQUEST_ID_HEADERS = ("x-typesafe-request-id", "x-request-id")
_HARMLESS_ID = re.compile(r"[A-Za-z0-9._:-]{1,128}")
_log = logging.getLogger("s1rt.access")


@dataclass
class RequestRecord:
    """Filled in as the request gets further."""

    route: str
    request_id: str
    client: str | None
    started: float = field(default_factory=time.perf_counter)
    key: int | None = None
    """The place of its API key among the server's."""
    body_bytes: int | None = None
    served: Served | None = None
    job: Job | None = None
    """The first, if it needs several."""
    tokens: int | None = None
    truncated: bool = False
    outcome: str | None = None
    """What `redact` or `screen` found, in one word."""

    @classmethod
    def of(cls, request: Request, route: str) -> "RequestRecord":
        given = (request.headers.get(header, "") for header in REQUEST_ID_HEADERS)
        request_id = next(filter(_HARMLESS_ID.fullmatch, given), None) or uuid.uuid4().hex
        return cls(route, request_id, request.client.host if request.client else None)

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.started

    @property
    def queue_seconds(self) -> float | None:
        return self.job.waited if self.job else None


def open_access_log() -> None:
    """Send the lines to standard output, unless the program has given their logger a handler."""
    _log.setLevel(logging.INFO)
    if not _log.handlers:
        _log.addHandler(logging.StreamHandler(sys.stdout))
        _log.propagate = False


def log_access(record: RequestRecord, status: int) -> None:
    served, waited = record.served, record.queue_seconds
    line = {
        "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "request_id": record.request_id,
        "client": record.client,
        "key": record.key,
        "route": record.route,
        "status": status,
        "model": served.name if served else None,
        "digest": served.model.digest if served else None,
        "body_bytes": record.body_bytes,
        "tokens": record.tokens,
        "truncated": record.truncated,
        "queue_seconds": None if waited is None else round(waited, 6),
        "seconds": round(record.seconds, 6),
    }
    _log.info("%s", json.dumps(line))
