"""A verification as JSON."""

import msgspec

from s1rt.engines.verify.results import Verification
from s1rt.runtime.files.text import Json

FORMAT = "s1rt-report"
"""Stands near the start of each file of a report, which tells it from another tool's of the same name."""

FORMAT_VERSION = 1


def as_json(verification: Verification) -> Json:
    """Every field of the verification, after the verdict."""
    return {
        "format": FORMAT,
        "version": FORMAT_VERSION,
        "passed": verification.passed,
        "first_failure": msgspec.to_builtins(verification.first_failure),
        **msgspec.to_builtins(verification),
    }
