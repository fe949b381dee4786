"""What the families share that answer with a letter: the logits of the token that would follow a prompt."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from s1rt.runtime.errors import BundleError
from s1rt.runtime.plan import Block, GraphCall, Tree
from s1rt.scoring.arrays import Floats, Ints

LETTERS_GRAPH = "letters"

_NONE = np.empty(0, np.int32)


@dataclass(frozen=True)
class LetterReadout:
    last: int
    """The token before the answer's letter, as an index in prefix + block."""
    options: int

    def calls(self) -> Sequence[GraphCall]:
        return [GraphCall(LETTERS_GRAPH, rows={"last_rows": np.array([self.last], np.int32)}, batchable=True)]

    def logits(self, outputs: Sequence[Floats]) -> Floats:
        return outputs[0][0, : self.options]


def letter_tree(prompts: Sequence[Ints], readouts: Mapping[str, LetterReadout], before: Ints = _NONE) -> Tree:
    """Put all that some prompts share into a prefix, which is the whole of a single one.

    `readouts` name a block for each prompt. `before` holds tokens that precede every prompt.
    """
    shared = min(prompts, key=len)
    for ids in prompts:
        if (different := np.flatnonzero(ids[: len(shared)] != shared)).size:
            shared = shared[: different[0]]
    named = zip(prompts, readouts.items(), strict=True)
    blocks = tuple(Block(name, ids[len(shared) :], readout) for ids, (name, readout) in named)
    return Tree(np.concatenate([before, shared]), blocks, trim=True)


def require_graphs(folder: Path, graphs: Collection[str], *others: str) -> None:
    if missing := {LETTERS_GRAPH, *others} - set(graphs):
        raise BundleError(f"The bundle of {folder} has no graph {min(missing)!r}. Compile it again.")
