"""Lays Decider's requests out as tokens, and answers them as its publisher's package does."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from s1rt.runtime.api.refusals import too_long
from s1rt.runtime.api.request import limit_questions
from s1rt.runtime.api.response import OptionScorer, SystemOnePlan, by_level
from s1rt.runtime.errors import S1rtError
from s1rt.runtime.families.decider.config import (
    MAX_INSTRUCTION_CHARACTERS,
    MAX_PROMPT_TOKENS,
    MAX_QUESTIONS,
    MAX_TOKENS,
    DeciderConfig,
    DeciderOptions,
)
from s1rt.runtime.families.decider.prompt import Prompt, PromptEncoder, isolated_levels, neutralized
from s1rt.runtime.families.decider.request import DeciderRequest, Wording, read_body
from s1rt.runtime.families.letters import LetterReadout, letter_tree, require_graphs
from s1rt.runtime.files.text import Json
from s1rt.runtime.plan import ModelCard, Tree
from s1rt.runtime.tokenizer import open_tokenizer
from s1rt.scoring.arrays import Doubles, Floats, Ints
from s1rt.scoring.decider import level_probabilities, rounded
from s1rt.scoring.probabilities import HighestYes, certainty, softmax

_LEAST_STATE_TOKENS = 64
"""Loading replays a known request, whose state must not be cut."""


@dataclass(frozen=True, eq=False, kw_only=True)
class DeciderPlan(SystemOnePlan):
    scorers: Sequence[OptionScorer]
    rounded: bool

    def confidence(self, kind: str, probabilities: Doubles) -> dict[str, float]:
        peak = {"x_p_max": float(probabilities.max()), "certainty": certainty(probabilities)}
        return super().confidence(kind, probabilities) | peak

    def respond(self, logits: Sequence[Floats]) -> Json:
        response = super().respond(logits)
        for scorer in self.scorers:
            answer = response["answers"][scorer.question.id]
            if scorer.link is level_probabilities:
                levels = np.array([logits[block] for block in scorer.blocks], np.float64)
                fits = softmax(levels / scorer.temperature)[:, 1]
                answer |= {"level_fit": by_level(fits.tolist()), "fit_mass": float(fits.sum())}
            if self.rounded:
                answer |= rounded(answer)
        return response


@dataclass(frozen=True, eq=False)
class DeciderPlanner:
    config: DeciderConfig
    encoder: PromptEncoder
    options: DeciderOptions
    legacy: bool = False

    def __post_init__(self) -> None:
        self.options.temperatures(self.config.settings.temperatures)  # to fail now if they do not go together

    @classmethod
    def open(
        cls, folder: Path, graphs: Collection[str], options: DeciderOptions, legacy: bool = False
    ) -> Self:
        """Read the config and the tokenizer in `folder`."""
        if options.max_state_tokens < _LEAST_STATE_TOKENS:
            raise S1rtError(
                f"max_state_tokens (or DECIDER_MAX_STATE_TOKENS) must be at least {_LEAST_STATE_TOKENS}."
            )
        config = DeciderConfig.read(folder)
        require_graphs(folder, graphs)
        return cls(config, PromptEncoder(open_tokenizer(folder), config, legacy), options, legacy)

    def with_options(self, **given: object) -> Self:
        """Return a planner that has these options in place of its own. None leaves one as it is."""
        options = self.options
        for name, value in given.items():
            options = options if value is None else options.updated(name, value)
        return replace(self, options=options)

    @property
    def name(self) -> str:
        return self.config.settings.name

    @property
    def card(self) -> ModelCard:
        description = "Decider answers choice, noul and score questions about a text or JSON state."
        return ModelCard(self.name, self.config.settings.release_date, description)

    def plan(self, body: object) -> DeciderPlan:
        return self.plan_request(read_body(body, self.options, self.legacy))

    def plan_request(self, request: DeciderRequest) -> DeciderPlan:
        """Tokenise a checked request that has at least one question."""
        blocks = self._blocks(request)
        context, limit = self._context(request), self.options.max_state_tokens
        trees: list[Tree] = []
        places: dict[str, list[int]] = {id: [] for id in blocks}
        ranges: dict[str, list[range]] = {id: [] for id in blocks}
        tokens = count = 0
        for label, window, state, ids in self._states(request, context):
            put = {f"{name}{label}": wording for id in ids for name, wording in blocks[id].items()}
            for index, wording in enumerate(put.values(), count):
                places[wording.question.id].append(index)
                ranges[wording.question.id] += [] if window is None else [window]
            trees.append(self._tree(state, put, request.independent, tokens))
            tokens += len(trees[-1].prefix) + sum(len(block.ids) for block in trees[-1].blocks)
            count += len(put)
        questions = [wording.question for wording in request.wordings]
        is_cut = len(context) > limit and not all(question.window for question in questions)
        return DeciderPlan(
            self.name,
            questions,
            trees,
            tokens,
            {"state": len(context) - limit} if is_cut else {},
            {"x_windows": {each.id: len(places[each.id]) for each in questions if each.window}},
            scorers=[
                replace(self._scorer(each, places[each.question.id]), windows=ranges[each.question.id])
                for each in request.wordings
            ],
            rounded=self.options.rounded,
        )

    def characters(self, state: str, tokens: range) -> tuple[int, int]:
        return self.encoder.characters(state, tokens)

    def _blocks(self, request: DeciderRequest) -> dict[str, dict[str, Wording]]:
        """Name and word each question's blocks: one, or one for each level that is judged apart."""
        settings = self.config.settings
        isolate = settings.isolated_levels if self.options.isolated is None else self.options.isolated
        blocks, count, characters = {}, 0, 0
        for wording in request.wordings:
            question = wording.question
            name = f'"{question.id}"'  # quoted, so that it cannot pass for a level of another question
            apart = (
                isolate
                and request.independent
                and question.kind == "score"
                and question.fields.get("isolated", True)
            )
            size = len(wording.names) if apart else 1
            count, characters = count + size, characters + size * len(wording.text)
            if characters > MAX_INSTRUCTION_CHARACTERS:
                message = f"the instructions may have {MAX_INSTRUCTION_CHARACTERS:,} characters in all"
                raise too_long(("questions",), f"{message}; shorten them")
            put = isolated_levels(wording) if apart else [wording]
            blocks[question.id] = {
                f"{name} level {level}" if apart else name: neutralized(each)
                if settings.neutralize_none
                else each
                for level, each in enumerate(put)
            }
        limit_questions(count, MAX_QUESTIONS)
        return blocks

    def _context(self, request: DeciderRequest) -> Ints:
        """Tokenise the state, and refuse it if it is too long for a question that may not cut it."""
        limit = self.options.max_state_tokens
        whole = [each.question for each in request.wordings if not each.question.window]
        strict = [question for question in whole if not question.may_cut]
        # Only a state that is to be cut is counted to its end, however long it is.
        context = self.encoder.context(request.state, None if whole and not strict else MAX_TOKENS)
        if context is None or (strict and len(context) > limit):
            size = f"over {MAX_TOKENS:,}" if context is None else f"{len(context):,}"
            remedy = f", or {strict[0].overflow_remedy}" if strict else ""
            message = f"it has {size} tokens, and the limit is {limit if strict else MAX_TOKENS:,}"
            raise too_long((request.state_key,), f"{message}; shorten it{remedy}")
        return context

    def _states(
        self, request: DeciderRequest, context: Ints
    ) -> Iterator[tuple[str, range | None, Ints, list[str]]]:
        """Yield each text that is read, with a label for its blocks, its window and its questions' ids."""
        limit = self.options.max_state_tokens
        by_window: dict[int | None, list[str]] = {}
        for wording in request.wordings:
            by_window.setdefault(wording.question.window, []).append(wording.question.id)
        for size, ids in by_window.items():
            texts = (
                self.encoder.windows(context, min(size, limit)).items() if size else [(None, context[:limit])]
            )
            for number, (window, text) in enumerate(texts, 1):
                yield (
                    f" (window {number})" if size else "",
                    window,
                    np.concatenate([self.encoder.head, text]),
                    ids,
                )

    def _tree(self, state: Ints, put: dict[str, Wording], independent: bool, spent: int) -> Tree:
        groups = [[each] for each in put.values()] if independent else [list(put.values())]
        prompts = list(self._prompts(groups, len(state), spent))
        slots = [(prompt.ids, len(state) + slot) for prompt in prompts for slot in prompt.slots]
        readouts = {
            name: LetterReadout(last, len(wording.options))
            for (name, wording), (_, last) in zip(put.items(), slots, strict=True)
        }
        return letter_tree([ids for ids, _ in slots], readouts, state)

    def _prompts(
        self, groups: Sequence[Sequence[Wording]], state_tokens: int, spent: int
    ) -> Iterator[Prompt]:
        """Tokenise each group's prompt, and stop as soon as the request is too large."""
        room, tokens = MAX_PROMPT_TOKENS - state_tokens, 0
        for group, prompt in zip(groups, self.encoder.prompts(groups, room), strict=True):
            if prompt is None:
                where = group[0].question.location if len(group) == 1 else ("questions",)
                message = f"a prompt may have {MAX_PROMPT_TOKENS:,} tokens; the state takes {state_tokens:,}"
                raise too_long(where, f"{message}, so shorten it or the question")
            tokens += len(prompt.ids)
            if spent + tokens + math.ceil(tokens / room) * state_tokens > MAX_TOKENS:
                message = f"a request may take {MAX_TOKENS:,} tokens to compute; ask less at once"
                raise too_long(("questions",), message)
            yield prompt

    def _scorer(self, wording: Wording, blocks: Sequence[int]) -> OptionScorer:
        question, own = wording.question, self.config.settings.temperatures
        temperatures, several = self.options.temperatures(own), len(blocks) > 1
        key = question.kind, 2 if several else len(wording.options)  # each block then says no or yes
        # Two levels may have one description. Their options, which are numbered, then tell them apart.
        names = wording.names if len(set(wording.names)) == len(wording.names) else wording.options
        setting = temperatures.setting(*key) if temperatures is own else None
        scorer = OptionScorer(question, names, blocks, temperatures.of(*key), setting)
        link = HighestYes(1) if question.window else level_probabilities
        return replace(scorer, select=lambda logits: logits, link=link) if several else scorer
