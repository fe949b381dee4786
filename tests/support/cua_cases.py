"""The recorded Cua-S1 cases, and planners for the tiny checkpoint."""

import base64
import json
import shutil
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from s1rt.export.families.cua.config import read_cua_config
from s1rt.runtime.families.cua.config import CONFIG
from s1rt.runtime.families.registry import CUA
from s1rt.runtime.files.text import write_json

FIXTURES = Path(__file__).parents[2] / "fixtures" / "cua"
BASE = FIXTURES / "tiny" / "base"
ADAPTERS = {mode: FIXTURES / "tiny" / "adapter" / mode for mode in ("text", "multimodal")}


def _names(prefix):
    return sorted(path.stem for path in (FIXTURES / "cases").glob(f"{prefix}-*.json"))


TEXT_CASES, IMAGE_CASES, VARIANT_CASES = _names("text"), _names("image"), _names("variant")
GREY_16_BIT = "variant-greyscale-16bit"
"""The reference clips its pixels to white, and s1rt scales them, so it is compared on its own."""
CASES = {"text": TEXT_CASES, "multimodal": IMAGE_CASES + [n for n in VARIANT_CASES if n != GREY_16_BIT]}
"""The cases that s1rt answers as recorded, by adapter. Variants record no prompts, ids or logits."""

UNSAFE = ("text-extra-fields", "text-special-tokens")
"""The cases that s1rt answers as recorded only under the legacy rules."""

COMBINING_MARKS = "text-combining-marks"
"""Its logits and response come from the ids of transformers 5.17, which are not the tokenizer file's."""


def load_case(name):
    return json.loads((FIXTURES / "cases" / f"{name}.json").read_bytes())


def recorded_response(case, bundle):
    """A case's response from a bundle. The recordings give the published name, whichever weights answered."""
    version = json.loads((bundle.folder / "model" / CONFIG).read_bytes())["version"]
    return case["response"] | {"model": f"{version}:{case['adapter']}"}


def write_model_folder(folder, mode, max_pixels=None):
    write_json(folder / CONFIG, read_cua_config(BASE, mode, max_pixels))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(BASE / name, folder / name)
    return folder


@cache
def planner_for(mode, max_pixels=None, legacy=False):
    with tempfile.TemporaryDirectory() as folder:
        return CUA.open_planner(
            write_model_folder(Path(folder), mode, max_pixels), ("letters", "vision"), legacy
        )


@dataclass(frozen=True)
class ErrorCase:
    name: str
    adapter: str
    status: int
    """200 marks a body that only the other adapter refuses."""
    recorded: dict

    def __str__(self):
        return f"{self.adapter}: {self.name}"

    @property
    def raw(self):
        """The HTTP body, which may have megabytes."""
        if "body_base64" in self.recorded:
            return base64.b64decode(self.recorded["body_base64"])
        body = self.recorded["body"]
        if repeat := self.recorded.get("repeat"):
            body = body.replace(repeat["marker"], repeat["text"] * repeat["count"])
        return body.encode()


ERRORS = [
    ErrorCase(case["name"], case["adapter"], case["status"], case) for case in load_case("errors")["cases"]
]
