"""Vela's request handling: from a body to trees of tokens, and from their logits to a response."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Self, get_args

from s1rt.runtime.errors import CheckpointError, S1rtError
from s1rt.runtime.families.vela.budget import ContextBudget
from s1rt.runtime.families.vela.config import TOKENIZER, VelaConfig, read_calibration, read_config
from s1rt.runtime.families.vela.options import NOUL_VARIABLE, Overflow
from s1rt.runtime.families.vela.prompt import PromptEncoder
from s1rt.runtime.families.vela.refusals import too_long
from s1rt.runtime.families.vela.request import Request
from s1rt.runtime.families.vela.routing import Routing
from s1rt.runtime.families.vela.rows import LayoutBuilder, RequestLayout
from s1rt.runtime.families.vela.system_one_request import read_body
from s1rt.runtime.families.vela.system_one_response import VelaPlan
from s1rt.runtime.files.tokenizer import read_tokenizer
from s1rt.runtime.plan import ModelCard
from s1rt.scoring.vela.calibration import Calibration, NoulCalibration


@dataclass(frozen=True, eq=False)
class VelaPlanner:
    config: VelaConfig
    calibration: Calibration
    prompt: PromptEncoder
    routing: Routing
    noul_calibration: NoulCalibration | None
    """None when it is off."""
    refuses_overflow: bool
    """Whether text that exceeds the context length is refused rather than cut."""

    @classmethod
    def open(cls, folder: Path, graphs: Collection[str], **options: object) -> Self:
        """Read the config, calibration and tokenizer in `folder`. `graphs` tells which heads there are."""
        overflow = options.get("overflow", "truncate")
        if overflow not in get_args(Overflow):
            raise S1rtError(f'overflow must be "truncate" or "error", not {overflow!r}.')
        config, calibration = read_config(folder), read_calibration(folder)
        routing = Routing(calibration, "span_broad" in graphs)
        noul = _noul_calibration(calibration.noul_calibration, options.get("noul_calibration"))
        prompt = PromptEncoder(read_tokenizer(folder / TOKENIZER, CheckpointError))
        return cls(config, calibration, prompt, routing, noul, refuses_overflow=overflow == "error")

    @property
    def name(self) -> str:
        return self.config.model_name

    @property
    def card(self) -> ModelCard:
        return ModelCard(self.name, self.config.release_date, self.config.description)

    def plan(self, body: object, served_name: str | None = None) -> VelaPlan:
        """Check and tokenise a System One body. With `served_name`, refuse one that names another model."""
        model, request = read_body(body, served_name)
        return VelaPlan(model, self.lay_out(request), self.noul_calibration)

    def lay_out(self, request: Request) -> RequestLayout:
        budget = ContextBudget(self.prompt, self.config.max_length)
        layout = LayoutBuilder(request, budget, self.calibration, self.routing).build()
        if layout.truncated and self.refuses_overflow:
            losses = " and ".join(
                f"the {role} part would lose {lost:,} of its {layout.part_tokens[role]:,} tokens"
                for role, lost in layout.truncated.items()
            )
            message = (
                f"{losses} to the {budget.max_length}-token window; shorten the text or ask less at once"
            )
            raise too_long((request.parts_key,), message)
        return layout


def _noul_calibration(block: NoulCalibration | None, wanted: object) -> NoulCalibration | None:
    if wanted is None and (setting := os.environ.get(NOUL_VARIABLE)):
        wanted = setting.strip().lower() in ("1", "true", "yes", "on")
    return block if block and (block.default if wanted is None else wanted) else None
