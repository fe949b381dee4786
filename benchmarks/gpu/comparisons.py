"""Compares the kernels with their peers, and a whole pass with transformers: in values, then in time."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Self

import torch
from torch import Tensor

from benchmarks.against_transformers import Stock
from benchmarks.gpu.checks import Result, within
from benchmarks.gpu.peers import flash_linear_attention, fused_attention, padded_attention
from benchmarks.gpu.runners import Card, Runner, kernel_seconds
from benchmarks.gpu.whole_pass import SplitModel
from s1rt.engines.kernels.forests import Forest, index_tables, random_inputs
from s1rt.engines.kernels.reference import relative_error
from s1rt.runtime.benchmark.measuring import seconds_of
from s1rt.runtime.bundle.manifest import Mixer
from s1rt.runtime.execution.packing import Piece, Size, trimmed_blocks
from s1rt.runtime.execution.tables import IndexTables, Segment
from s1rt.runtime.plan import Tree

SAME_WORK = 0.1
"""The limit on `relative_error` between two BF16 programs. It shows that they did the same work, no more."""
PASS_TARGETS = {"signals": 3.0}
"""How many times as fast as transformers a pass must be."""

_PEERS = {
    "attention": fused_attention,
    "segment_attention": padded_attention,
    "delta_rule": flash_linear_attention,
}


@dataclass(frozen=True)
class Workload:
    """A request's trees, as one pass."""

    name: str
    trees: Sequence[Tree]

    @property
    def pieces(self) -> list[Piece]:
        return [Piece(tree, tuple(blocks), Size()) for tree, blocks in trimmed_blocks(self.trees)]

    @property
    def forest(self) -> Forest:
        return [(len(p.tree.prefix), [len(block.ids) for block in p.blocks]) for p in self.pieces]

    def shortened(self, prefix: int, blocks: int, block: int) -> Self:
        """Keep the start of the first tree's prefix, and those of its first blocks."""
        tree = self.trees[0]
        kept = tuple(replace(each, ids=each.ids[:block]) for each in tree.blocks[:blocks])
        return replace(self, trees=[Tree(tree.prefix[:prefix], kept)])


def against_peer(runner: Runner, mixer: Mixer, title: str, forest: Forest, runs: int) -> Iterator[Result]:
    attention = mixer.kind != "delta_rule"
    rival = "PyTorch's attention" if attention else "flash-linear-attention"
    name = f"{title}, {runner.name}, against {rival}"
    tensors = runner.tensors(mixer, random_inputs(mixer, forest))
    scratch = runner.scratch(mixer, len(tensors["chunk_table"]))
    work = runner.prepare(mixer, tensors, scratch)
    ours = kernel_seconds(work, runs) if isinstance(runner, Card) else {}
    parts = " + ".join(f"{kernel} {seconds * 1e6:,.0f} µs" for kernel, seconds in ours.items())
    if not attention and not (ours and find_spec("fla")):
        yield Result(name, None, f"{parts}; fla-core is not installed" if ours else "it needs a GPU")
        return

    segments = [Segment(*row) for row in index_tables(forest, mixer.conv_width).segments.tolist()]
    peer = _PEERS[mixer.kind](mixer, tensors, segments)
    work()
    yield within(name, _distance(tensors["output"], peer.gather(peer.run())), SAME_WORK)
    if ours:
        theirs = sum(kernel_seconds(peer.run, runs).values())
        yield _speed(name, theirs / sum(ours.values()), 1.0, f"{parts} against {theirs * 1e6:,.0f} µs")


def against_stock(
    runner: Runner, model: SplitModel, stock: Stock, workload: Workload, runs: int
) -> Iterator[Result]:
    tables = IndexTables(workload.pieces, model.conv_width)
    reads = [block.stop - 1 for _, _, blocks in tables.placed for block in blocks]
    ours, theirs = model.prepare(runner, tables, reads), partial(stock.run, workload.trees)
    name = f"a pass of {workload.name} ({tables.length:,} tokens), {runner.name}, against transformers"
    yield within(name, _distance(ours()[:, None], torch.stack(theirs())[:, None]), SAME_WORK)
    if isinstance(runner, Card):  # both end by copying to the host, so the clock waits for the GPU
        times = [(seconds_of(ours), seconds_of(theirs)) for _ in range(runs)]
        own, other = map(statistics.median, zip(*times, strict=True))
        detail = f"{own * 1e3:,.1f} ms against {other * 1e3:,.1f} ms"
        yield _speed(name, other / own, PASS_TARGETS.get(workload.name, 1.0), detail)


def _distance(ours: Tensor, theirs: Tensor) -> float:
    return relative_error(ours.double().cpu().view(theirs.shape).numpy(), theirs.double().cpu().numpy())


def _speed(name: str, ratio: float, target: float, times: str) -> Result:
    return Result(name, ratio >= target, f"{times}: {ratio:.2f} times as fast, target {target:g}")
