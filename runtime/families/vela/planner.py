"""Vela's request handling: from a body to trees of tokens, and from their logits to a response."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from s1rt.runtime.errors import CheckpointError, S1rtError
from s1rt.runtime.families.vela.budget import ContextBudget
from s1rt.runtime.families.vela.config import TOKENIZER, VelaConfig, read_calibration, read_config
from s1rt.runtime.families.vela.layout import RequestLayout
from s1rt.runtime.families.vela.presets import Preset, presets_of
from s1rt.runtime.families.vela.prompt import PromptEncoder
from s1rt.runtime.families.vela.refusals import MAX_TOKENS
from s1rt.runtime.families.vela.request import Request
from s1rt.runtime.families.vela.routing import Routing
from s1rt.runtime.families.vela.rows import LayoutBuilder
from s1rt.runtime.families.vela.system_one_request import read_body
from s1rt.runtime.families.vela.system_one_response import VelaPlan
from s1rt.runtime.files.tokenizer import read_tokenizer
from s1rt.runtime.plan import ModelCard
from s1rt.runtime.requests.refusals import Overflow
from s1rt.scoring.vela.calibration import Calibration, NoulCalibration

NOUL_VARIABLE = "VELA2_NOUL_CALIBRATION"
"""The environment variable that gives the default of `noul_calibration`."""


@dataclass(frozen=True, eq=False)
class VelaPlanner:
    config: VelaConfig
    calibration: Calibration
    prompt: PromptEncoder
    routing: Routing
    noul_calibration: NoulCalibration | None
    """None when it is off."""
    overflow: Overflow
    """For questions that do not say."""
    legacy: bool

    @classmethod
    def open(cls, folder: Path, graphs: Collection[str], legacy: bool = False, **options: Any) -> Self:
        """Read the config, calibration and tokenizer in `folder`. `graphs` tells which heads there are."""
        config, calibration = read_config(folder), read_calibration(folder)
        routing = Routing(calibration, "span_broad" in graphs)
        noul = _noul_calibration(calibration.noul_calibration, options.get("noul_calibration"))
        prompt = PromptEncoder(read_tokenizer(folder / TOKENIZER, CheckpointError), legacy)
        overflow = options.get("overflow", "truncate" if legacy else "error")
        return cls(config, calibration, prompt, routing, noul, overflow, legacy)

    @property
    def name(self) -> str:
        return self.config.model_name

    @property
    def card(self) -> ModelCard:
        return ModelCard(self.name, self.config.release_date, self.config.description)

    @cached_property
    def presets(self) -> dict[str, Preset]:
        """The ready-made questions, which a request asks as `{"preset": NAME}`."""
        return presets_of(self.calibration)

    def plan(self, body: object, served_name: str | None = None, max_tokens: int | None = None) -> VelaPlan:
        """Check and tokenise a System One body.

        With `served_name`, refuse one that names another model. `max_tokens` lowers the limit on the tokens
        to compute, which is met before the rest of the text is tokenised.
        """
        model, request = read_body(body, served_name, self.presets, self.overflow, self.legacy)
        return VelaPlan(model, self.lay_out(request, max_tokens), self.noul_calibration)

    def lay_out(self, request: Request, max_tokens: int | None = None) -> RequestLayout:
        budget = ContextBudget(self.prompt, self.config.max_length)
        limit = min(MAX_TOKENS, max_tokens or MAX_TOKENS)
        builder = LayoutBuilder(
            request, budget, self.calibration, self.routing, limit, self.overflow == "truncate"
        )
        return builder.build()


def _noul_calibration(block: NoulCalibration | None, wanted: bool | None) -> NoulCalibration | None:
    if wanted is None and (setting := os.environ.get(NOUL_VARIABLE)):
        wanted = setting.strip().lower() in ("1", "true", "yes", "on")
        if not wanted and setting.strip().lower() not in ("0", "false", "no", "off"):
            raise S1rtError(f"{NOUL_VARIABLE} is {setting!r}. Give true or false.")
    return block if block and (block.default if wanted is None else wanted) else None
