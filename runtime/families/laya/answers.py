"""Reads Laya's logits, and adds to a response the fields that its package gives."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from s1rt.runtime.api.request import text_of
from s1rt.runtime.api.response import SystemOnePlan
from s1rt.runtime.families.laya.config import HEAD
from s1rt.runtime.files.text import Json
from s1rt.runtime.plan import GraphCall
from s1rt.scoring.arrays import Doubles, Floats, Ints
from s1rt.scoring.probabilities import certainty


@dataclass(frozen=True, eq=False)
class MarkerReadout:
    """Gives the options' logits, and after them the probability of acting."""

    markers: Ints

    def calls(self) -> Sequence[GraphCall]:
        rows = {"first": np.zeros_like(self.markers), "markers": self.markers}
        return [GraphCall(HEAD, {"valid": np.ones(len(self.markers), np.float32)}, rows)]

    def logits(self, outputs: Sequence[Floats]) -> Floats:
        return np.append(outputs[0][:, 0], outputs[0][0, 1])


@dataclass(frozen=True, eq=False)
class LayaPlan(SystemOnePlan):
    blocks: Sequence[range] = ()
    """Those of each question: one, or one for each window."""
    usage: Json = field(default_factory=dict)

    def confidence(self, kind: str, probabilities: Doubles) -> dict[str, float]:
        return {"confidence": certainty(probabilities)}

    def respond(self, logits: Sequence[Floats]) -> Json:
        response = super().respond(logits)
        for answer, blocks in zip(response["answers"].values(), self.blocks, strict=True):
            if answer["type"] == "noul":
                answer["confidence"] = highest = max(answer["noul"], 1 - answer["noul"])
            else:
                highest = max(answer["probabilities"].values())
            if "legend" in answer:
                answer["legend"] = {level: text_of(text) for level, text in answer["legend"].items()}
            answer["answer_confidence"] = highest
            answer["action"] = {"act_probability": min(float(logits[block][-1]) for block in blocks)}
        return response | {"usage": response["usage"] | self.usage}
