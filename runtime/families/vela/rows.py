"""Lays a request out as trees of tokens.

A row is one sequence of the published runtime, and must fit the context length. It holds all parts, and
either the questions about options with the first span question, or one further span question, or one window
of a long span target. Rows decide where text is cut and what usage is reported. Fewer tokens are computed
than reported: rows with equal prefixes share a tree, and blocks that nothing reads are left out.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from s1rt.runtime.errors import RequestError
from s1rt.runtime.families.vela.answers import Answer, OptionScorer, Scorer, SpanScorer, Words
from s1rt.runtime.families.vela.budget import ContextBudget, Demand
from s1rt.runtime.families.vela.prompt import SLICE_CHARACTERS, QuestionTokens
from s1rt.runtime.families.vela.readouts import AXIS_LIMITS, OptionReadout, SpanReadout
from s1rt.runtime.families.vela.refusals import (
    MAX_TOKENS,
    MAX_WORD_SCORES,
    invalid,
    limit_characters,
    too_long,
    uncalibrated,
)
from s1rt.runtime.families.vela.request import Question, Request
from s1rt.runtime.families.vela.routing import Route, Routing
from s1rt.runtime.plan import Block, Readout, Tree
from s1rt.scoring.arrays import Floats, Ints
from s1rt.scoring.vela.calibration import Calibration, UncalibratedError
from s1rt.scoring.vela.windows import WINDOW_ABOVE, plan_windows
from s1rt.scoring.vela.words import align_words, split_words, units_of


@dataclass(frozen=True, eq=False)
class RequestLayout:
    trees: tuple[Tree, ...]
    scorers: tuple[Scorer, ...]
    """One per question, in the request's order."""
    part_tokens: dict[str, int]
    truncated: dict[str, int]
    """For each part that was cut, the most tokens of it that any one question did not see."""
    input_tokens: int
    rows: int
    """The number of rows, not counting those of windows."""

    @property
    def blocks(self) -> list[Block]:
        return [block for tree in self.trees for block in tree.blocks]

    def answers(self, logits: Sequence[Floats]) -> list[Answer]:
        by_name = {block.name: values for block, values in zip(self.blocks, logits, strict=True)}
        return [scorer.answer(by_name) for scorer in self.scorers]


class _Forest:
    """Collects blocks under their prefixes, within the limit on tokens."""

    def __init__(self) -> None:
        self._trees: dict[bytes, tuple[Ints, list[Block]]] = {}
        self._names: set[str] = set()
        self._tokens = 0

    def charge(self, tokens: int) -> None:
        self._tokens += tokens
        if self._tokens > MAX_TOKENS:
            raise _too_many_tokens()

    def add(self, prefix: Ints, name: str, ids: Ints, readout: Readout) -> str:
        """Add a block and return its name, which differs from `name` if that is taken."""
        _, blocks = self._trees.setdefault(prefix.tobytes(), (prefix, []))
        self.charge(len(ids) if blocks else len(prefix) + len(ids))
        while name in self._names:  # a question's id may read like another's window
            name += "'"
        self._names.add(name)
        blocks.append(Block(name, ids, readout))
        return name

    def trees(self) -> tuple[Tree, ...]:
        return tuple(Tree(prefix, tuple(blocks), causal=True) for prefix, blocks in self._trees.values())


@dataclass(frozen=True, eq=False)
class _Row:
    prefix: Ints
    kept: dict[str, Ints]


@dataclass(frozen=True, eq=False)
class _SpanQuestion:
    question: Question
    role: str
    route: Route
    tokens: QuestionTokens


class LayoutBuilder:
    """Lays out one request."""

    def __init__(
        self, request: Request, budget: ContextBudget, calibration: Calibration, routing: Routing
    ) -> None:
        _check_sizes(request)
        self._request = request
        self._budget = budget
        self._prompt = budget.prompt
        self._calibration = calibration
        self._routing = routing
        self._forest = _Forest()
        self._scorers: dict[str, Scorer] = {}
        self._input_tokens = 0
        self._word_scores = 0
        self._lost = dict.fromkeys(request.parts, 0)
        self._parts: dict[str, Ints] = {}
        self._words: dict[str, Words] = {}

    def build(self) -> RequestLayout:
        questions = self._request.questions
        spans = [question for question in questions if question.task == "span"]
        options, demand = [], Demand()
        for question in questions:
            if question.task != "span":
                tokens = self._prompt.question(question, question.entries)
                demand = demand.with_options(tokens, question.targets)
                self._budget.check(demand)
                options.append((question, tokens))
        self._tokenise_parts({_target_of(question) for question in spans})

        self._add_row(options, demand, spans[0] if spans else None)
        for question in spans[1:]:
            self._add_row([], Demand(), question)
        return RequestLayout(
            trees=self._forest.trees(),
            scorers=tuple(self._scorers[question.id] for question in questions),
            part_tokens={role: len(ids) for role, ids in self._parts.items()},
            truncated={role: lost for role, lost in self._lost.items() if lost},
            input_tokens=self._input_tokens,
            rows=max(1, len(spans)),
        )

    def _tokenise_parts(self, span_targets: set[str]) -> None:
        for role, text in self._request.parts.items():
            if role not in span_targets:
                self._parts[role] = self._prompt.encode(text)
                continue
            if len(text) > SLICE_CHARACTERS and self._prompt.exceeds(text, MAX_TOKENS):
                raise _too_many_tokens()  # its windows would fail too, but after much more work
            self._parts[role], token_ranges = self._prompt.encode_with_ranges(text)
            ranges, firsts = align_words(split_words(text), token_ranges)
            self._words[role] = Words(text, ranges, firsts, units_of(text, ranges))

    def _add_row(
        self, options: list[tuple[Question, QuestionTokens]], demand: Demand, question: Question | None
    ) -> None:
        span = self._prepare_span(question) if question else None
        windowed = span is not None and len(self._parts[span.role]) > WINDOW_ABOVE
        if span:
            demand = demand.with_span(span.tokens, span.role, repeats=not windowed)
        row = self._fit(self._parts, demand)
        if options or not windowed:
            self._note_cuts(row)
        for option in options:
            self._add_options(row, *option)
        if span and windowed:
            self._input_tokens += len(span.tokens)  # usage counts this block, though windows replace it
            self._add_windows(span)
        elif span:
            blocks = self._add_span(row, span, span.question.id, 0)
            words = self._words[span.role]
            self._add_span_scorer(span, words[words.between(0, len(row.kept[span.role]))], blocks, 0)

    def _fit(self, parts: Mapping[str, Ints], demand: Demand) -> _Row:
        counts = self._budget.fit({role: len(ids) for role, ids in parts.items()}, demand)
        kept = {role: ids[: counts[role]] for role, ids in parts.items()}
        prefix = self._prompt.prefix(kept)
        self._input_tokens += len(prefix)
        return _Row(prefix, kept)

    def _note_cuts(self, row: _Row, windowed_role: str | None = None) -> None:
        for role, ids in row.kept.items():
            if role != windowed_role:
                self._lost[role] = max(self._lost[role], len(self._parts[role]) - len(ids))

    def _add_options(self, row: _Row, question: Question, tokens: QuestionTokens) -> None:
        ids = np.concatenate((tokens.opening, tokens.ending))
        self._input_tokens += len(ids)
        in_set = question.task == "set"
        before = len(row.prefix) - 1
        readout = OptionReadout(tokens.edges[1:] + before, before + len(ids), in_set)
        name = self._forest.add(row.prefix, question.id, ids, readout)
        threshold = question.threshold
        if in_set and threshold is None:
            try:
                threshold = self._calibration.set_threshold(question.id)
            except UncalibratedError as missing:
                raise uncalibrated(question.location, missing) from missing
        temperature = getattr(self._calibration.temperature, question.task)
        self._scorers[question.id] = OptionScorer(question, name, temperature, threshold)

    def _prepare_span(self, question: Question) -> _SpanQuestion:
        role = _target_of(question)
        route = self._routing.route(question, len(self._parts[role]))
        return _SpanQuestion(question, role, route, self._prompt.question(question, route.entries))

    def _add_windows(self, span: _SpanQuestion) -> None:
        target, words = self._parts[span.role], self._words[span.role]
        demand = Demand().with_span(span.tokens, span.role, repeats=True)
        windows = plan_windows(words.first_tokens, len(target))
        blocks: dict[str, slice] = {}
        seen, lost = windows[0][0], 0
        for number, (start, end) in enumerate(windows, 1):
            row = self._fit(self._parts | {span.role: target[start:end]}, demand)
            self._note_cuts(row, span.role)
            blocks |= self._add_span(row, span, f"{span.question.id} (window {number})", start)
            lost += max(0, start - seen)
            seen = max(seen, start + len(row.kept[span.role]))
        self._lost[span.role] = max(self._lost[span.role], lost + len(target) - seen)
        self._add_span_scorer(span, words, blocks, len(windows))

    def _add_span(self, row: _Row, span: _SpanQuestion, name: str, start: int) -> dict[str, slice]:
        """Add the block for a row whose target begins at token `start`. Returns the words that it scores."""
        target, words = row.kept[span.role], self._words[span.role]
        ids, copy = self._prompt.span_block(span.tokens, span.role, target)
        self._input_tokens += len(ids)
        scored = words.between(start, start + len(target))
        if scored.start == scored.stop:
            self._forest.charge(len(ids))  # it is not run, but the limit also bounds the work of planning
            return {}
        edges = span.tokens.edges + len(row.prefix)
        readout = SpanReadout(
            "span_broad" if span.route.head == "broad" else "span_router",
            words.first_tokens[scored] + (len(row.prefix) + copy - start),
            np.column_stack((edges[:-1], edges[1:] - 1)),
        )
        return {self._forest.add(row.prefix, name, ids, readout): scored}

    def _add_span_scorer(
        self, span: _SpanQuestion, words: Words, blocks: dict[str, slice], windows: int
    ) -> None:
        self._word_scores += len(words) * span.tokens.entries
        if self._word_scores > MAX_WORD_SCORES:
            message = (
                f"words times labels may come to {MAX_WORD_SCORES:,}; shorten the text or use fewer labels"
            )
            raise too_long(("questions",), message)
        self._scorers[span.question.id] = SpanScorer(span.question, span.route, words, blocks, windows)


def _too_many_tokens() -> RequestError:
    message = f"the request needs over {MAX_TOKENS:,} tokens; send less text or fewer span questions"
    return too_long(("questions",), message)


def _target_of(question: Question) -> str:
    if len(question.targets) > 1:
        roles = " and ".join(question.targets)
        message = f"a span question reads one part, not {roles}; ask one question for each"
        raise invalid((*question.location, "over"), message)
    return question.targets[0]


def _check_sizes(request: Request) -> None:
    limit_characters(sum(map(len, request.parts.values())), request.parts_key)
    characters = 0
    for question in request.questions:
        entries = question.entries
        characters += (
            len(question.text) + sum(map(len, entries)) + sum(map(len, filter(None, entries.values())))
        )
        if question.task == "span" and len(entries) > AXIS_LIMITS["labels"]:
            raise too_long(question.location, f"a span question may have {AXIS_LIMITS['labels']:,} labels")
    limit_characters(characters, "questions")
