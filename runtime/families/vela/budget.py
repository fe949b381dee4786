"""Decides how many tokens of each part fit the context length beside the questions of one row.

The sums overestimate a little. They are the published runtime's, as the place of a cut decides the answer.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from s1rt.runtime.errors import RequestError
from s1rt.runtime.families.vela.prompt import PromptEncoder, QuestionTokens
from s1rt.runtime.families.vela.refusals import too_long

_SMALLEST_LIMIT = 64
_ROW_COST = 3


@dataclass(frozen=True)
class Demand:
    """How much of the context the questions of a row need, and which parts they ask about."""

    targets: frozenset[str] = frozenset()
    cost: int = 0
    overhead: int = 0
    repeated: str | None = None
    """The role of the part that a span block repeats."""

    def with_options(self, tokens: QuestionTokens, targets: Collection[str]) -> "Demand":
        return Demand(self.targets.union(targets), self.cost + len(tokens) + 1 + tokens.entries)

    def with_span(self, tokens: QuestionTokens, role: str, *, repeats: bool) -> "Demand":
        """Add a row's span question, which must come after its other questions."""
        labels = int(tokens.edges[-1] - tokens.edges[0])
        cost = self.cost + labels + tokens.entries
        return Demand(self.targets | {role}, cost, len(tokens) - labels, role if repeats else None)


@dataclass(frozen=True)
class ContextBudget:
    prompt: PromptEncoder
    max_length: int

    def check(self, demand: Demand) -> None:
        """Refuse questions that would not fit beside any text, before the rest of them are tokenised."""
        if demand.cost > max(_SMALLEST_LIMIT, self.max_length):
            raise self._refusal()

    def fit(self, lengths: Mapping[str, int], demand: Demand) -> dict[str, int]:
        """Return the tokens that each part keeps."""
        overhead = len(self.prompt.start) + sum(map(self.prompt.frame_tokens, lengths)) + demand.overhead
        if demand.repeated:
            overhead += len(self.prompt.repeat) + self.prompt.frame_tokens(demand.repeated)
            overhead += min(lengths[demand.repeated], max(0, self.max_length - overhead) // 2)
        cost = _ROW_COST + len(lengths) + sum(lengths.values()) + demand.cost
        excess = cost - max(_SMALLEST_LIMIT, self.max_length - overhead)

        kept = dict(lengths)
        untargeted = [role for role in lengths if role not in demand.targets]
        for role in untargeted[:1] + [role for role in lengths if role in demand.targets]:
            cut = max(0, min(excess, kept[role] - 1))
            kept[role] -= cut
            excess -= cut
        if excess > 0:
            raise self._refusal()
        return kept

    def _refusal(self) -> RequestError:
        return too_long(("questions",), f"the questions alone do not fit the {self.max_length}-token window")
