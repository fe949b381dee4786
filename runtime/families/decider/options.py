"""The settings that Decider takes when it is loaded."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal, get_type_hints

import msgspec

from s1rt.runtime.errors import S1rtError
from s1rt.runtime.families.decider.config import MAX_STATE_TOKENS, Temperature, TemperatureByKind
from s1rt.scoring.decider import Temperatures

VARIABLES = {"DECIDER_TEMPERATURE": "temperature", "DECIDER_MAX_STATE_TOKENS": "max_state_tokens"}
"""The published server's environment variables, and the options whose defaults they give."""

_LEAST_STATE_TOKENS = 64
"""Loading replays a known request, whose state must not be cut."""


@dataclass(frozen=True)
class Options:
    temperature: Temperature | None = None
    """Replaces all of the model's temperatures."""
    temperature_by_type: TemperatureByKind | None = None
    """Replaces the model's own, but for its default."""
    abstain_below: float = 0.0
    """`decide` chooses None if no option is this probable."""
    independent: bool = True
    """For requests that do not say."""
    isolated: bool | None = None
    """Whether the levels of a score are judged apart. By default, as the model says."""
    max_state_tokens: Annotated[int, msgspec.Meta(ge=1)] = MAX_STATE_TOKENS
    overflow: Literal["error", "truncate"] = "error"
    """What happens to a state of more tokens than that."""
    rounded: bool = True
    """Whether responses are rounded as the publisher's are."""

    @classmethod
    def at_load(cls, given: Mapping[str, object]) -> "Options":
        """Read the options of `s1rt.load`, and take those that are left out from the environment."""
        used = {name: option for name, option in VARIABLES.items() if os.getenv(name) and option not in given}
        try:
            options = cls.checked({option: os.environ[name] for name, option in used.items()} | dict(given))
            if options.max_state_tokens < _LEAST_STATE_TOKENS:
                raise S1rtError(f"max_state_tokens must be at least {_LEAST_STATE_TOKENS}.")
        except S1rtError as error:
            note = f" The environment sets {' and '.join(used)}." if used else ""
            raise S1rtError(f"{error}{note}") from error
        return options

    @classmethod
    def checked(cls, options: Mapping[str, object]) -> "Options":
        """Read options from their values, or from text as the environment gives it."""
        try:
            return msgspec.convert(options, cls, strict=False)
        except msgspec.ValidationError as error:
            raise S1rtError(f"An option of this Decider model is not valid: {error}. Correct it.") from error

    def temperatures(self, own: Temperatures) -> Temperatures:
        """Return `own` itself, unless an option replaces it."""
        if self.temperature is None and self.temperature_by_type is None:
            return own
        by_kind = self.temperature_by_type or {}
        if self.temperature is not None:
            return Temperatures(self.temperature, by_kind)
        if own.curve and by_kind:
            raise S1rtError(
                "This model's temperature depends on the number of options, which excludes "
                "temperature_by_type. Give a temperature too, to replace it."
            )
        return Temperatures(own.default, by_kind, own.curve)


OPTIONS = get_type_hints(Options, include_extras=True)
FROZEN_OPTIONS = {"rounded": False, "temperature": None, "max_state_tokens": MAX_STATE_TOKENS}
"""Rounding would turn the least error in a number into a whole step of its last digit."""
