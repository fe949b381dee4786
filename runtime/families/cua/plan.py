"""A Cua-S1 request as one tree of tokens, and the way from its logits to the response."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from s1rt.runtime.families.cua.screenshot import Screenshot
from s1rt.runtime.families.letters import LetterReadout, common_prefix
from s1rt.runtime.files.text import Json
from s1rt.runtime.images.patches import Patches, rotary_positions
from s1rt.runtime.plan import Block, GraphCall, Image, OptionDecision, Scaling, Tree, require_finite
from s1rt.scoring.arrays import Floats, Ints
from s1rt.scoring.cua import answer_of, probabilities_of

VISION_GRAPH = "vision"


@dataclass(frozen=True, eq=False)
class Prompt:
    """One question, ready to run."""

    name: str
    option_keys: tuple[str, ...]
    parts: tuple[str, ...]
    ids: Ints
    """The whole prompt, with one placeholder per image token."""
    require_full_input: bool = False

    @property
    def text(self) -> str:
        """The whole prompt, with one placeholder for the image."""
        return "".join(self.parts)


@dataclass(frozen=True, eq=False)
class PlacedImage:
    screenshot: Screenshot
    patches: Patches
    start: int
    """The index of the first image token, which is the same in every prompt."""

    @property
    def tokens(self) -> Ints:
        return np.arange(self.start, self.start + len(self.patches.pixels), dtype=np.int32)

    def positions(self, length: int) -> Ints:
        """Return the [3, length] rotary positions of a prompt's first tokens, which include the image."""
        return rotary_positions(length, self.start, self.patches.rows, self.patches.columns)


@dataclass(frozen=True, eq=False)
class CuaPlan:
    prompts: tuple[Prompt, ...]
    image: PlacedImage | None
    """None in text mode."""
    version: str
    temperature: float

    @property
    def truncated(self) -> bool:
        return False  # a prompt that does not fit is refused

    @cached_property
    def trees(self) -> Sequence[Tree]:
        prefix = common_prefix([prompt.ids for prompt in self.prompts])
        blocks = tuple(
            Block(each.name, each.ids[len(prefix) :], LetterReadout(len(each.ids) - 1, len(each.option_keys)))
            for each in self.prompts
        )
        if self.image is None:
            return (Tree(prefix, blocks, trim=True),)
        features = GraphCall(VISION_GRAPH, self.image.patches.tower_inputs())
        return (
            Tree(
                prefix,
                blocks,
                Image(self.image.tokens, features),
                self.image.positions(len(prefix)),
                trim=True,
            ),
        )

    def respond(self, logits: Sequence[Floats]) -> Json:
        require_finite(logits)
        return {
            "model": f"{self.version}:{'text' if self.image is None else 'multimodal'}",
            "answers": {
                prompt.name: answer_of(prompt.option_keys, probabilities_of(each, self.temperature))
                | ({"input_coverage": "complete"} if prompt.require_full_input else {})
                for prompt, each in zip(self.prompts, logits, strict=True)
            },
            "usage": {"input_tokens": sum(len(prompt.ids) for prompt in self.prompts), "output_tokens": 0},
        }

    def decisions(self, logits: Sequence[Floats]) -> Sequence[OptionDecision]:
        return [
            OptionDecision(
                prompt.name,
                "choice",
                prompt.option_keys,
                probabilities_of(each, self.temperature).astype(np.float64),
                scaling=Scaling("choice", self.temperature, each.astype(np.float64)),
            )
            for prompt, each in zip(self.prompts, logits, strict=True)
        ]
