"""Decides how many tokens of each part fit the context length beside the questions of one row.

The sums overestimate a little. They are the published runtime's, as the place of a cut decides the answer.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from s1rt.runtime.api.refusals import too_long
from s1rt.runtime.api.request import windows
from s1rt.runtime.errors import RequestError
from s1rt.runtime.families.vela.prompt import PromptEncoder, QuestionTokens
from s1rt.runtime.families.vela.request import VelaQuestion

_SMALLEST_LIMIT = 64
_ROW_COST = 3
_ALWAYS_TOKENISED = 4096
"""With a tiny context length, the published sums let a question through that is longer than it."""


@dataclass(frozen=True)
class Demand:
    """How much of the context the questions of a row need, and which parts they ask about."""

    targets: frozenset[str] = frozenset()
    cost: int = 0
    overhead: int = 0
    repeated: str | None = None
    """The role of the part that a span block repeats."""
    protected: frozenset[str] = frozenset()
    """The targets that a question named itself."""

    def with_options(self, tokens: QuestionTokens, question: VelaQuestion) -> "Demand":
        return replace(self._with_targets(question), cost=self.cost + len(tokens) + 1 + tokens.entries)

    def with_span(self, tokens: QuestionTokens, question: VelaQuestion, *, repeats: bool) -> "Demand":
        """Add a row's span question, which must come after its other questions."""
        labels = int(tokens.edges[-1] - tokens.edges[0])
        cost = self.cost + labels + tokens.entries
        repeated = question.targets[0] if repeats else None
        return replace(
            self._with_targets(question), cost=cost, overhead=len(tokens) - labels, repeated=repeated
        )

    def _with_targets(self, question: VelaQuestion) -> "Demand":
        protected = self.protected.union(question.targets if question.protects else ())
        return replace(self, targets=self.targets.union(question.targets), protected=protected)


@dataclass(frozen=True)
class ContextBudget:
    prompt: PromptEncoder
    max_length: int

    @property
    def most_tokens(self) -> int:
        """No row keeps more tokens of its parts, or costs more."""
        return max(_SMALLEST_LIMIT, self.max_length)

    def question_tokens(self, question: VelaQuestion, entries: Mapping[str, str | None]) -> QuestionTokens:
        """Tokenise a question, or refuse it as soon as it is plainly too long."""
        tokens = self.prompt.question(question, entries, max(self.max_length, _ALWAYS_TOKENISED))
        if tokens is None:
            raise self._refusal()
        return tokens

    def check(self, demand: Demand) -> None:
        """Refuse questions that would not fit beside any text, before the rest of them are tokenised."""
        if demand.cost > self.most_tokens:
            raise self._refusal()

    def room(self, lengths: Mapping[str, int], demand: Demand, least: int = 0) -> int:
        """Return the tokens that the parts may keep in all, or refuse if that is under `least`."""
        overhead = len(self.prompt.start) + sum(map(self.prompt.frame_tokens, lengths)) + demand.overhead
        if demand.repeated:
            overhead += len(self.prompt.repeat) + self.prompt.frame_tokens(demand.repeated)
            overhead += min(lengths[demand.repeated], max(0, self.max_length - overhead) // 2)
        room = max(_SMALLEST_LIMIT, self.max_length - overhead) - (_ROW_COST + len(lengths) + demand.cost)
        if room < least:
            raise self._refusal()
        return room

    def fit(self, lengths: Mapping[str, int], demand: Demand) -> dict[str, int]:
        """Return the tokens that each part keeps."""
        excess = sum(lengths.values()) - self.room(lengths, demand)
        kept = dict(lengths)
        untargeted = [role for role in lengths if role not in demand.targets]
        order = untargeted[:1] + [role for role in lengths if role in demand.targets - demand.protected]
        if demand.protected:
            order += untargeted[1:] + sorted(demand.protected, key=lambda role: (-lengths[role], role))
        for role in order:
            cut = max(0, min(excess, kept[role] - 1))
            kept[role] -= cut
            excess -= cut
        if excess > 0:
            raise self._refusal()
        return kept

    def _refusal(self) -> RequestError:
        return too_long(("questions",), f"the questions alone do not fit the {self.max_length}-token window")


def plan_noul_windows(
    lengths: Mapping[str, int], targets: Sequence[str], room: int, size: int
) -> Iterator[dict[str, slice]]:
    """Yield the tokens of each part that each window holds, at most `room` in all.

    Each long target is read in turn, `size` tokens at a time, beside the starts of the other parts.
    Windows overlap by a quarter, so any passage of that length lies whole in one of them.
    """
    if sum(lengths.values()) <= room and all(lengths[role] <= size for role in targets):
        yield {role: slice(0, length) for role, length in lengths.items()}
        return
    others = len(lengths) - 1
    size = min(size, room // 2 if others else room)
    share = (room - size) // max(others, 1)
    beside = {
        role: slice(0, min(length, share, size if role in targets else share))
        for role, length in lengths.items()
    }
    for role in [role for role in targets if lengths[role] > beside[role].stop] or targets[:1]:
        for window in windows(lengths[role], size):
            yield beside | {role: slice(window.start, window.stop)}
