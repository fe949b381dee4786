"""Pads the planner's trees of tokens into batches."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from s1rt.runtime.plan import Tree
from s1rt.scoring.arrays import Array


@dataclass(frozen=True)
class Batch:
    """One tree in each row: its prefix, then its blocks. Every tree has the same kinds of block."""

    ids: Tensor
    """[trees, tokens]"""
    positions: Tensor
    """[trees, tokens]"""
    sees: Tensor
    """[trees, tokens, tokens]: whether the second token is the first, or lies on the path to it."""
    earlier: Tensor
    """[trees, tokens, taps]: the last tokens on that path, counted through the batch from 1. 0 is none."""
    heads: list[tuple[str, dict[str, Tensor]]]
    """For each block, its head's name and that head's inputs, padded with zeros."""


def tree_tokens(tree: Tree) -> int:
    return len(tree.prefix) + sum(len(block.ids) for block in tree.blocks)


def batch_of(trees: Sequence[Tree], taps: int) -> Batch:
    shape = len(trees), max(map(tree_tokens, trees))
    ids, positions = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
    sees = np.tile(np.eye(shape[1], dtype=np.bool_), (len(trees), 1, 1))
    earlier = np.zeros((*shape, taps), np.int64)
    graphs: dict[int, str] = {}
    inputs: list[list[dict[str, Array]]] = [[] for _ in trees[0].blocks]
    for row, tree in enumerate(trees):
        start = len(tree.prefix)
        for index, block in enumerate(tree.blocks):
            path = np.r_[: len(tree.prefix), start : start + len(block.ids)]
            start += len(block.ids)
            steps = np.arange(len(path))
            ids[row, path], positions[row, path] = np.r_[tree.prefix, block.ids], steps
            sees[row, path[:, None], path] = steps[:, None] >= steps
            numbers = np.r_[np.zeros(taps - 1, np.int64), 1 + row * shape[1] + path]
            earlier[row, path] = numbers[steps[:, None] + np.arange(taps)]
            (call,) = block.readout.calls()
            graphs[index] = call.graph
            inputs[index].append({**call.inputs, **{name: path[rows] for name, rows in call.rows.items()}})
    heads = [
        (graphs[index], {name: padded([call[name] for call in calls]) for name in calls[0]})
        for index, calls in enumerate(inputs)
    ]
    tensor = torch.from_numpy
    return Batch(tensor(ids), tensor(positions), tensor(sees), tensor(earlier), heads)


def padded(arrays: Sequence[Array], value: float = 0) -> Tensor:
    stacked = pad_sequence([torch.from_numpy(array) for array in arrays], True, value)
    return stacked if stacked.is_floating_point() else stacked.long()
