"""Checks a request against what a classifier can read, and lays it out as texts or pairs."""

from collections.abc import Callable, Collection, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Self

import numpy as np

from s1rt.runtime.api.json_checks import quoted
from s1rt.runtime.api.refusals import too_long
from s1rt.runtime.api.request import (
    NO_YES,
    ParsedQuestion,
    read_request,
    refuse_taken_ids,
    windows,
)
from s1rt.runtime.api.response import OptionScorer, SystemOnePlan
from s1rt.runtime.api.types import Overflow
from s1rt.runtime.families.classifier.config import LABELS, ClassifierConfig, entailment_of
from s1rt.runtime.families.classifier.readouts import SpanScorer, TextReadout, TokenReadout
from s1rt.runtime.families.classifier.request import (
    dialect_of,
    hypotheses_of,
    joined_text,
    texts_of,
)
from s1rt.runtime.families.classifier.tokens import ClassifierTokenizer
from s1rt.runtime.families.contract import Options
from s1rt.runtime.families.encoders import MAX_CHARACTERS, MAX_TOKENS, checked_state
from s1rt.runtime.plan import Block, ModelCard, Readout, Tree
from s1rt.runtime.tokenizer import characters_of, open_tokenizer
from s1rt.scoring.arrays import Doubles, Ints
from s1rt.scoring.probabilities import HighestYes, sigmoid, softmax
from s1rt.scoring.tags import Tags

_NO_TOKENS = np.empty(0, np.int32)
_DESCRIPTIONS = {
    "single_label": "A text classifier",
    "multi_label": "A text classifier with independent labels",
    "tokens": "An entity tagger",
    "nli": "An NLI model, which answers questions zero-shot",
}


class ClassifierPlanner:
    def __init__(self, config: ClassifierConfig, tokenizer: ClassifierTokenizer, overflow: Overflow) -> None:
        self.config, self.tokenizer, self.overflow = config, tokenizer, overflow
        self.tags = Tags.named(config.labels)
        self.dialect = dialect_of(config)
        self.presets = self.dialect.presets

    @classmethod
    def open(cls, folder: Path, graphs: Collection[str], options: Options, legacy: bool = False) -> Self:
        config = ClassifierConfig.read(folder)
        return cls(config, ClassifierTokenizer(open_tokenizer(folder), config), options.overflow)

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def card(self) -> ModelCard:
        return ModelCard(self.name, "unknown", f"{_DESCRIPTIONS[self.config.task]}.")

    def plan(self, body: object) -> SystemOnePlan:
        request = read_request(body, self.dialect, checked_state, self.overflow)
        layout = _Layout(self, request.state)
        scorers = [layout.scorer(question) for question in request.questions]
        sets = (each for each in scorers if isinstance(each, OptionScorer) and each.question.kind == "set")
        refuse_taken_ids({each.question.id: each.names for each in sets}, request)
        tokens = sum(len(tree.prefix) for tree in layout.trees)
        notes = {"x_windows": {id: len(own) for id, own in layout.windows.items()}}
        return SystemOnePlan(self.name, request.questions, layout.trees, scorers, tokens, layout.cuts, notes)

    def characters(self, state: str, tokens: range) -> tuple[int, int]:
        return characters_of(self.tokenizer.tokenizer, state, tokens)


class _Layout:
    """Collects one request's sequences, as trees with one empty block.

    Questions share those that are equal.
    """

    def __init__(self, planner: ClassifierPlanner, state: object) -> None:
        self.trees: list[Tree] = []
        self.cuts: dict[str, int] = {}
        self.windows: dict[str, list[range]] = {}
        self._state, self._tags = state, planner.tags
        self._config, self._tokenizer = planner.config, planner.tokenizer
        self._places: dict[bytes, int] = {}
        self._encoded: dict[str, Ints] = {}
        self._tokens = self._characters = 0

    def scorer(self, question: ParsedQuestion) -> OptionScorer | SpanScorer:
        if question.kind == "span":
            return self._spans(question)
        return self._pairs(question) if self._config.task == "nli" else self._fixed(question)

    def _fixed(self, question: ParsedQuestion) -> OptionScorer:
        labels, room = self._config.labels, self._config.max_tokens - self._tokenizer.single.size
        blocks = [self._add_text(question.id, ids) for ids in self._fitted(question, room)]
        if question.kind != "noul":
            return self._scorer(question, labels, blocks, lambda z: z[0])
        index = labels.index(question.fields["preset"])
        if self._config.task == "single_label":
            return self._scorer(question, NO_YES, blocks, lambda z: z, yes=index)
        return self._scorer(question, NO_YES, blocks, lambda z: z[:, [index]] * [0, 1])

    def _pairs(self, question: ParsedQuestion) -> OptionScorer:
        hypotheses = hypotheses_of(question)
        encoded = [self._ids(text) for text in hypotheses.values()]
        room = self._config.max_tokens - self._tokenizer.pair.size - max(map(len, encoded))
        if room < 1:
            raise too_long(question.location, "A hypothesis leaves no room for the text. Shorten it.")
        texts = self._fitted(question, room)
        blocks = [self._add_text(question.id, text, hypothesis) for text in texts for hypothesis in encoded]
        against, entailment = entailment_of(self._config.labels) or (0, 1)
        if question.kind == "noul":
            return self._scorer(question, NO_YES, blocks, lambda z: z[:, [against, entailment]])
        weight = (
            question.kind == "set"
        )  # only there does an option stand alone, against its own contradiction
        return self._scorer(
            question, tuple(hypotheses), blocks, lambda z: z[:, entailment] - weight * z[:, against]
        )

    def _scorer(
        self,
        question: ParsedQuestion,
        names: tuple[str, ...],
        blocks: Sequence[int],
        select: Callable[[Doubles], Doubles],
        yes: int = 1,
    ) -> OptionScorer:
        kind = question.kind
        link = HighestYes(yes) if kind == "noul" else sigmoid if kind == "set" else softmax
        setting = kind if self._config.task == "nli" else LABELS
        temperature = self._config.temperatures.get(setting, 1.0)
        threshold, source = self._threshold(question) if kind == "set" else (None, None)
        return OptionScorer(
            question,
            names,
            blocks,
            temperature,
            setting,
            select,
            link,
            threshold,
            source,
            self.windows.get(question.id, ()),
        )

    def _threshold(self, question: ParsedQuestion) -> tuple[float, str | None]:
        """Return a threshold, and its name in the calibration if that is where it comes from."""
        if (given := question.fields.get("threshold")) is not None:
            return given, None
        return self._config.thresholds.get(LABELS, 0.5), None if self._config.task == "nli" else LABELS

    def _fitted(self, question: ParsedQuestion, room: int) -> list[Ints]:
        """Tokenise what a question reads: as windows of `room` tokens, or whole if it fits or may be cut."""
        ids = self._ids(joined_text(self._state, question))
        if question.window:
            ranges = windows(len(ids), min(room, question.window))
            self.windows[question.id] = ranges
            return [ids[each.start : each.stop] for each in ranges]
        if len(ids) > room:
            if not question.may_cut:
                raise too_long(
                    ("state",),
                    f"The text has {len(ids):,} tokens, and question {quoted(question.id)} has room for "
                    f"{room:,}. Shorten it, or {question.overflow_remedy}.",
                )
            self.cuts[question.id] = len(ids) - room
        return [ids]

    def _spans(self, question: ParsedQuestion) -> SpanScorer:
        """Tag each text in windows. A word takes its logits from the one whose edges are furthest from it."""
        name, fields, known, template = (
            question.id,
            question.fields,
            self._tags.labels,
            self._tokenizer.single,
        )
        options = question.options(fewest=1) if "criteria" in fields else dict.fromkeys(known)
        if options.keys() - known.keys() or any(options.values()):
            raise question.invalid(
                "criteria", f"give some of the model's labels, undescribed: {', '.join(known)}"
            )
        room = self._config.max_tokens - template.size
        texts = texts_of(self._state, question)
        inputs, ranges, breaks, blocks, origin = {}, [], [], [], 0
        for input, text in texts.items():
            self._count(characters=len(text))
            words = self._tokenizer.words(text, bool(fields.get("x_split_words")))
            own = windows(len(words.ids), min(room, fields.get("x_window_tokens") or room))
            edges = words.firsts.searchsorted([(a.stop + b.start) // 2 for a, b in pairwise(own)])
            for window, firsts in zip(own, np.split(words.firsts, edges), strict=True):
                if firsts.size:
                    ids = template.ids(words.ids[window.start : window.stop])
                    self._count(tokens=len(ids))
                    blocks.append(
                        self._add(name, ids, None, TokenReadout(firsts + (template.first - window.start)))
                    )
            inputs[input] = origin, origin + len(text)
            ranges.append(words.ranges + origin)
            breaks.append(words.firsts == 0)
            origin += len(text) + 1
        return SpanScorer(
            name,
            tuple(options),
            self._tags,
            "\n".join(texts.values()),
            inputs,
            np.concatenate(ranges),
            np.concatenate(breaks),
            blocks,
            self._config.temperatures.get(LABELS, 1.0),
            *self._threshold(question),
        )

    def _ids(self, text: str) -> Ints:
        if text not in self._encoded:
            self._count(characters=len(text))
            self._encoded[text] = self._tokenizer.ids(text)
        return self._encoded[text]

    def _add_text(self, name: str, text: Ints, *hypothesis: Ints) -> int:
        """Return the block that classifies as much of a text as fits, alone or with a hypothesis."""
        template = self._tokenizer.pair if hypothesis else self._tokenizer.single
        texts = text[: self._config.max_tokens - template.size - sum(map(len, hypothesis))], *hypothesis
        ids = template.ids(*texts)
        self._count(tokens=len(ids))
        if (key := ids.tobytes()) not in self._places:
            types = template.types(*texts) if self._config.token_types else None
            self._places[key] = self._add(name, ids, types, TextReadout(len(ids) * self._config.averages))
        return self._places[key]

    def _add(self, name: str, ids: Ints, types: Ints | None, readout: Readout) -> int:
        block = Block(f"{name} ({len(self.trees) + 1})", _NO_TOKENS, readout)
        self.trees.append(Tree(ids, (block,), token_types=types))
        return len(self.trees) - 1

    def _count(self, characters: int = 0, tokens: int = 0) -> None:
        self._characters += characters
        self._tokens += tokens
        if self._characters > 2 * MAX_CHARACTERS or self._tokens > MAX_TOKENS:
            raise too_long(
                (),
                f"A request may need {MAX_TOKENS:,} tokens, from {2 * MAX_CHARACTERS:,} characters. "
                "Send fewer questions or options, or less text.",
            )
