"""One packed pass: from pieces to a backend's program, and from its outputs to logits."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from s1rt.runtime.backends.contract import BACKBONE, Program, Step
from s1rt.runtime.bundle.manifest import GraphFile, Manifest
from s1rt.runtime.execution.packing import Piece, TrimmedBlock, row_count
from s1rt.runtime.execution.tables import IndexTables
from s1rt.runtime.plan import GraphCall
from s1rt.scoring.arrays import Array, Floats, Ints

STATES = "states"
"""Stands in a `GraphCall` for a head that returns the final hidden states of its `rows` as they are."""


@dataclass(frozen=True, eq=False)
class _Source:
    """Where the result of one call lies among a program's outputs."""

    output: str
    rows: slice | Ints


class Pass:
    """The backbone's steps put out tensors that have their graphs' names."""

    def __init__(self, pieces: Sequence[Piece], manifest: Manifest, graphs: Mapping[str, GraphFile]) -> None:
        self.tables = IndexTables(pieces, manifest.backbone.conv_width)
        self._hidden_size = manifest.backbone.hidden_size
        self._backbone = _backbone_graphs(manifest, graphs)
        self._graphs = graphs
        self._blocks = [trimmed for piece in pieces for trimmed in piece.blocks]
        self._sources: dict[tuple[TrimmedBlock, int], _Source] = {}

        read = np.zeros(self.tables.length, bool)
        calls = list(self._placed_calls())
        for _, _, rows in calls:
            for tokens in rows.values():
                read[tokens] = True
        self.read_rows = np.flatnonzero(read).astype(np.int32)
        """The tokens whose hidden states the last stage puts out."""

        heads = self._head_steps(calls, np.cumsum(read, dtype=np.int32) - 1)
        fetch = dict.fromkeys(source.output for source in self._sources.values())
        self.program = Program((*self._backbone_steps(pieces), *heads), tuple(fetch))

    def logits(self, outputs: Mapping[str, Floats]) -> Iterator[tuple[TrimmedBlock, Floats]]:
        for trimmed in self._blocks:
            sources = (self._sources[trimmed, number] for number in range(len(trimmed.calls)))
            yield trimmed, trimmed.block.readout.logits([outputs[s.output][s.rows] for s in sources])

    def _placed_calls(self) -> Iterator[tuple[TrimmedBlock, int, dict[str, Ints]]]:
        """Every call, with its rows as indices in the pass."""
        for piece, prefix, blocks in self.tables.placed:
            length = prefix.stop - prefix.start
            for trimmed, segment in zip(piece.blocks, blocks, strict=True):
                offsets = np.int32(prefix.start), np.int32(segment.start - length)
                for number, call in enumerate(trimmed.calls):
                    rows = {name: r + np.where(r < length, *offsets) for name, r in call.rows.items()}
                    yield trimmed, number, rows

    def _backbone_steps(self, pieces: Sequence[Piece]) -> Iterator[Step]:
        given: dict[str, Array | str] = {"read_rows": self.read_rows}
        features = next((piece.tree.image.features for piece in pieces if piece.tree.image), None)
        if isinstance(features, GraphCall):
            yield Step(features.graph, features.inputs, features.graph)
            given["features"] = features.graph
        else:
            given["features"] = np.zeros((1, self._hidden_size), np.float32) if features is None else features
        for graph, sources in self._backbone.items():
            known = {**given, **sources}
            names = [spec.name for spec in self._graphs[graph].inputs]
            yield Step(graph, {n: known[n] if n in known else getattr(self.tables, n) for n in names}, graph)
            given["hidden"] = graph

    def _head_steps(
        self, calls: list[tuple[TrimmedBlock, int, dict[str, Ints]]], read_index: Ints
    ) -> list[Step]:
        *_, states = self._backbone
        groups: dict[tuple[str, str], list[dict[str, Array]]] = defaultdict(list)
        taken: dict[str, int] = defaultdict(int)
        for serial, (trimmed, number, rows) in enumerate(calls):
            call = trimmed.calls[number]
            reads = {name: read_index[tokens] for name, tokens in rows.items()}
            if call.graph == STATES:
                self._sources[trimmed, number] = _Source(states, reads["rows"])
                continue
            output, part = f"{call.graph}:{serial}", slice(None)
            if call.batchable:
                output, part = call.graph, slice(taken[call.graph], taken[call.graph] + row_count(call))
                taken[call.graph] = part.stop
            self._sources[trimmed, number] = _Source(output, part)
            given = {**call.inputs, **reads}
            specs = self._graphs[call.graph].inputs
            groups[call.graph, output].append({s.name: given[s.name] for s in specs if s.name in given})
        return [
            Step(graph, {"hidden": states, **_joined(inputs)}, output)
            for (graph, output), inputs in groups.items()
        ]


def _backbone_graphs(manifest: Manifest, offered: Collection[str]) -> dict[str, Mapping[str, str]]:
    """Name the graphs between the encoder and the heads, each with its `Graph.sources`."""
    if BACKBONE in offered:
        return {BACKBONE: {}}
    order = manifest.running_order("staged" if manifest.last_stage in offered else "split")
    return {graph.name: graph.sources for graph in order if graph.role not in ("encoder", "head")}


def _joined(inputs: list[dict[str, Array]]) -> dict[str, Array]:
    if len(inputs) == 1:
        return inputs[0]
    return {name: np.concatenate([each[name] for each in inputs]) for name in inputs[0]}
