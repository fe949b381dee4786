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

from s1rt.export.checkpoint.graphs import GraphSource
from s1rt.export.families.contract import ExportableModel
from s1rt.export.qwen35.reference import precision, to_bf16_and_back
from s1rt.export.storage.cache import cached
from s1rt.export.storage.keys import code_key
from s1rt.export.storage.staging import require_disk
from s1rt.runtime.backends.host import thread_count
from s1rt.runtime.execution.packing import TrimmedBlock, trimmed_blocks
from s1rt.runtime.files.digests import array_digest, digest_of
from s1rt.runtime.plan import GraphCall, Tree
from s1rt.runtime.progress import Timeline

_FILE = "states.safetensors"


class States(NamedTuple):
    """One tensor, as the FP32 run and as the BF16 run give it."""

    fp32: Tensor
    bf16: Tensor


@dataclass(frozen=True, eq=False)
class TokenPath:
    """A prefix and one of its blocks."""

    tree: Tree
    branch: TrimmedBlock

    @cached_property
    def token_ids(self) -> Tensor:
        return torch.from_numpy(np.concatenate([self.tree.prefix, self.branch.ids])).long()

    @cached_property
    def positions(self) -> Tensor:
        """[3, tokens]"""
        if self.tree.positions is None:
            return torch.arange(len(self.token_ids)).expand(3, -1)
        prefix = torch.from_numpy(self.tree.positions).long()
        return torch.cat([prefix, (prefix.max() + 1 + torch.arange(len(self.branch.ids))).expand(3, -1)], 1)


def paths_of(trees: Sequence[Tree]) -> list[TokenPath]:
    return [TokenPath(tree, branch) for tree, branches in trimmed_blocks(trees) for branch in branches]


class ReferenceRun:
    def __init__(
        self, model: ExportableModel, paths: Sequence[TokenPath], timeline: Timeline, keep: bool = True
    ) -> None:
        """Without `keep`, nothing is cached: for many requests, the states would fill the disk."""
        *_, self.last_stage = model.config.stages()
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
        arrays = [a for p in self._paths for a in (p.token_ids.numpy(), p.positions.numpy())]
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

    def rotary(self, path: TokenPath) -> States:
        """The cosines, then the sines. transformers gives each twice, for the two channels that it turns."""
        halves = torch.cat([twice[0].chunk(2, -1)[0] for twice in self._reference.rotary(path.positions)], -1)
        return States(halves, halves)

    def logits(self, path: TokenPath, final: States) -> States:
        readout = path.branch.block.readout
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
        ids = [path.token_ids for path in self._paths]
        embedded = torch.split(self._reference.embed(torch.cat(ids)), list(map(len, ids)))
        results = []
        for path, words in zip(self._paths, embedded, strict=True):
            result = States(words.clone(), to_bf16_and_back(words))
            if image := path.tree.image:
                for embeddings, rows in zip(result, features[path.tree], strict=True):
                    embeddings[torch.from_numpy(image.tokens).long()] = rows
            results.append(result)
        return results

    def _stage(self, name: str, states: list[States]) -> list[States]:
        config = self._model.config
        rotary = [self._reference.rotary(path.positions) for path in self._paths]
        for index in config.stages()[name]:
            layer = self._reference.layer(index)
            states = [self._both(layer, pair, angles) for pair, angles in zip(states, rotary, strict=True)]
            del layer  # before the next one loads
        if index == config.num_hidden_layers - 1:
            norm = self._reference.final_norm()
            states = [self._both(norm, pair) for pair in states]
        return states

    def _both(self, module: torch.nn.Module, states: States, *arguments: object) -> States:
        def run(hidden: Tensor, bf16: bool) -> Tensor:
            with precision(bf16):
                return self._reference.between_layers(module(hidden[None], *arguments)[0], bf16)

        return States(run(states.fp32, False), run(states.bf16, True))
