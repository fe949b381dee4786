"""Trees of arbitrary tokens whose logits are their hidden states."""

from dataclasses import dataclass

import numpy as np

from s1rt.runtime.execution.packing import Size, split
from s1rt.runtime.execution.passes import STATES
from s1rt.runtime.plan import Block, GraphCall, Tree

ROOMY = Size(1 << 20, 1 << 20, 1 << 20, images=1)


@dataclass(frozen=True, eq=False)
class Calls:
    """A readout that makes these calls, and joins their outputs."""

    made: list

    def calls(self):
        return self.made

    def logits(self, outputs):
        return np.concatenate(outputs)


def ints(values):
    return np.array(values, np.int32)


def reading(rows):
    return Calls([GraphCall(STATES, rows={"rows": ints(rows)})])


def tree_of(prefix, *blocks, seed=0, **fields):
    """Random tokens of these lengths. Each block reads every state of the prefix and of itself."""
    generator = np.random.default_rng(seed)
    ids = [generator.integers(0, 1000, length, np.int32) for length in (prefix, *blocks)]
    made = (Block(f"block {n}", own, reading(range(prefix + len(own)))) for n, own in enumerate(ids[1:]))
    return Tree(ids[0], tuple(made), trim=True, **fields)


def pieces_of(*trees):
    return [piece for tree in trees for piece in split([tree], ROOMY)]
