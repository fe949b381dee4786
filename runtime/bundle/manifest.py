"""The manifest: what a bundle holds, and the digest of every file in it."""

import re
from dataclasses import dataclass, field
from typing import Literal

from s1rt.runtime.bundle.precision import Precision
from s1rt.runtime.files.digests import FileRecord

FORMAT = "s1rt-bundle"
FORMAT_VERSION = 3

Variant = Literal["cpu", "fp32", "bf16", "int8"]
"""The forms of each graph: fused for the CPU, the engine graph's FP32 twin, the engine graph, and on request
the CPU graph with INT8 products."""

Role = Literal["encoder", "input", "stage", "split", "mixer", "head"]

EngineKind = Literal["split", "staged"]
"""How engines divide the backbone: at each mixer, which a kernel of ours runs; or into whole stages."""

TensorRtFlavour = Literal["rtx", "classic"]


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: Literal["int32", "float32", "bfloat16"]
    shape: tuple[int | str, ...]
    """A string names a dynamic axis."""

    @property
    def itemsize(self) -> int:
        return 2 if self.dtype == "bfloat16" else 4

    @property
    def host_dtype(self) -> Literal["int32", "float32"]:
        """BF16 exists only on the device. If the host sends or fetches such a tensor, it sees FP32."""
        return "float32" if self.dtype == "bfloat16" else self.dtype


@dataclass(frozen=True)
class GraphFile:
    """One variant of a graph."""

    path: str
    weights: tuple[str, ...]
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    precision: Precision = Precision.FP32


@dataclass(frozen=True)
class Mixer:
    """The one operator of a layer that looks at other tokens, and all that its kernels depend on."""

    kind: Literal["delta_rule", "attention", "segment_attention"]
    """`attention` is causal and gated. In `segment_attention`, a token sees its segment, both ways."""
    heads: int
    """Value heads for the delta rule, query heads for attention."""
    key_heads: int
    key_size: int
    value_size: int
    conv_width: int = 0
    fp32_input: bool = False
    """Whether the delta rule's `qkv` is FP32, as in the first layer, rather than BF16."""
    window: int = 0
    """How many tokens a token sees on each side in `segment_attention`; 0 for all."""
    table_length: int = 0
    """The longest segment that its `position_table` serves; 0 if it has no relative bias."""
    suffix: str = ""
    """Tells it from another mixer of the model that would have the same name, but has other sizes."""

    @property
    def name(self) -> str:
        """Mixers of one model that have the same name share their kernels."""
        return (
            self.kind + "_fp32" * self.fp32_input + f"_window{self.window}" * bool(self.window) + self.suffix
        )

    @property
    def weights(self) -> dict[str, tuple[int, ...]]:
        """The shape of its FP32 weight, if it has one, under the name that its kernels take it by."""
        if self.kind == "delta_rule":
            return {
                "taps": (2 * self.key_heads * self.key_size + self.heads * self.value_size, self.conv_width)
            }
        table = 2, self.heads, 2 * self.table_length, self.key_size
        return {"position_table": table} if self.table_length else {}


@dataclass(frozen=True)
class Graph:
    name: str
    role: Role
    variants: dict[Variant, GraphFile]
    """It need not have them all."""
    sources: dict[str, str] = field(default_factory=dict)
    """For split graphs and mixers: the earlier output, GRAPH or GRAPH.NAME, that feeds each such input."""
    stage: str | None = None
    """For a split graph: the stage whose hidden states its first output equals, if there is one."""
    mixer: Mixer | None = None


@dataclass(frozen=True)
class Backbone:
    hidden_size: int
    vocab_size: int
    max_tokens: int
    """The model's context length. `shapes.pass_tokens` gives the size of a pass."""
    conv_width: int
    matrix_weights: int
    """The weights in the layers' matrices, which set the floor on running time."""
    image_token_id: int | None = None
    causal: bool = True
    """False for an encoder, whose tokens also see later ones, so that no block can continue a prefix."""


@dataclass(frozen=True)
class Source:
    """Where the weights came from."""

    checkpoint: str
    """A Hub id, or a folder's own name."""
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
class Kernel:
    """One launch of a mixer, compiled ahead of time for one compute capability."""

    mixer: str
    """A `Mixer.name`."""
    name: str
    """Its symbol in the cubin."""
    target: int
    path: str
    grid: tuple[int, int]
    """The grid's axes after the first, which `grid_for` gives."""
    threads: int
    shared_bytes: int
    parameters: tuple[str, ...]
    """Each is a pointer: to a tensor of the mixer, to its weight, into `scratch`, or null for ""."""
    scratch: dict[str, int] = field(default_factory=dict)
    """Bytes for each chunk. A mixer's kernels share the buffers that have the same name."""
    persistent: bool = False
    """Whether it has a program for each multiprocessor, which share out the work, and not for each chunk."""

    def grid_for(self, chunks: int, multiprocessors: int) -> tuple[int, int, int]:
        return multiprocessors if self.persistent else chunks, *self.grid


@dataclass(frozen=True)
class Build:
    """The engines of a bundle, by graph name. Each has all the profiles, smallest first."""

    gpu: str
    flavour: TensorRtFlavour
    tensorrt_version: str
    profiles: tuple[Profile, ...]
    engines: dict[str, Engine]
    device_bytes: int
    """Weights, activations and buffers at the largest profile."""
    targets: tuple[int, ...]
    """The compute capabilities that the engines run on, such as 89."""
    kind: EngineKind = "staged"
    kernels: tuple[Kernel, ...] = ()
    """Those of one mixer and target are in the order of their launches."""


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
    split_graphs: tuple[Graph, ...] = ()
    """The stages again, cut at their mixers: a split graph, a mixer, and so on, ending in a split graph."""
    build: Build | None = None
    files: dict[str, FileRecord] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not re.fullmatch(
            r"(encoder )*input (stage )+(head )+", "".join(f"{g.role} " for g in self.graphs)
        ):
            raise ValueError("the graphs must be any encoders, then an input graph, stages and heads")
        if not re.fullmatch(r"((split mixer )+split )?", "".join(f"{g.role} " for g in self.split_graphs)):
            raise ValueError("split graphs and mixers must take turns")
        if not all(g.variants and all(file.outputs for file in g.variants.values()) for g in self.all_graphs):
            raise ValueError("each graph must have a variant, and each variant an output")

    @property
    def all_graphs(self) -> tuple[Graph, ...]:
        return *self.graphs, *self.split_graphs

    @property
    def engine_kind(self) -> EngineKind:
        """The kind of the engines or, before a build, the default. Format 1 has no split graphs."""
        return self.build.kind if self.build else "split" if self.split_graphs else "staged"

    def running_order(self, kind: EngineKind) -> tuple[Graph, ...]:
        """List the graphs of a pass with this kind of engines."""
        if kind == "staged":
            return self.graphs
        before = [graph for graph in self.graphs if graph.role in ("encoder", "input")]
        return *before, *self.split_graphs, *(graph for graph in self.graphs if graph.role == "head")

    @property
    def last_stage(self) -> str:
        return [graph.name for graph in self.graphs if graph.role == "stage"][-1]
