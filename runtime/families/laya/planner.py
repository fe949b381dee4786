"""Checks a request for Laya, and makes a sequence of each question and the state."""

import re
from bisect import bisect_left
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Self, cast

import numpy as np
from tokenizers import Tokenizer

from s1rt.runtime.api.json_checks import quoted
from s1rt.runtime.api.refusals import too_long
from s1rt.runtime.api.request import Dialect, ParsedQuestion, read_request, text_of, windows
from s1rt.runtime.api.response import OptionScorer
from s1rt.runtime.api.types import Overflow, Question
from s1rt.runtime.families.contract import Options
from s1rt.runtime.families.encoders import MAX_CHARACTERS, MAX_TOKENS, REPORT, TEXTS, checked_state, keys_read
from s1rt.runtime.families.laya.answers import LayaPlan, MarkerReadout
from s1rt.runtime.families.laya.config import KINDS, LayaConfig, temperature_name
from s1rt.runtime.families.laya.prompt import Prompt, normalised, prompt_of
from s1rt.runtime.files.text import Json
from s1rt.runtime.plan import Block, Mode, ModelCard, Tree
from s1rt.runtime.tokenizer import characters_of, open_tokenizer
from s1rt.scoring.arrays import Ints
from s1rt.scoring.probabilities import HighestYes

_READ = ("instructions", "criteria", "over", "option_order")


class LayaPlanner:
    def __init__(self, config: LayaConfig, tokenizer: Tokenizer, overflow: Overflow) -> None:
        tokenizer.encode_special_tokens = True  # which means that their spelling is ordinary text
        self.config, self.name, self._tokenizer, self._overflow = config, config.name, tokenizer, overflow
        self.card = ModelCard(self.name, "unknown", "Laya, an encoder that answers typed questions.")
        self.presets = {name: cast(Question, normalised(each, ())) for name, each in config.presets.items()}
        noul = (*_READ, "labels", "threshold", "x_window_tokens")
        self.dialect = Dialect(
            {"noul": noul, "choice": _READ, "score": _READ}, self.presets, normalise=normalised
        )

    @classmethod
    def open(cls, folder: Path, graphs: Collection[str], options: Options, legacy: bool = False) -> Self:
        return cls(LayaConfig.read(folder), open_tokenizer(folder), options.overflow)

    def plan(self, body: object) -> LayaPlan:
        request, config = read_request(body, self.dialect, checked_state, self._overflow), self.config
        trees, scorers, blocks, cuts, dropped, counts, collapsed = list[Tree](), [], [], {}, {}, {}, {}
        characters = tokens = state_tokens = 0

        @cache
        def encode(text: str) -> Ints:
            nonlocal characters
            if (characters := characters + len(text)) > MAX_CHARACTERS:
                raise too_long((), f"A request may have {MAX_CHARACTERS:,} characters. Send it in parts.")
            # In training, the marker's spelling became a space.
            (encoding,) = self._tokenizer.encode_batch_fast(
                [text.replace(config.mask_text, " ")], add_special_tokens=False
            )
            return np.array(encoding.ids, np.int32)

        for question in request.questions:
            prompt, state = prompt_of(question, config, encode), _state_for(request.state, question)
            ids = encode(text_of(state))
            parts = self._parts(question, prompt, len(ids), keeps_end=isinstance(state, list | tuple))
            if (
                tokens := tokens + len(parts) * min(len(prompt.ids) + len(parts[0]) + 1, config.max_tokens)
            ) > MAX_TOKENS:
                raise too_long(
                    (), f"A request may need {MAX_TOKENS:,} tokens. Send fewer questions, or less text."
                )
            blocks.append(range(len(trees), len(trees) + len(parts)))
            trees += [
                self._tree(question, prompt, ids[part.start : part.stop], n) for n, part in enumerate(parts)
            ]
            scorers.append(self._scorer(question, prompt, blocks[-1], parts))
            state_tokens = max(state_tokens, len(ids))
            if question.window:
                counts[question.id] = len(parts)
            elif len(parts[0]) < len(ids):
                dropped[question.id] = len(ids) - len(parts[0])
            if cut := prompt.cut_tokens + dropped.get(question.id, 0):
                cuts[question.id] = cut
            if prompt.collapsed:
                collapsed[question.id] = prompt.collapsed
        usage: Json = {"state_tokens": state_tokens, "state_tokens_dropped": max(dropped.values(), default=0)}
        usage |= {"truncated": bool(dropped), "truncated_questions": [*dropped]}
        usage |= {"options": collapsed} if collapsed else {}
        return LayaPlan(
            self.name, request.questions, trees, scorers, tokens, cuts, {"x_windows": counts}, blocks, usage
        )

    def characters(self, state: str, tokens: range) -> tuple[int, int]:
        mask = self.config.mask_text
        masks = [
            found.start() - n * (len(mask) - 1) for n, found in enumerate(re.finditer(re.escape(mask), state))
        ]
        start, end = characters_of(self._tokenizer, state.replace(mask, " "), tokens)
        return start + (len(mask) - 1) * bisect_left(masks, start), end + (len(mask) - 1) * bisect_left(
            masks, end
        )

    def _parts(self, question: ParsedQuestion, prompt: Prompt, length: int, keeps_end: bool) -> list[range]:
        """Choose the state's tokens that a question reads, in one sequence or in a window each."""
        room = max(0, self.config.max_tokens - len(prompt.ids) - 1)
        if question.window and room:
            return windows(length, min(room, question.window))
        if length > room and not question.may_cut:
            raise too_long(
                ("state",),
                f"The state has {length:,} tokens, and question {quoted(question.id)} has room for {room:,}. "
                f"Shorten it, or {question.overflow_remedy}.",
            )
        return [range(max(0, length - room), length) if keeps_end else range(min(room, length))]

    def _tree(self, question: ParsedQuestion, prompt: Prompt, state: Ints, window: int) -> Tree:
        ids = np.concatenate([prompt.ids, state, [self.config.sep_id]], dtype=np.int32)[
            : self.config.max_tokens
        ]
        block = Block(f"{question.id} ({window + 1})", ids[:0], MarkerReadout(prompt.markers))
        return Tree(ids, (block,), token_types=np.full_like(ids, KINDS.index(question.kind)))

    def _scorer(
        self, question: ParsedQuestion, prompt: Prompt, blocks: range, parts: list[range]
    ) -> OptionScorer:
        setting = temperature_name(question.kind, len(prompt.names))
        given = question, prompt.names, blocks, self.config.temperatures[setting], setting
        if question.kind == "noul":
            return OptionScorer(
                *given, lambda logits: logits[:, :-1], HighestYes(1), windows=parts if question.window else ()
            )
        return OptionScorer(*given, lambda logits: logits[0, :-1])


def _state_for(state: object, question: ParsedQuestion) -> object:
    """Return what a question reads. If `over` names one key, that is its value alone."""
    read = keys_read(state, question)
    return (
        next(iter(read.values()))
        if question.fields.get("over") and isinstance(read, dict) and len(read) == 1
        else read
    )


def samples(mode: Mode, planner: LayaPlanner) -> dict[str, Json]:
    teams = {"billing": "charges and refunds", "shipping": "late parcels", "other": None}
    team: Json = {"team": {"type": "choice", "instructions": "Which team should answer?", "criteria": teams}}
    urgent: Json = {"urgent": {"type": "noul", "instructions": "Does this need an answer today?"}}
    levels = ["calm", "annoyed", "angry"]
    mood: Json = {"mood": {"type": "score", "instructions": "How does the writer feel?", "criteria": levels}}

    def request(state: object, questions: Json) -> Json:
        cut = {name: {**question, "overflow": "truncate"} for name, question in questions.items()}
        return {"model": planner.name, "state": state, "questions": cut}

    requests = {"ticket": request(TEXTS["ticket"], team)}
    if mode != "fast":
        own = {name: {"preset": name} for name in [*planner.presets][:3]}
        requests["kinds"] = request(TEXTS["mixed"], own | team | urgent | mood)
        requests["messages"] = request([{"role": "user", "content": TEXTS["scripts"]}], urgent | mood)
        requests["longest"] = request(REPORT * (planner.config.max_tokens // 128 + 1), team)
    return requests
