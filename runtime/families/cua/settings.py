"""Cua-S1's one setting: a temperature, which is 1 until `s1rt calibrate` fits it."""

from pathlib import Path

from s1rt.runtime.errors import BundleError
from s1rt.runtime.families.contract import FittedSettings
from s1rt.runtime.families.cua.config import CONFIG
from s1rt.runtime.files.text import Json, read_json, write_json


def write_settings(folder: Path, settings: FittedSettings) -> None:
    config = read_json(folder / CONFIG, Json, BundleError)
    write_json(folder / CONFIG, config | {"temperature": settings.temperatures["choice"]})
