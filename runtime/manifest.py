"""The manifest: what a bundle holds, and the digest of every file in it."""

import re
from dataclasses import dataclass, field
from typing import Literal, get_args

FORMAT = "s1rt-bundle"
FORMAT_VERSION = 1

Variant = Literal["cpu", "fp32", "bf16"]
"""The forms of each graph: fused for the CPU, the engine graph's FP32 twin, and the engine graph."""

Role = Literal["encoder", "input", "stage", "head"]

Flavour = Literal["rtx", "classic"]


@dataclass(frozen=True)
class FileRecord:
    sha256: str
    size: int


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: Literal["int32", "float32"]
    shape: tuple[int | str, ...]
    """A string names a dynamic axis."""


@dataclass(frozen=True)
class GraphFile:
    """One variant of a graph."""

    path: str
    weights: tuple[str, ...]
    inputs: tuple[TensorSpec, ...]
    output: TensorSpec


@dataclass(frozen=True)
class Graph:
    name: str
    role: Role
    variants: dict[Variant, GraphFile]


@dataclass(frozen=True)
class Backbone:
    hidden_size: int
    vocab_size: int
    max_tokens: int
    """The model's window."""
    conv_width: int
    matrix_weights: int
    """The weights in the layers' matrices, which set the floor on running time."""
    image_token_id: int | None = None


@dataclass(frozen=True)
class Source:
    """Where the weights came from."""

    checkpoint: str
    revision: str | None
    adapter: str | None
    digest: str
    """Covers every tensor that the graphs use, from the checkpoint and the adapter."""


@dataclass(frozen=True)
class Profile:
    """The largest size of each dynamic axis in one TensorRT optimisation profile."""

    limits: dict[str, int]
    activation_bytes: int
    """The scratch block that the engines share."""


@dataclass(frozen=True)
class Engine:
    path: str
    graph_digest: str
    """Ties the engine to the graph and weights that it was built from."""
    weight_bytes: int


@dataclass(frozen=True)
class Build:
    """The engines of a bundle, by graph name. Each has all the profiles, smallest first."""

    gpu: str
    flavour: Flavour
    tensorrt_version: str
    profiles: tuple[Profile, ...]
    engines: dict[str, Engine]
    device_bytes: int
    """Weights, activations and buffers at the largest profile."""


@dataclass(frozen=True, kw_only=True)
class Manifest:
    format: str = FORMAT
    version: int = FORMAT_VERSION
    family: str
    source: Source
    tools: dict[str, str]
    backbone: Backbone
    axis_limits: dict[str, int]
    """The largest size of each dynamic axis that the number of tokens in a pass does not bound."""
    graphs: tuple[Graph, ...]
    """In running order."""
    build: Build | None = None
    files: dict[str, FileRecord] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not re.fullmatch(
            r"(encoder )*input (stage )+(head )+", "".join(f"{g.role} " for g in self.graphs)
        ):
            raise ValueError("the graphs must be any encoders, then an input graph, stages and heads")
        if any(graph.variants.keys() != set(get_args(Variant)) for graph in self.graphs):
            raise ValueError(f"each graph must have the variants {', '.join(get_args(Variant))}")

    @property
    def last_stage(self) -> str:
        return [graph.name for graph in self.graphs if graph.role == "stage"][-1]
