"""Lays a request out as trees of tokens.

A row is one sequence of the published runtime, and must fit the context length. It holds all parts, and
either the questions about options with the first span question, or one further span question, or one window
of a long target. Rows decide where text is cut and what usage is reported. Fewer tokens are computed
than reported: rows with equal prefixes share a tree, and blocks that nothing reads are left out.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from s1rt.runtime.api.refusals import invalid, too_long
from s1rt.runtime.api.types import SMALLEST_WINDOW
from s1rt.runtime.families.vela.answers import Answer, EntryScorer, Scorer, SpanScorer, Words
from s1rt.runtime.families.vela.budget import ContextBudget, Demand, plan_noul_windows
from s1rt.runtime.families.vela.parts import Part, PartEncoder
from s1rt.runtime.families.vela.prompt import QuestionTokens
from s1rt.runtime.families.vela.readouts import AXIS_LIMITS, OptionReadout, SpanReadout
from s1rt.runtime.families.vela.request import (
    MAX_WORD_SCORES,
    ReplyBudget,
    VelaQuestion,
    VelaRequest,
    json_size,
    limit_characters,
    too_many_tokens,
    uncalibrated,
)
from s1rt.runtime.families.vela.routing import Route, Routing
from s1rt.runtime.plan import Block, Readout, Tree
from s1rt.scoring.arrays import Floats, Ints
from s1rt.scoring.vela.calibration import Calibration, UncalibratedError
from s1rt.scoring.vela.windows import WINDOW_ABOVE, plan_windows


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


class Forest:
    """Collects blocks under their prefixes, within a limit on tokens."""

    def __init__(self, max_tokens: int) -> None:
        self._trees: dict[bytes, tuple[Ints, list[Block]]] = {}
        self._names: set[str] = set()
        self._last_pass: dict[bytes, int] = {}
        self._tokens = 0
        self._max_tokens = max_tokens

    def charge(self, tokens: int) -> None:
        self._tokens += tokens
        if self._tokens > self._max_tokens:
            raise too_many_tokens(self._max_tokens)

    def charge_repeat(self, prefix: Ints, block: int, capacity: int) -> None:
        """Charge a prefix again if a block of so many tokens would need another pass, which repeats it."""
        taken = self._last_pass.get(key := prefix.tobytes(), 0)
        if taken and len(prefix) + taken + block > capacity:
            self.charge(len(prefix))
            taken = 0
        self._last_pass[key] = taken + block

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
        return tuple(Tree(prefix, tuple(blocks), trim=True) for prefix, blocks in self._trees.values())


_SPAN_BYTES = 64
"""What a span takes in a reply, besides its label, its text and the name of its input."""


@dataclass(frozen=True, eq=False)
class _Row:
    prefix: Ints
    kept: dict[str, Ints]


@dataclass(frozen=True, eq=False)
class _SpanQuestion:
    question: VelaQuestion
    parts: Mapping[str, Part]
    role: str
    words: Words
    route: Route
    tokens: QuestionTokens


class LayoutBuilder:
    """Lays out one request, which may compute at most `max_tokens`."""

    def __init__(
        self,
        request: VelaRequest,
        budget: ContextBudget,
        calibration: Calibration,
        routing: Routing,
        max_tokens: int,
    ) -> None:
        _check_sizes(request)
        self._request = request
        self._budget = budget
        self._prompt = budget.prompt
        self._calibration = calibration
        self._routing = routing
        self._encoder = PartEncoder(request, budget.prompt, max_tokens)
        self._forest = Forest(max_tokens)
        self._reply = ReplyBudget(request.reply_bytes)
        self._scorers: dict[str, Scorer] = {}
        self._input_tokens = 0
        self._word_scores = 0
        self._lost: dict[str, int] = dict.fromkeys(request.parts, 0)
        self._parts: dict[str, Part] = {}

    def build(self) -> RequestLayout:
        questions = self._request.questions
        options, demand = [], Demand()
        for question in questions:
            if question.task != "span" and not question.window:
                tokens = self._budget.question_tokens(question, question.entries)
                demand = demand.with_options(tokens, question)
                self._budget.check(demand)
                options.append((question, tokens))
        self._parts, own_part = self._encoder.parts(), self._encoder.own_part()

        spans = [q for q in questions if q.task == "span" and q.reading.own_text is None]
        if options or spans:
            self._add_row(self._parts, options, demand, spans[0] if spans else None)
        for question in spans[1:]:
            self._add_row(self._parts, [], Demand(), question)
        for question in questions:
            if question.window:
                self._add_noul_windows(question, question.window)
            elif own_part and question.reading.own_text is not None:
                self._add_row({question.targets[0]: own_part}, [], Demand(), question)
        truncated = {role: lost for role, lost in self._lost.items() if lost}
        return RequestLayout(
            trees=self._forest.trees(),
            scorers=tuple(self._scorers[question.id] for question in questions),
            part_tokens={role: part.count for role, part in self._parts.items()},
            truncated=truncated,
            input_tokens=self._input_tokens,
            rows=max(1, len(spans)),
        )

    def _add_row(
        self,
        parts: Mapping[str, Part],
        options: list[tuple[VelaQuestion, QuestionTokens]],
        demand: Demand,
        question: VelaQuestion | None,
    ) -> None:
        span = self._prepare_span(question, parts) if question else None
        windowed = span is not None and parts[span.role].count > WINDOW_ABOVE
        if span:
            demand = demand.with_span(span.tokens, span.question, repeats=not windowed)
        row = self._fit({role: part.ids for role, part in parts.items()}, demand)
        readers = [*(option for option, _ in options), *([span.question] if span and not windowed else [])]
        self._note_cuts(readers, parts, {role: len(ids) for role, ids in row.kept.items()})
        for option, tokens in options:
            self._add_option_scorer(option, [self._add_options(row.prefix, option, option.id, tokens)])
        if span and windowed:
            self._input_tokens += len(span.tokens)  # usage counts this block, though windows replace it
            self._add_span_windows(span)
        elif span:
            blocks = self._add_span(row, span, span.question.id, 0)
            self._add_span_scorer(
                span, span.words[span.words.between(0, len(row.kept[span.role]))], blocks, 0
            )

    def _fit(self, parts: Mapping[str, Ints], demand: Demand) -> _Row:
        counts = self._budget.fit({role: len(ids) for role, ids in parts.items()}, demand)
        kept = {role: ids[: counts[role]] for role, ids in parts.items()}
        prefix = self._prompt.prefix(kept)
        self._input_tokens += len(prefix)
        return _Row(prefix, kept)

    def _note_cuts(
        self, readers: Sequence[VelaQuestion], parts: Mapping[str, Part], seen: Mapping[str, int]
    ) -> None:
        """Record that these questions saw only so many tokens of each part, or refuse if one must see all."""
        lost = {role: parts[role].count - count for role, count in seen.items() if count < parts[role].count}
        for question in readers if lost else ():
            if question.require_full_input:
                raise too_long((*question.location, "require_full_input"), self._describe(lost, parts))
            if not question.may_cut:
                windows = question.noul and not question.window and lost.keys() <= set(question.targets)
                remedy = '"window" reads all of it' if windows else '"truncate" reads only its start'
                where = "the model's overflow" if question.window else "overflow"
                raise too_long(
                    (self._request.parts_key,), f"{self._describe(lost, parts)}; or set {where}: {remedy}"
                )
            for role, count in lost.items():
                self._lost[role] = max(self._lost.get(role, 0), count)

    def _describe(self, lost: Mapping[str, int], parts: Mapping[str, Part]) -> str:
        losses = " and ".join(
            f"the {role} part would lose {count:,} of its {parts[role].count:,} tokens"
            for role, count in lost.items()
        )
        return f"{losses} to the {self._budget.max_length}-token window; shorten the text or ask less at once"

    def _window_name(self, question: VelaQuestion, number: int) -> str:
        self._reply.charge(len(question.id))  # not in the reply, but as much memory
        return f"{question.id} (window {number})"

    def _add_options(self, prefix: Ints, question: VelaQuestion, name: str, tokens: QuestionTokens) -> str:
        ids = np.concatenate((tokens.opening, tokens.ending))
        self._input_tokens += len(ids)
        before = len(prefix) - 1
        readout = OptionReadout(tokens.edges[1:] + before, before + len(ids), question.task == "set")
        return self._forest.add(prefix, name, ids, readout)

    def _add_option_scorer(
        self, question: VelaQuestion, blocks: Sequence[str], windows: Sequence[range] = ()
    ) -> None:
        threshold = question.threshold
        if question.task == "set" and threshold is None:
            try:
                threshold = self._calibration.set_threshold(question.id)
            except UncalibratedError as missing:
                raise uncalibrated(question.location, missing) from missing
        temperature = getattr(self._calibration.temperature, question.task)
        self._scorers[question.id] = EntryScorer(question, tuple(blocks), temperature, threshold, windows)

    def _add_noul_windows(self, question: VelaQuestion, size: int) -> None:
        tokens = self._budget.question_tokens(question, question.entries)
        lengths = {role: len(part.ids) for role, part in self._parts.items()}
        demand = Demand().with_options(tokens, question)
        room = self._budget.room(lengths, demand, least=SMALLEST_WINDOW)
        blocks: list[str] = []
        ranges, target = [], question.targets[0]
        for number, window in enumerate(plan_noul_windows(lengths, question.targets, room, size), 1):
            ranges.append(range(lengths[target])[window[target]])
            kept = {role: part.ids[window[role]] for role, part in self._parts.items()}
            seen = {role: len(ids) for role, ids in kept.items() if role not in question.targets}
            self._note_cuts([question], self._parts, seen)
            prefix = self._prompt.prefix(kept)
            self._input_tokens += len(prefix)
            # The windows of a repetitive text share a prefix, but beside a long context each fills a pass.
            self._forest.charge_repeat(prefix, len(tokens), self._budget.max_length)
            blocks.append(self._add_options(prefix, question, self._window_name(question, number), tokens))
        self._add_option_scorer(question, blocks, ranges)

    def _prepare_span(self, question: VelaQuestion, parts: Mapping[str, Part]) -> _SpanQuestion:
        (role,) = question.targets
        words = parts[role].words
        assert words is not None
        route = self._routing.route(question, parts[role].count)
        tokens = self._budget.question_tokens(question, route.entries)
        return _SpanQuestion(question, parts, role, words, route, tokens)

    def _add_span_windows(self, span: _SpanQuestion) -> None:
        parts = {role: part.ids for role, part in span.parts.items()}
        target = parts[span.role]
        demand = Demand().with_span(span.tokens, span.question, repeats=True)
        windows = plan_windows(span.words.first_tokens, len(target))
        blocks: dict[str, slice] = {}
        reached, lost = windows[0][0], 0
        for number, (start, end) in enumerate(windows, 1):
            row = self._fit(parts | {span.role: target[start:end]}, demand)
            others = {role: len(ids) for role, ids in row.kept.items() if role != span.role}
            self._note_cuts([span.question], span.parts, others)
            blocks |= self._add_span(row, span, self._window_name(span.question, number), start)
            lost += max(0, start - reached)
            reached = max(reached, start + len(row.kept[span.role]))
        self._note_cuts([span.question], span.parts, {span.role: reached - lost})
        self._add_span_scorer(span, span.words, blocks, len(windows))

    def _add_span(self, row: _Row, span: _SpanQuestion, name: str, start: int) -> dict[str, slice]:
        """Add the block for a row whose target begins at token `start`. Returns the words that it scores."""
        target, words = row.kept[span.role], span.words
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
        question = span.question
        self._word_scores += len(words) * span.tokens.entries
        if self._word_scores > MAX_WORD_SCORES:
            message = (
                f"words times labels may come to {MAX_WORD_SCORES:,}; shorten the text or use fewer labels"
            )
            raise too_long(("questions",), message)
        # Each word could be a span of its own, with the longest label.
        inputs = question.reading.fields if question.reading.names_inputs else ()
        names = max(map(json_size, question.entries)) + max(map(json_size, inputs), default=0)
        self._reply.charge(len(words) * (_SPAN_BYTES + names) + json_size(words.text))
        self._scorers[question.id] = SpanScorer(question, span.route, words, blocks, windows)


def _check_sizes(request: VelaRequest) -> None:
    limit_characters(sum(map(len, request.parts.values())), request.parts_key)
    characters = 0
    for question in request.questions:
        entries = question.entries
        characters += (
            len(question.text) + sum(map(len, entries)) + sum(map(len, filter(None, entries.values())))
        )
        if question.task == "span" and len(entries) > AXIS_LIMITS["labels"]:
            raise too_long(question.location, f"a span question may have {AXIS_LIMITS['labels']:,} labels")
        if question.task == "span" and len(question.targets) > 1:
            roles = " and ".join(question.targets)
            message = f"a span question reads one part, not {roles}; ask one question for each"
            raise invalid((*question.location, "over"), message)
    limit_characters(characters, "questions")
