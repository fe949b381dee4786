"""A verification as JSON."""

from dataclasses import fields

import msgspec

from s1rt.engines.reports.parts.files import FORMAT, FORMAT_VERSION
from s1rt.engines.verify.results import Verification
from s1rt.runtime.files.text import Json

_ARRAYS = ("compared", "twin_inputs")
"""The fields that go into Polygraphy's files instead."""


def as_json(verification: Verification) -> Json:
    """Convert a verification to JSON: the verdict, and then its fields."""
    names = [field.name for field in fields(verification) if field.name not in _ARRAYS]
    return {
        "format": FORMAT,
        "version": FORMAT_VERSION,
        "passed": verification.passed,
        "first_failure": msgspec.to_builtins(verification.first_failure),
        **{name: msgspec.to_builtins(getattr(verification, name)) for name in names},
    }
