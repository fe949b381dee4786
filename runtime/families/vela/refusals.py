"""The limits on a request, and the errors that refuse one."""

from typing import TypeAlias

from s1rt.runtime.errors import RequestError
from s1rt.runtime.requests.json_checks import json_fault
from s1rt.scoring.vela.calibration import UncalibratedError

Location: TypeAlias = tuple[str | int, ...]
"""The keys and indices that lead from the body to a value."""

MAX_QUESTIONS = 512
MAX_CHARACTERS = 4 * 2**20
"""Of the state, and again of all questions together."""
MAX_TOKENS = 262_144
"""Tokens to compute: each distinct prefix and each block, windows included."""
MAX_WORD_SCORES = 2**24
"""Words times labels, over all span questions. Tokens do not bound it, as one may hold many words."""


def invalid(location: Location, message: str, kind: str = "value_error") -> RequestError:
    return RequestError(422, [{"loc": ["body", *location], "msg": message, "type": kind}])


def uncalibrated(question: Location, missing: UncalibratedError) -> RequestError:
    message = f"this model's calibration has no threshold for {missing}; give one"
    return invalid((*question, "threshold"), message)


def too_long(location: Location, message: str) -> RequestError:
    return RequestError(413, [{"loc": ["body", *location], "msg": message, "type": "too_long"}])


def require_json(value: object, location: Location = ()) -> None:
    if fault := json_fault(value, len(location)):
        raise invalid((*location, *fault.path), fault.message)


def limit_questions(count: int) -> None:
    if count > MAX_QUESTIONS:
        raise too_long(
            ("questions",), f"a request may have {MAX_QUESTIONS} questions, not {count:,}; send several"
        )


def limit_characters(count: int, key: str) -> None:
    if count > MAX_CHARACTERS:
        raise too_long((key,), f"the {key} may have {MAX_CHARACTERS:,} characters, not {count:,}; send less")
