"""Checks a request against what a classifier can read, and lays it out as texts or pairs."""

from collections.abc import Callable, Collection, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np

from s1rt.runtime.api.request import (
    MAX_CHARACTERS,
    Kind,
    Question,
    Request,
    read_request,
    text_of,
    windows,
)
from s1rt.runtime.errors import BundleError
from s1rt.runtime.families.classifier.config import LABELS, TOKENIZER, ClassifierConfig, entailment_of
from s1rt.runtime.families.classifier.plan import (
    ClassifierPlan,
    HighestYes,
    OptionScorer,
    Scorer,
    SpanScorer,
    TextReadout,
    TokenReadout,
)
from s1rt.runtime.families.classifier.tokens import ClassifierTokenizer
from s1rt.runtime.files.tokenizer import read_tokenizer
from s1rt.runtime.plan import Block, ModelCard, Readout, Tree
from s1rt.runtime.requests.json_checks import quoted
from s1rt.runtime.requests.refusals import Location, Overflow, invalid, too_long
from s1rt.scoring.arrays import Doubles, Ints
from s1rt.scoring.probabilities import sigmoid, softmax
from s1rt.scoring.tags import Tags

MAX_TOKENS = 2**20
"""Of one request, with each question's texts, windows and pairs counted."""
HYPOTHESIS = "This text is about {}."

_NO_TOKENS = np.empty(0, np.int32)
_NOUL = ("no", "yes")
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
        own: dict[str, Kind] = {LABELS: "choice" if config.task == "single_label" else "set"}
        kinds: dict[str, dict[str, Kind]] = {"nli": {}, "tokens": {LABELS: "span"}}
        nouls: dict[str, Kind] = dict.fromkeys(config.labels, "noul")
        self.presets = kinds.get(config.task, own | nouls | own)
        """The kind of each question that comes with the model. A fixed-label model answers no other."""

    @classmethod
    def open(cls, folder: Path, graphs: Collection[str], legacy: bool = False, **options: Any) -> Self:
        config, tokenizer = ClassifierConfig.read(folder), read_tokenizer(folder / TOKENIZER, BundleError)
        return cls(config, ClassifierTokenizer(tokenizer, config), options.get("overflow", "error"))

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def card(self) -> ModelCard:
        return ModelCard(self.name, "unknown", f"{_DESCRIPTIONS[self.config.task]}.")

    def plan(self, body: object) -> ClassifierPlan:
        layout = _Layout(self, read_request(body))
        scorers = [layout.scorer(text_of(name), each) for name, each in layout.request.questions.items()]
        return ClassifierPlan(self.name, layout.request, layout.trees, scorers, layout.unread, layout.windows)


class _Layout:
    """Collects one request's sequences. Questions that need the same one share it."""

    def __init__(self, planner: ClassifierPlanner, request: Request) -> None:
        self.request = request
        self.trees: list[Tree] = []
        self.unread: dict[str, int] = {}
        self.windows: dict[str, int] = {}
        self._planner, self._config, self._tokenizer = planner, planner.config, planner.tokenizer
        self._places: dict[bytes, int] = {}
        self._encoded: dict[str, Ints] = {}
        self._tokens = self._characters = 0

    def scorer(self, name: str, question: Question) -> Scorer:
        kind = self._kind(question, ("questions", name))
        if kind == "span":
            return self._spans(name, question)
        return (
            self._pairs(name, question, kind)
            if self._config.task == "nli"
            else self._fixed(name, question, kind)
        )

    def _kind(self, question: Question, where: Location) -> Kind:
        """Tell what kind a question is, and refuse all in it that would have no effect."""
        presets, nli = self._planner.presets, self._config.task == "nli"
        kind: Kind | None = (
            question.type if nli and question.preset is None else presets.get(question.preset or "")
        )
        if nli and kind in (None, "span"):
            raise invalid(
                where, "an NLI model has no presets and finds no spans; ask a choice, set, score or noul"
            )
        if kind is None or question.type not in (None, kind):
            known = ", ".join(map(quoted, list(presets)[:20]))
            raise invalid(
                where, f'this model has fixed labels and reads no question; give a "preset": {known}'
            )
        applies = {
            "instructions": nli,
            "criteria": nli or kind == "span",
            "x_hypothesis": nli and kind != "noul",
            "threshold": kind in ("set", "span"),
            "x_split_words": kind == "span" or not question.x_split_words,
            "x_window_tokens": kind == "span" or self._overflow(question, kind) == "window",
            "overflow": kind in ("noul", "span") or question.overflow != "window",
        }
        for field in (field for field, fits in applies.items() if not fits):
            if getattr(question, field) is not None:
                raise invalid(
                    (*where, field), f"this would have no effect on this model's {kind}; leave it out"
                )
        return kind

    def _overflow(self, question: Question, kind: Kind) -> Overflow:
        overflow = question.overflow or self._planner.overflow
        refused = (overflow == "window" and kind != "noul") or (
            overflow == "truncate" and question.require_full_input
        )
        return "error" if refused else overflow

    def _fixed(self, name: str, question: Question, kind: Kind) -> OptionScorer:
        labels, room = self._config.labels, self._config.max_tokens - self._tokenizer.single.size
        blocks = [self._add_text(name, ids) for ids in self._fitted(name, question, kind, room)]
        if kind != "noul":
            return self._scorer(name, question, kind, labels, blocks, lambda z: z[0])
        index = labels.index(question.preset)
        if self._config.task == "single_label":
            return self._scorer(name, question, kind, _NOUL, blocks, lambda z: z, yes=index)
        return self._scorer(name, question, kind, _NOUL, blocks, lambda z: z[:, [index]] * [0, 1])

    def _pairs(self, name: str, question: Question, kind: Kind) -> OptionScorer:
        hypotheses = _hypotheses(question, kind, ("questions", name))
        encoded = [self._ids(text) for text in hypotheses.values()]
        room = self._config.max_tokens - self._tokenizer.pair.size - max(map(len, encoded))
        if room < 1:
            raise too_long(("questions", name), "A hypothesis leaves no room for the text. Shorten it.")
        texts = self._fitted(name, question, kind, room)
        blocks = [self._add_text(name, text, hypothesis) for text in texts for hypothesis in encoded]
        against, entailment = entailment_of(self._config.labels) or (0, 1)
        if kind == "noul":
            return self._scorer(name, question, kind, _NOUL, blocks, lambda z: z[:, [against, entailment]])
        weight = kind == "set"  # only there does an option stand alone, against its own contradiction
        return self._scorer(
            name,
            question,
            kind,
            tuple(hypotheses),
            blocks,
            lambda z: z[:, entailment] - weight * z[:, against],
        )

    def _scorer(
        self,
        name: str,
        question: Question,
        kind: Kind,
        names: tuple[str, ...],
        blocks: Sequence[int],
        select: Callable[[Doubles], Doubles],
        yes: int = 1,
    ) -> OptionScorer:
        link = HighestYes(yes) if kind == "noul" else sigmoid if kind == "set" else softmax
        setting = kind if self._config.task == "nli" else LABELS
        temperature = self._config.temperatures.get(setting, 1.0)
        threshold = self._threshold(question) if kind == "set" else (None, None)
        if kind == "set" and (taken := self.request.questions.keys() & {f"{name}.{each}" for each in names}):
            raise invalid(
                ("questions", min(taken)), f"the set {quoted(name)} answers under this id; rename it"
            )
        return OptionScorer(name, kind, names, blocks, select, link, setting, temperature, *threshold)

    def _threshold(self, question: Question) -> tuple[float, str | None]:
        """Return a threshold, and its name in the calibration if that is where it comes from."""
        if question.threshold is not None:
            return question.threshold, None
        return self._config.thresholds.get(LABELS, 0.5), None if self._config.task == "nli" else LABELS

    def _fitted(self, name: str, question: Question, kind: Kind, room: int) -> list[Ints]:
        """Tokenise what a question reads: as windows of `room` tokens, or whole if it fits or may be cut."""
        ids = self._ids(self.request.text(question.over, ("questions", name)))
        overflow = self._overflow(question, kind)
        if overflow == "window":
            ranges = windows(len(ids), min(room, question.x_window_tokens or room))
            self.windows[name] = len(ranges)
            return [ids[each.start : each.stop] for each in ranges]
        if len(ids) > room:
            if overflow == "error":
                remedy = '"window" reads all of it' if kind == "noul" else '"truncate" reads only its start'
                raise too_long(
                    ("state",),
                    f"The text has {len(ids):,} tokens, and question {quoted(name)} has room for {room:,}. "
                    f"Shorten it, or set overflow: {remedy}.",
                )
            self.unread[name] = len(ids) - room
        return [ids]

    def _spans(self, name: str, question: Question) -> SpanScorer:
        """Tag each text in windows. A word takes its logits from the one whose edges are furthest from it."""
        where, known, template = ("questions", name), self._planner.tags.labels, self._tokenizer.single
        options = dict.fromkeys(known) if question.criteria is None else question.options(where)
        if not options or options.keys() - known.keys() or any(options.values()):
            raise invalid(
                (*where, "criteria"), f"give some of the model's labels, undescribed: {', '.join(known)}"
            )
        room = self._config.max_tokens - template.size
        texts = self.request.texts(question.over, where)
        inputs, ranges, breaks, blocks, origin = {}, [], [], [], 0
        for input, text in texts.items():
            self._count(characters=len(text))
            words = self._tokenizer.words(text, question.x_split_words)
            own = windows(len(words.ids), min(room, question.x_window_tokens or room))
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
            self._planner.tags,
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


def _hypotheses(question: Question, kind: Kind, where: Location) -> dict[str, str]:
    """Write what an NLI model is to hold against the text, for each option by its name."""
    template = question.x_hypothesis
    if template is not None and template.count("{}") != 1:
        raise invalid((*where, "x_hypothesis"), "the template must hold {} once, for the option")
    if kind == "noul":
        true = question.criteria.get("true") if isinstance(question.criteria, dict) else None
        if not (statement := _described(question.instructions) or _described(true)):
            raise invalid((*where, "instructions"), "give the statement that may be true of the text")
        return {"yes": statement}
    if kind == "score":
        levels = list(map(_described, question.criteria)) if isinstance(question.criteria, list) else []
        if len(levels) < 2 or len(set(filter(None, levels))) < len(levels):
            raise invalid(
                (*where, "criteria"), "give a list of two or more levels, each with a text of its own"
            )
        return {level: (template or "{}").replace("{}", level) for level in levels}
    options = question.options(where)
    if len(options) < (least := 1 if kind == "set" else 2):
        raise invalid((*where, "criteria"), f"a {kind} needs {least} or more options")
    return {
        name: _described(text) or (template or HYPOTHESIS).replace("{}", name)
        for name, text in options.items()
    }


def _described(content: object) -> str:
    """Return some content as text, which is empty if it says nothing."""
    return "" if content is None or not text_of(content).strip() else text_of(content)
