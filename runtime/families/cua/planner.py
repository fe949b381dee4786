"""Checks and tokenises Cua-S1 requests."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from s1rt.runtime.errors import BundleError, RequestError
from s1rt.runtime.families.cua.config import CONFIG, CuaConfig
from s1rt.runtime.families.cua.plan import VISION_GRAPH, CuaPlan, PlacedImage, Prompt
from s1rt.runtime.families.cua.prompt import IMAGE_PAD, LETTERS, escaped, prompt_parts, shared_parts
from s1rt.runtime.families.cua.request import Request, parse_body, read_request
from s1rt.runtime.families.cua.screenshot import Screenshot
from s1rt.runtime.families.cua.tokens import PromptTokenizer
from s1rt.runtime.families.letters import LETTERS_GRAPH
from s1rt.runtime.files.text import Json, read_json
from s1rt.runtime.images.patches import Patches
from s1rt.runtime.images.vision import Vision
from s1rt.runtime.plan import ModelCard
from s1rt.runtime.requests.json_checks import quoted


@dataclass(frozen=True)
class CuaPlanner:
    config: CuaConfig
    tokenizer: PromptTokenizer
    legacy: bool = False

    @classmethod
    def open(cls, folder: Path, graphs: Collection[str], legacy: bool = False, **options: Any) -> Self:
        """Read the config and tokenizer in `folder`, and check that `graphs` has what the mode needs."""
        config = read_json(folder / CONFIG, CuaConfig, BundleError)
        if (config.mode == "text") != (config.vision is None):
            raise BundleError(f"In {folder / CONFIG}, mode and vision disagree. Compile the bundle again.")
        for graph in (LETTERS_GRAPH, VISION_GRAPH) if config.vision else (LETTERS_GRAPH,):
            if graph not in graphs:
                raise BundleError(f"The bundle of {folder} has no graph {graph!r}. Compile it again.")
        return cls(config, PromptTokenizer(folder, legacy), legacy)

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

    @property
    def max_body_bytes(self) -> int:
        return self.config.max_body_bytes

    def parse_body(self, raw: bytes) -> Json:
        """Parse an HTTP body, or raise a `RequestError` of status 413 or 400."""
        return parse_body(raw, self.max_body_bytes)

    def plan(self, body: object) -> CuaPlan:
        request = read_request(body, self.config, self.legacy)
        request = request if self.legacy else escaped(request)
        if isinstance(request.state, Screenshot) and self.config.vision:
            return self._plan_with_image(request, request.state, self.config.vision)
        prompts = tuple(self._prompts(request, image_tokens=0))
        return CuaPlan(prompts, None, self.config.version, self.config.temperature)

    def _plan_with_image(self, request: Request, screenshot: Screenshot, vision: Vision) -> CuaPlan:
        tokens = int(vision.token_grid(screenshot.width, screenshot.height).prod())
        pad = self.tokenizer.id_of(IMAGE_PAD)
        prompts = tuple(
            replace(prompt, ids=prompt.ids.repeat(np.where(prompt.ids == pad, tokens, 1)))
            for prompt in self._prompts(request, tokens)
        )
        # Decoding costs the most, so it comes after every other check.
        patches = Patches.cut(screenshot.decode(), vision)
        image = PlacedImage(screenshot, patches, int(np.argmax(prompts[0].ids == pad)))
        return CuaPlan(prompts, image, self.config.version, self.config.temperature)

    def _prompts(self, request: Request, image_tokens: int) -> Iterator[Prompt]:
        """Tokenise each prompt with one placeholder for the image. Refuse one that the image overfills."""
        shared = shared_parts(request.state if isinstance(request.state, str) else None)
        texts = [prompt_parts(shared, question) for question in request.questions]
        encoded = self.tokenizer.encode(texts, self.config.max_tokens - max(image_tokens - 1, 0))
        for question, parts, ids in zip(request.questions, texts, encoded, strict=True):
            if ids is None:
                fault = (
                    f"The prompt of question {quoted(question.name)} has over {self.config.max_tokens} tokens"
                )
                if image_tokens:
                    raise RequestError(422, f"{fault}, {image_tokens} of them the image's. Shorten its text.")
                raise RequestError(413, f"{fault}. Shorten the state, the instructions or the options.")
            yield Prompt(question.name, question.option_keys, parts, ids, question.require_full_input)
