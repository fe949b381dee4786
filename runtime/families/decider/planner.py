"""Checks and tokenises Decider's requests."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from s1rt.runtime.errors import BundleError
from s1rt.runtime.families.decider.config import (
    MAX_INSTRUCTION_CHARACTERS,
    MAX_PROMPT_TOKENS,
    MAX_TOKENS,
    TOKENIZER,
    DeciderConfig,
)
from s1rt.runtime.families.decider.options import Options
from s1rt.runtime.families.decider.plan import Asked, DeciderPlan
from s1rt.runtime.families.decider.prompt import Prompt, PromptEncoder, isolated_levels, neutralized
from s1rt.runtime.families.decider.request import Question, Request, limit_questions, read_body
from s1rt.runtime.families.letters import LETTERS_GRAPH, LetterReadout, common_prefix
from s1rt.runtime.files.tokenizer import read_tokenizer
from s1rt.runtime.plan import Block, ModelCard, Tree
from s1rt.runtime.requests.refusals import too_long
from s1rt.scoring.arrays import Ints


@dataclass(frozen=True, eq=False)
class DeciderPlanner:
    config: DeciderConfig
    encoder: PromptEncoder
    options: Options
    legacy: bool = False

    def __post_init__(self) -> None:
        self.options.temperatures(self.config.settings.temperatures)  # to fail now if they do not go together

    @classmethod
    def open(cls, folder: Path, graphs: Collection[str], legacy: bool = False, **options: Any) -> Self:
        """Read the config and the tokenizer in `folder`."""
        options = {"overflow": "truncate"} | options if legacy else options
        checked, config = Options.at_load(options), DeciderConfig.read(folder)
        if LETTERS_GRAPH not in graphs:
            raise BundleError(f"The bundle of {folder} has no graph {LETTERS_GRAPH!r}. Compile it again.")
        encoder = PromptEncoder(read_tokenizer(folder / TOKENIZER, BundleError), config, legacy)
        return cls(config, encoder, checked, legacy)

    def with_options(self, **options: object) -> Self:
        """Return a planner that has these options in place of its own. None leaves one as it is."""
        given = {name: value for name, value in options.items() if value is not None}
        return replace(self, options=Options.checked(asdict(self.options) | given)) if given else self

    @property
    def name(self) -> str:
        return self.config.settings.name

    @property
    def card(self) -> ModelCard:
        description = "Decider answers choice, noul and score questions about a text or JSON state."
        return ModelCard(self.name, self.config.settings.release_date, description)

    def plan(self, body: object) -> DeciderPlan:
        return self.plan_request(read_body(body, self.options.independent, self.legacy))

    def plan_request(self, request: Request) -> DeciderPlan:
        """Tokenise a checked request that has at least one question."""
        settings = self.config.settings
        isolate = settings.isolated_levels if self.options.isolated is None else self.options.isolated
        asked = tuple(
            Asked(each, isolate and request.independent and each.kind == "score" and each.may_isolate)
            for each in request.questions
        )
        put = self._one_per_block(asked)
        state, lost = self._state(request)
        prompts = list(self._prompts([[each] for each in put] if request.independent else [put], len(state)))
        tree = _tree(state, prompts, [name for each in asked for name in each.block_names], put)
        temperatures = self.options.temperatures(settings.temperatures)
        own = temperatures is settings.temperatures
        return DeciderPlan(self.name, asked, tree, lost, temperatures, own, self.options.rounded)

    def _one_per_block(self, asked: Sequence[Asked]) -> list[Question]:
        """List the questions as the model reads them, one for each block."""
        limit_questions(sum(len(each.block_names) for each in asked))
        characters = sum(len(each.question.text) * len(each.block_names) for each in asked)
        if characters > MAX_INSTRUCTION_CHARACTERS:
            message = f"the instructions may have {MAX_INSTRUCTION_CHARACTERS:,} characters in all"
            raise too_long(("questions",), f"{message}; shorten them")
        put: list[Question] = []
        for each in asked:
            put += isolated_levels(each.question) if each.isolated else [each.question]
        return list(map(neutralized, put)) if self.config.settings.neutralize_none else put

    def _state(self, request: Request) -> tuple[Ints, int]:
        """Return the tokens before the questions, and the number that were cut from their end."""
        limit = self.options.max_state_tokens
        context = self.encoder.context(request.state, min(limit, MAX_PROMPT_TOKENS))
        lost = max(0, context.count - limit)
        rules = {
            "error" if q.require_full_input else q.overflow or self.options.overflow
            for q in request.questions
        }
        if lost and "error" in rules:
            message = f"it would lose {lost:,} of its {context.count:,} tokens to the limit of {limit:,}"
            remedy = 'shorten it, or set overflow: "truncate" reads only its start'
            raise too_long((request.state_key,), f"{message}; {remedy}")
        return np.concatenate([self.encoder.head, context.ids[:limit]]), lost

    def _prompts(self, groups: Sequence[Sequence[Question]], state_tokens: int) -> Iterator[Prompt]:
        """Tokenise each group's prompt, and stop as soon as the request is too large."""
        room, tokens = MAX_PROMPT_TOKENS - state_tokens, 0
        for group, prompt in zip(groups, self.encoder.prompts(groups, room), strict=True):
            if prompt is None:
                where = ("questions", group[0].id) if len(group) == 1 else ("questions",)
                message = f"a prompt may have {MAX_PROMPT_TOKENS:,} tokens; the state takes {state_tokens:,}"
                raise too_long(where, f"{message}, so shorten it or the question")
            tokens += len(prompt.ids)
            if tokens + math.ceil(tokens / room) * state_tokens > MAX_TOKENS:
                message = f"a request may take {MAX_TOKENS:,} tokens to compute; ask less at once"
                raise too_long(("questions",), message)
            yield prompt


def _tree(state: Ints, prompts: Sequence[Prompt], names: Sequence[str], put: Sequence[Question]) -> Tree:
    """Put all that the prompts share into the prefix. That is the whole of a single one."""
    shared = common_prefix([prompt.ids for prompt in prompts])
    slots = [(prompt.ids[len(shared) :], len(state) + slot) for prompt in prompts for slot in prompt.slots]
    blocks = tuple(
        Block(name, ids, LetterReadout(last, len(question.options)))
        for name, question, (ids, last) in zip(names, put, slots, strict=True)
    )
    return Tree(np.concatenate([state, shared]), blocks, trim=True)
