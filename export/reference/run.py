"""Runs the reference on plain prefix-plus-block sequences, a stage at a time, in FP32 and in BF16.

Every graph's result is cached under the weights that it depends on, so a changed layer redoes only the
stages from its own on.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor

from s1rt.export.backbones.reference import Step, precision
from s1rt.export.cache_keys import code_key
from s1rt.export.checkpoint.graphs import GraphSource
from s1rt.export.families.contract import ExportableModel
from s1rt.runtime.backends.host import thread_count
from s1rt.runtime.execution.packing import TrimmedBlock, trimmed_blocks
from s1rt.runtime.files.digests import array_digest, digest_of
from s1rt.runtime.files.staging import require_disk
from s1rt.runtime.plan import GraphCall, Tree
from s1rt.runtime.progress import Timeline
from s1rt.store.cache import cached

_FILE = "states.safetensors"


class States(NamedTuple):
    """One tensor, as the FP32 run and as the BF16 run give it."""

    fp32: Tensor
    bf16: Tensor


@dataclass(frozen=True, eq=False)
class TokenPath:
    """A prefix and one of its blocks."""

    tree: Tree
    trimmed: TrimmedBlock

    @cached_property
    def token_ids(self) -> Tensor:
        return torch.from_numpy(np.concatenate([self.tree.prefix, self.trimmed.ids])).long()

    @cached_property
    def token_types(self) -> Tensor:
        given = self.tree.token_types
        return torch.zeros_like(self.token_ids) if given is None else torch.from_numpy(given).long()

    @cached_property
    def positions(self) -> Tensor:
        """[3, tokens]"""
        if self.tree.positions is None:
            return torch.arange(len(self.token_ids)).expand(3, -1)
        prefix = torch.from_numpy(self.tree.positions).long()
        return torch.cat([prefix, (prefix.max() + 1 + torch.arange(len(self.trimmed.ids))).expand(3, -1)], 1)


def paths_of(trees: Sequence[Tree]) -> list[TokenPath]:
    return [TokenPath(tree, trimmed) for tree, blocks in trimmed_blocks(trees) for trimmed in blocks]


class ReferenceRun:
    def __init__(
        self, model: ExportableModel, paths: Sequence[TokenPath], timeline: Timeline, keep: bool = True
    ) -> None:
        """Without `keep`, nothing is cached: for many requests, the states would fill the disk."""
        *_, self.last_stage = model.backbone.stages()
        self._keep = keep
        torch.set_num_threads(thread_count())  # torch counts the host's cores, whatever the container may use
        self._reference = model.reference()
        self._model = model
        self._paths = paths
        self._timeline = timeline
        self._images = {
            p.tree: p.tree.image.features
            for p in paths
            if p.tree.image and isinstance(p.tree.image.features, GraphCall)
        }

    @torch.inference_mode()
    def graphs(self) -> Iterator[tuple[GraphSource, dict[TokenPath, States]]]:
        """The output of each graph but the heads, by path. An encoder has none for a path of text."""
        arrays = [a.numpy() for p in self._paths for a in (p.token_ids, p.token_types, p.positions)]
        arrays += [array for call in self._images.values() for array in call.inputs.values()]
        key = digest_of(code_key(), [array_digest(array) for array in arrays])
        features: dict[Tree, States] = {}
        states: list[States] = []
        for graph in (graph for graph in self._model.graphs if graph.role != "head"):
            key = digest_of(key, graph.module.settings, graph.digests)
            if graph.role == "encoder":
                encoded = self._cached(graph, key, self._encode)
                features = dict(zip(self._images, encoded, strict=True))
                yield graph, {p: features[p.tree] for p in self._paths if p.tree in features}
                continue
            if graph.role == "input":
                states = self._cached(graph, key, self._embed, features)
            else:
                states = self._cached(graph, key, self._stage, graph.name, states)
            yield graph, dict(zip(self._paths, states, strict=True))

    def rotary(self, path: TokenPath) -> Tensor | None:
        return self._reference.rotary(path)

    def logits(self, path: TokenPath, final: States) -> States:
        readout = path.trimmed.block.readout
        return States(
            self._reference.logits(readout, final.fp32, bf16=False),
            self._reference.logits(readout, final.bf16, bf16=True),
        )

    def _cached(
        self, graph: GraphSource, key: str, compute: Callable[..., list[States]], *given: object
    ) -> list[States]:
        def make(folder: Path) -> None:
            results = compute(*given)
            require_disk(folder, sum(2 * result.fp32.nbytes for result in results), "Freezing")
            tensors = {str(index): torch.stack(result) for index, result in enumerate(results)}
            (folder / _FILE).write_bytes(save(tensors))

        with self._timeline.activity(f"freeze {graph.name}") as activity:
            if not self._keep:
                return compute(*given)
            entry = cached("reference", key, make)
            activity.cached = entry.cached
            stored = load((entry.folder / _FILE).read_bytes())
            return [States(*stored[str(index)]) for index in range(len(stored))]

    def _encode(self) -> list[States]:
        return [States(*pair) for pair in self._reference.encode(list(self._images.values()))]

    def _embed(self, features: dict[Tree, States]) -> list[States]:
        sides = (self._reference.embed(self._paths, bf16) for bf16 in (False, True))
        results = [States(*pair) for pair in zip(*sides, strict=True)]
        for path, result in zip(self._paths, results, strict=True):
            if image := path.tree.image:
                for embeddings, rows in zip(result, features[path.tree], strict=True):
                    embeddings[torch.from_numpy(image.tokens).long()] = rows
        return results

    def _stage(self, name: str, states: list[States]) -> list[States]:
        for step in self._reference.steps(self._model.backbone.stages()[name]):
            states = [self._both(step, pair, path) for pair, path in zip(states, self._paths, strict=True)]
            del step  # before the next layer loads
        return states

    def _both(self, step: Step, states: States, path: TokenPath) -> States:
        def run(hidden: Tensor, bf16: bool) -> Tensor:
            with precision(bf16):
                return self._reference.between_layers(step(hidden, path), bf16)

        return States(run(states.fp32, False), run(states.bf16, True))
