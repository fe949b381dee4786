"""Reads decider_config.json. As in the publisher's package, keys that are not named here have no effect."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from s1rt.export.checkpoint.locate import Location
from s1rt.runtime.api.json_checks import is_unicode
from s1rt.runtime.errors import CheckpointError
from s1rt.runtime.families.decider.config import DeciderSettings, Temperature, TemperatureByKind
from s1rt.runtime.files.text import read_settings
from s1rt.scoring.decider import OptionCurve, Temperatures
from s1rt.scoring.probabilities import SHARP_TEMPERATURE

SETTINGS = "decider_config.json"

_log = logging.getLogger("s1rt")


@dataclass(frozen=True)
class _SecondReading:
    below: float | None = None


@dataclass(frozen=True)
class PublishedSettings:
    """The file's keys and defaults. The package takes any value of a switch for its truth."""

    version: object = "dev"
    release_date: object = "unknown"
    layout: Literal["plain", "chat"] | None = None
    chat_template: object = None
    temperature: Temperature = 1.0
    temperature_by_type: TemperatureByKind | None = None
    temperature_by_options: OptionCurve | None = None
    neutralize_none: object = True
    isolated_levels: object = False
    schema_first: object = False
    second_reading: _SecondReading | bool | None = None
    images: object = False

    def __post_init__(self) -> None:
        if not is_unicode(f"{self.version}{self.release_date}"):
            raise ValueError("version and release_date must be Unicode text")
        if self.layout == "plain" and self.chat_template is True:
            raise ValueError('the layout "plain" contradicts chat_template')
        if self.temperature_by_type and self.temperature_by_options:
            raise ValueError("temperature_by_type and temperature_by_options exclude each other")

    @property
    def is_chat(self) -> bool:
        return self.layout == "chat" or self.chat_template is True

    @property
    def answering(self) -> DeciderSettings:
        """What a bundle keeps of them."""
        return DeciderSettings(
            name=f"decider-{self.version}",
            release_date=str(self.release_date),
            temperatures=Temperatures(
                self.temperature, self.temperature_by_type or {}, self.temperature_by_options
            ),
            neutralize_none=bool(self.neutralize_none),
            isolated_levels=bool(self.isolated_levels),
        )


def read_decider_settings(location: Location) -> PublishedSettings:
    path = location.file(SETTINGS)
    if not path.exists():
        raise CheckpointError(
            f"{location.name} has no {SETTINGS}, which gives its prompt's layout and its temperatures. "
            "Take that file from the Decider that it was trained from, and put it beside config.json."
        )
    settings = read_settings(path, PublishedSettings)
    if settings.schema_first:
        raise _unimplemented(path, "schema_first", "puts the questions before the state")
    if isinstance(settings.second_reading, _SecondReading) and settings.second_reading.below:
        raise _unimplemented(path, "second_reading", "asks unsure questions again")
    if settings.images:
        _log.warning("%s also reads images, but its bundle will read only text.", location.name)
    temperatures = settings.answering.temperatures
    for kind in ("noul", "choice", "score"):
        if (temperature := temperatures.of(kind, 2)) <= SHARP_TEMPERATURE:
            _log.warning(
                "%s answers %s questions at a temperature of %g, so nearly all their probabilities will be 0 "
                "or 1, and a threshold on them will do little. `s1rt calibrate` fits a temperature to your "
                "labels, and `temperature_by_type` in %s sets one.",
                *(location.name, kind, temperature, SETTINGS),
            )
    return settings


def _unimplemented(path: Path, key: str, effect: str) -> CheckpointError:
    return CheckpointError(
        f"{path} sets {key}, which {effect} and so changes the answers. s1rt does not implement it. "
        "Leave that key out to accept the answers without it."
    )
