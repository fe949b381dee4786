"""What the families share that answer with a letter: the logits of the token that would follow a prompt."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from s1rt.runtime.plan import GraphCall
from s1rt.scoring.arrays import Floats, Ints

LETTERS_GRAPH = "letters"


@dataclass(frozen=True)
class LetterReadout:
    last: int
    """The token before the answer's letter, as an index in prefix + block."""
    options: int

    def calls(self) -> Sequence[GraphCall]:
        return [GraphCall(LETTERS_GRAPH, rows={"last_rows": np.array([self.last], np.int32)}, batchable=True)]

    def logits(self, outputs: Sequence[Floats]) -> Floats:
        return outputs[0][0, : self.options]


def common_prefix(sequences: Sequence[Ints]) -> Ints:
    prefix = min(sequences, key=len)
    for ids in sequences:
        if (different := np.flatnonzero(ids[: len(prefix)] != prefix)).size:
            prefix = prefix[: different[0]]
    return prefix
