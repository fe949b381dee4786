"""Vela's request handling: from a body to trees of tokens, and from their logits to a response."""

import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from s1rt.runtime.api.types import Overflow
from s1rt.runtime.errors import CheckpointError
from s1rt.runtime.families.api import Api
from s1rt.runtime.families.contract import Options
from s1rt.runtime.families.vela.budget import ContextBudget
from s1rt.runtime.families.vela.config import Preset, VelaConfig, presets_of, read_calibration, read_config
from s1rt.runtime.families.vela.layout import LayoutBuilder, RequestLayout
from s1rt.runtime.families.vela.plan import VelaPlan, plan_of
from s1rt.runtime.families.vela.prompt import PromptEncoder
from s1rt.runtime.families.vela.request import MAX_TOKENS, VelaRequest
from s1rt.runtime.families.vela.routing import Routing
from s1rt.runtime.families.vela.system_one import read_body
from s1rt.runtime.files.text import Json
from s1rt.runtime.plan import ModelCard, Plan
from s1rt.runtime.tokenizer import characters_of, open_tokenizer
from s1rt.scoring.vela.calibration import Calibration, NoulCalibration


@dataclass(frozen=True)
class VelaOptions(Options):
    """What `s1rt.load` takes for Vela."""

    noul_calibration: bool | None = None
    """By default, as the model says."""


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
    max_tokens: int = MAX_TOKENS
    """The limit on the tokens to compute, which is met before the rest of a text is tokenised."""

    @classmethod
    def open(cls, folder: Path, graphs: Collection[str], options: VelaOptions, legacy: bool = False) -> Self:
        """Read the config, calibration and tokenizer in `folder`. `graphs` tells which heads there are."""
        config, calibration = read_config(folder), read_calibration(folder)
        noul, wanted = calibration.noul_calibration, options.noul_calibration
        noul = noul if noul and (noul.default if wanted is None else wanted) else None
        prompt = PromptEncoder(open_tokenizer(folder, CheckpointError), legacy)
        routing = Routing(calibration, "span_broad" in graphs)
        return cls(config, calibration, prompt, routing, noul, options.overflow, legacy)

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

    def plan(self, body: object) -> VelaPlan:
        parsed, request = read_body(body, self.presets, self.overflow, self.legacy)
        return plan_of(parsed, self.lay_out(request), self.noul_calibration)

    def characters(self, state: str, tokens: range) -> tuple[int, int]:
        return characters_of(self.prompt.text.tokenizer, self.prompt.escaped(state), tokens)

    def lay_out(self, request: VelaRequest) -> RequestLayout:
        budget = ContextBudget(self.prompt, self.config.max_length)
        return LayoutBuilder(request, budget, self.calibration, self.routing, self.max_tokens).build()


class VelaApi(Api[VelaPlanner]):
    """Vela over HTTP, as clients of its published server expect it."""

    port = 8001

    def __init__(self, planner: VelaPlanner, name: str | None) -> None:
        super().__init__(planner, (os.environ.get("VELA2_MODEL_NAME") or None) if name is None else name)
        self.api_key = os.environ.get("VELA2_API_KEY")

    def plan(self, body: Json) -> Plan:
        planner = replace(self.planner, max_tokens=min(MAX_TOKENS, self.max_tokens or MAX_TOKENS))
        return replace(planner.plan(self._addressed(body)), model=self.name)
