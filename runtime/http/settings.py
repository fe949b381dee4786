"""What an operator may choose about how requests are treated."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from s1rt.runtime.errors import S1rtError

BODY_TIMEOUT = 30.0


@dataclass(frozen=True)
class ServerSettings:
    api_keys: Sequence[str] = field(default=(), repr=False)
    api_key_file: Path | None = None
    body_timeout: float = BODY_TIMEOUT
    """The seconds that a body may take to arrive, and a large reply to be read."""
    deadline: float | None = None
    """The seconds from the end of a request's upload to its answer."""
    max_request_tokens: int | None = None
    access_log: bool = False
    no_auth: bool = False
    """Whether it may listen beyond loopback without a key."""

    def __post_init__(self) -> None:
        for what, value in (
            ("body timeout", self.body_timeout),
            ("deadline", self.deadline),
            ("limit on a request's tokens", self.max_request_tokens),
        ):
            if value is not None and not value > 0:
                raise S1rtError(f"The {what} must be more than 0, not {value}.")
