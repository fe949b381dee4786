"""A module to trace, and the tensors of a checkpoint that its parameters take."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import torch

from s1rt.export.checkpoint.tensors import Shape, Weight
from s1rt.export.tracing.ops import Traceable
from s1rt.runtime.bundle.manifest import Role
from s1rt.runtime.files.digests import digest_of


@dataclass(frozen=True)
class UnboundGraph:
    """A module, on the meta device, and the checkpoint's name for each of its parameters."""

    name: str
    role: Role
    module: Traceable
    tensor_name: Callable[[str], str]

    def shapes(self) -> dict[str, Shape]:
        return {self.tensor_name(name): tuple(p.shape) for name, p in self.module.named_parameters()}

    def tables(self) -> list[str]:
        """The checkpoint's names for its embedding tables."""
        modules = self.module.named_modules()
        return [
            self.tensor_name(f"{name}.weight") for name, m in modules if isinstance(m, torch.nn.Embedding)
        ]

    def bind(self, tensors: Mapping[str, Weight]) -> "GraphSource":
        weights = {name: tensors[self.tensor_name(name)] for name, _ in self.module.named_parameters()}
        return GraphSource(self.name, self.role, self.module, weights)


@dataclass(frozen=True)
class GraphSource:
    name: str
    role: Role
    module: Traceable
    weights: Mapping[str, Weight]

    @property
    def digests(self) -> dict[str, str]:
        return {name: weight.digest for name, weight in self.weights.items()}


def weights_digest(graphs: Iterable[GraphSource]) -> str:
    return digest_of({graph.name: graph.digests for graph in graphs})
