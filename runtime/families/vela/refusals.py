"""The limits on a request and on its reply, and the errors that refuse one."""

from json.encoder import encode_basestring

from s1rt.runtime.errors import RequestError
from s1rt.runtime.requests.refusals import Location, invalid, too_long
from s1rt.scoring.vela.calibration import UncalibratedError

MAX_QUESTIONS = 512
MAX_CHARACTERS = 4 * 2**20
"""Of the state, and again of all questions together."""
MAX_TOKENS = 262_144
"""Tokens to compute: each distinct prefix and each block, windows included."""
MAX_WORD_SCORES = 2**22
"""Words times labels, over all span questions. Tokens do not bound it, as one may hold many words."""
MAX_REPLY_BYTES = 16 * 2**20
"""The most that a reply could hold of the request's ids, names and text, which it repeats."""


class ReplyBudget:
    """Adds up the largest reply that a request could get, and refuses the request before it is built."""

    def __init__(self, spent: int = 0) -> None:
        self.spent = spent

    def charge(self, size: int) -> None:
        self.spent += size
        if self.spent > MAX_REPLY_BYTES:
            message = (
                f"the reply could have over {MAX_REPLY_BYTES:,} bytes, as it repeats ids and names for "
                "each label and span; shorten them, or ask less at once"
            )
            raise too_long(("questions",), message)


def json_size(text: str) -> int:
    """Count the bytes of a string in JSON, with its quotes and a comma."""
    slices = (text[start : start + 2**16] for start in range(0, len(text), 2**16))  # to let go of the GIL
    return sum(len(encode_basestring(each).encode()) - 2 for each in slices) + 3


def uncalibrated(question: Location, missing: UncalibratedError) -> RequestError:
    message = f"this model's calibration has no threshold for {missing}; give one"
    return invalid((*question, "threshold"), message)


def too_many_tokens(limit: int) -> RequestError:
    message = f"the request needs over {limit:,} tokens; send less text or fewer questions"
    return too_long(("questions",), message)


def limit_questions(count: int) -> None:
    if count > MAX_QUESTIONS:
        raise too_long(
            ("questions",), f"a request may have {MAX_QUESTIONS} questions, not {count:,}; send several"
        )


def limit_characters(count: int, key: str) -> None:
    if count > MAX_CHARACTERS:
        raise too_long((key,), f"the {key} may have {MAX_CHARACTERS:,} characters, not {count:,}; send less")
