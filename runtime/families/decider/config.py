"""What a bundle records about a Decider model, its options, and the limits on its requests."""

import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, TypeAlias

import msgspec

from s1rt.runtime.errors import BundleError, S1rtError
from s1rt.runtime.families.contract import FittedSettings, Options
from s1rt.runtime.files.text import read_json
from s1rt.scoring.decider import Temperatures

CONFIG = "decider.json"

# These three are the limits of the publisher's server.
MAX_QUESTIONS = 1024
"""Each isolated level counts as one."""
MAX_STATE_TOKENS = 32_768
MAX_PROMPT_TOKENS = MAX_STATE_TOKENS + 4096

MAX_TOKENS = 2**20
"""Tokens to compute for one request. The state counts once for each pass that its questions need."""
MAX_INSTRUCTION_CHARACTERS = 2**24
"""Of all questions together. Each isolated level repeats those of its score."""
MAX_ID_CHARACTERS = 2**20
"""Of all questions together. Each block's name repeats its question's id."""
MAX_INDEXED = 2**18
"""Elements in the long arrays of a state. Each takes several tokens, so the model reads far fewer."""

Temperature: TypeAlias = Annotated[float, msgspec.Meta(gt=0, le=sys.float_info.max)]
TemperatureByKind: TypeAlias = dict[
    Annotated[str, msgspec.Meta(pattern="^(choice|noul|score)$")], Temperature
]


@dataclass(frozen=True)
class DeciderSettings:
    """Those of the publisher's settings that answers depend on."""

    name: str
    release_date: str
    temperatures: Temperatures
    neutralize_none: bool
    """Whether options such as "none of the above" are reworded, as early models took them for a signal."""
    isolated_levels: bool
    """Whether each level of a score is judged apart, as a question of yes or no."""


@dataclass(frozen=True)
class ChatTemplate:
    """The text before and after the user's turn."""

    head: str
    tail: str


@dataclass(frozen=True)
class DeciderConfig:
    settings: DeciderSettings
    label_ids: tuple[int, ...]
    """The token that stands for each option, in the order of the head's logits."""
    chat: ChatTemplate | None
    """None in the plain layout."""

    @property
    def layout(self) -> str:
        return "chat" if self.chat else "plain"

    @classmethod
    def read(cls, folder: Path) -> "DeciderConfig":
        return read_json(folder / CONFIG, cls, BundleError)

    def encode(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self), indent=1)


def write_settings(folder: Path, fitted: FittedSettings) -> None:
    config = DeciderConfig.read(folder)
    before = config.settings.temperatures
    after = replace(before, named={**before.named, **fitted.temperatures})
    settings = replace(config.settings, temperatures=after)
    (folder / CONFIG).write_bytes(replace(config, settings=settings).encode())


@dataclass(frozen=True)
class DeciderOptions(Options):
    """What `s1rt.load` takes for Decider."""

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
    rounded: bool = True
    """Whether responses are rounded as the publisher's are."""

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
