"""Checks and tokenises Cua-S1 requests."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from s1rt.runtime.api.json_checks import quoted
from s1rt.runtime.api.response import OptionScorer, SystemOnePlan
from s1rt.runtime.errors import BundleError, RequestError
from s1rt.runtime.families.contract import Options
from s1rt.runtime.families.cua.config import CONFIG, CuaConfig
from s1rt.runtime.families.cua.prompt import (
    IMAGE_PAD,
    LETTERS,
    PromptTokenizer,
    escaped,
    prompt_parts,
    shared_parts,
)
from s1rt.runtime.families.cua.request import Choice, read_choices
from s1rt.runtime.families.cua.screenshot import Screenshot
from s1rt.runtime.families.letters import LetterReadout, letter_tree, require_graphs
from s1rt.runtime.files.text import Json, read_json
from s1rt.runtime.images.patches import Patches, rotary_positions
from s1rt.runtime.plan import GraphCall, Image, ModelCard
from s1rt.scoring.arrays import Doubles, Floats, Ints
from s1rt.scoring.probabilities import certainty

VISION_GRAPH = "vision"


@dataclass(frozen=True, eq=False)
class Prompt:
    """One question, ready to run."""

    name: str
    option_keys: tuple[str, ...]
    parts: tuple[str, ...]
    ids: Ints
    """The whole prompt, with one placeholder per image token."""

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


@dataclass(frozen=True, eq=False, kw_only=True)
class CuaPlan(SystemOnePlan):
    prompts: tuple[Prompt, ...]
    image: PlacedImage | None
    """None in text mode."""

    def confidence(self, kind: str, probabilities: Doubles) -> dict[str, float]:
        return {"confidence": certainty(probabilities)}

    def respond(self, logits: Sequence[Floats]) -> Json:
        response = super().respond(logits)
        for answer in response["answers"].values():  # the reference workers put it last
            answer["confidence"] = answer.pop("confidence")
        return response


@dataclass(frozen=True)
class CuaPlanner:
    config: CuaConfig
    tokenizer: PromptTokenizer
    options: Options
    legacy: bool = False

    @classmethod
    def open(cls, folder: Path, graphs: Collection[str], options: Options, legacy: bool = False) -> Self:
        """Read the config and tokenizer in `folder`, and check that `graphs` has what the mode needs."""
        config = read_json(folder / CONFIG, CuaConfig, BundleError)
        if (config.mode == "text") != (config.vision is None):
            raise BundleError(f"In {folder / CONFIG}, mode and vision disagree. Compile the bundle again.")
        require_graphs(folder, graphs, *[VISION_GRAPH] if config.vision else ())
        return cls(config, PromptTokenizer(folder, legacy), options, legacy)

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def card(self) -> ModelCard:
        screen = "a screenshot" if self.config.vision else "a screen described in text"
        return ModelCard(self.name, "unknown", f"Cua-S1 chooses one of up to 26 actions for {screen}.")

    @property
    def letter_ids(self) -> tuple[int, ...]:
        """The tokens A to Z."""
        return tuple(map(self.tokenizer.id_of, LETTERS))

    def plan(self, body: object) -> CuaPlan:
        try:
            screen, choices = read_choices(body, self.config, self.options.overflow, self.legacy)
        except RequestError as error:  # its clients expect a sentence, not a list of faults
            raise RequestError(error.status, str(error)) from error
        prompts, image = tuple(self._prompts(screen, choices)), None
        readouts = {each.name: LetterReadout(len(each.ids) - 1, len(each.option_keys)) for each in prompts}
        tree = letter_tree([prompt.ids for prompt in prompts], readouts)
        if isinstance(screen, Screenshot) and self.config.vision:
            # Decoding costs the most, so it comes after every other check.
            patches = Patches.cut(screen.decode(), self.config.vision)
            image = PlacedImage(
                screen, patches, int(np.argmax(tree.prefix == self.tokenizer.id_of(IMAGE_PAD)))
            )
            features = Image(image.tokens, GraphCall(VISION_GRAPH, patches.tower_inputs()))
            tree = replace(tree, image=features, positions=image.positions(len(tree.prefix)))
        scorers = [
            OptionScorer(choice.question, choice.option_keys, [block], self.config.temperature, "choice")
            for block, choice in enumerate(choices)
        ]
        return CuaPlan(
            f"{self.config.version}:{self.config.mode}",
            [choice.question for choice in choices],
            [tree],
            scorers,
            sum(len(prompt.ids) for prompt in prompts),
            prompts=prompts,
            image=image,
        )

    def _prompts(self, screen: str | Screenshot, choices: Sequence[Choice]) -> Iterator[Prompt]:
        """Tokenise each prompt, with a placeholder for each token of an image.

        Refuse one that does not fit.
        """
        escape, limit, image_tokens = str if self.legacy else escaped, self.config.max_tokens, 0
        if isinstance(screen, Screenshot) and self.config.vision:
            image_tokens = int(self.config.vision.token_grid(screen.width, screen.height).prod())
        shared = shared_parts(escape(screen) if isinstance(screen, str) else None)
        texts = [prompt_parts(shared, replace(choice, goal=escape(choice.goal))) for choice in choices]
        encoded = self.tokenizer.encode(texts, limit - max(image_tokens - 1, 0))
        for choice, parts, ids in zip(choices, texts, encoded, strict=True):
            if ids is None:
                fault = f"The prompt of question {quoted(choice.question.id)} has over {limit} tokens"
                if image_tokens:
                    raise RequestError(422, f"{fault}, {image_tokens} of them the image's. Shorten its text.")
                raise RequestError(413, f"{fault}. Shorten the state, the instructions or the options.")
            if image_tokens:
                ids = ids.repeat(np.where(ids == self.tokenizer.id_of(IMAGE_PAD), image_tokens, 1))
            yield Prompt(choice.question.id, choice.option_keys, parts, ids)
