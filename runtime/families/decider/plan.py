"""A Decider request as one tree of tokens, and the way from its logits to the response."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from s1rt.runtime.families.decider.request import Question
from s1rt.runtime.files.text import Json
from s1rt.runtime.plan import OptionDecision, Scaling, Tree, require_finite
from s1rt.scoring.arrays import Doubles, Floats
from s1rt.scoring.decider import (
    Temperatures,
    choice_answer,
    level_probabilities,
    noul_answer,
    rounded,
    score_answer,
)
from s1rt.scoring.probabilities import softmax


@dataclass(frozen=True)
class Asked:
    """A question, and how it was put to the model."""

    question: Question
    isolated: bool
    """Whether it has a block for each level. Otherwise it has one."""

    @property
    def block_names(self) -> list[str]:
        """The id is quoted, so that it cannot pass for a level of another question."""
        name = f'"{self.question.id}"'
        return [f"{name} level {n}" for n in range(len(self.question.names))] if self.isolated else [name]


@dataclass(frozen=True, eq=False)
class DeciderPlan:
    model: str
    asked: tuple[Asked, ...]
    tree: Tree
    lost_tokens: int
    """Those cut from the end of the state."""
    temperatures: Temperatures
    own_temperatures: bool
    """False if an option replaced them, so that calibrating the bundle would change nothing."""
    rounded: bool

    @property
    def trees(self) -> Sequence[Tree]:
        return (self.tree,)

    @property
    def truncated(self) -> bool:
        return self.lost_tokens > 0

    def respond(self, logits: Sequence[Floats]) -> Json:
        require_finite(logits)
        answers = {asked.question.id: self._answer(asked, scaling) for asked, scaling in self._scaled(logits)}
        tokens = len(self.tree.prefix) + sum(len(block.ids) for block in self.tree.blocks)
        response = {
            "model": self.model,
            "answers": answers,
            "usage": {"input_tokens": tokens, "output_tokens": 0},
        }
        return response | ({"x_truncated": {"state": self.lost_tokens}} if self.truncated else {})

    def decisions(self, logits: Sequence[Floats]) -> Sequence[OptionDecision]:
        return [
            OptionDecision(
                asked.question.id,
                asked.question.kind,
                _distinct_names(asked.question),
                scaling.probabilities(scaling.temperature),
                scaling=scaling if self.own_temperatures else None,
            )
            for asked, scaling in self._scaled(logits)
        ]

    def _scaled(self, logits: Sequence[Floats]) -> Iterator[tuple[Asked, Scaling]]:
        blocks = iter(logits)
        for asked in self.asked:
            own: Doubles = np.array(list(islice(blocks, len(asked.block_names))), np.float64)
            key = asked.question.kind, own.shape[1]
            setting, temperature = self.temperatures.setting(*key), self.temperatures.of(*key)
            if asked.isolated:
                yield asked, Scaling(setting, temperature, own, level_probabilities)
            else:
                yield asked, Scaling(setting, temperature, own[0])

    def _answer(self, asked: Asked, scaling: Scaling) -> Json:
        question, probabilities = asked.question, scaling.probabilities(scaling.temperature)
        if question.kind == "noul":
            answer = noul_answer(probabilities)
        elif question.kind == "choice":
            answer = choice_answer(question.names, probabilities)
        else:
            fits = softmax(scaling.logits / scaling.temperature)[:, 1] if asked.isolated else None
            answer = score_answer(question.names, probabilities, fits)
        if question.require_full_input:
            answer["input_coverage"] = "complete"
        return rounded(answer) if self.rounded else answer


def _distinct_names(question: Question) -> tuple[str, ...]:
    """Two levels may have one description. Their options, which are numbered, then tell them apart."""
    return question.names if len(set(question.names)) == len(question.names) else question.options
