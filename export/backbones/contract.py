"""What the export needs of a backbone, whatever its architecture."""

from collections.abc import Callable
from typing import Literal, Protocol

import torch

from s1rt.export.checkpoint.graphs import UnboundGraph
from s1rt.export.tracing.ops import Traceable
from s1rt.runtime.bundle.manifest import Backbone, Mixer

Place = Literal["first", "middle", "last"]


class TraceableMixer(Traceable):
    """What a mixer's kernels compute. Its graphs let ONNX Runtime stand in for them when there is no GPU."""

    mixer: Mixer
    stored_as: str | None = None
    """The name that its one parameter has within its layer, if it has one."""


class TraceableBackbone(Protocol):
    """Makes the modules of a backbone's graphs. Each names its own layers' parameters `layers.N.`, from 0."""

    def stages(self) -> dict[str, range]:
        """Return the layers of each stage, by its graph's name."""

    def input(self) -> Traceable:
        """Make the module that embeds the tokens."""

    def stage(self, layers: range) -> Traceable:
        """Make the module from `hidden` through these layers. The last one puts out only `read_rows`."""

    def split(self, layers: range, place: Place) -> Traceable:
        """Make the module from one layer's mixer to the next one's. The first and the last have one layer.

        Its inputs are index tables, or: `embedded`, the input graph's output; `mixed`, the previous mixer's;
        `hidden`, the previous split graph's first output; and `mixed_NAME`, its output NAME.
        """

    def mixer(self, layer: int) -> TraceableMixer:
        """Make a layer's mixer, which takes the previous split graph's outputs by their names."""

    def record(self) -> Backbone:
        """Describe the backbone for the manifest."""


def unbound_graphs(backbone: TraceableBackbone, prefix: str = "") -> list[UnboundGraph]:
    """Make the input graph and the stages, for tensors whose names start with `prefix`."""

    def renumbered(first: int) -> Callable[[str], str]:
        return lambda name: prefix + shift_layer(name, first)

    with torch.device("meta"):
        stages = [
            UnboundGraph(name, "stage", backbone.stage(layers), renumbered(layers.start))
            for name, layers in backbone.stages().items()
        ]
        return [UnboundGraph("input", "input", backbone.input(), renumbered(0)), *stages]


def matrix_weights(backbone: TraceableBackbone) -> int:
    """Count the weights in the layers' matrices."""
    stages = (graph.module for graph in unbound_graphs(backbone) if graph.role == "stage")
    return sum(p.numel() for stage in stages for p in stage.parameters() if p.ndim == 2)


def shift_layer(name: str, layers: int) -> str:
    """Add `layers` to the number of the layer in a parameter's name, if it has one."""
    if not name.startswith("layers."):
        return name
    _, index, rest = name.split(".", 2)
    return f"layers.{int(index) + layers}.{rest}"
