"""A request as trees of tokens, with what turns their logits into answers."""

from collections.abc import Sequence
from dataclasses import dataclass

from s1rt.runtime.families.vela.answers import Answer, Scorer
from s1rt.runtime.families.vela.refusals import too_many_tokens
from s1rt.runtime.plan import Block, Readout, Tree
from s1rt.scoring.arrays import Floats, Ints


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
