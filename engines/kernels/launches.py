"""The launches that compute a mixer: their constants, grids and buffers. Nothing here imports Triton."""

import importlib
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from s1rt.runtime.bundle.manifest import Mixer
from s1rt.runtime.bundle.shapes import CHUNK
from s1rt.runtime.errors import BuildError, require

Element = Literal["bf16", "fp16", "fp32", "i32"]
"""A buffer's type, by Triton's name for it."""

KERNELS = "kernels"
"""The folder of a bundle, and of the cache, that holds them."""
L2_EPSILON = 1e-6
LEAST_LOG2_DECAY = -32.0
"""A stronger decay forgets nothing more that FP32 could show, and would cost the running sum its digits."""
FACTORS = 4
"""Rows in the delta rule's `factors`."""
CHUNKS_PER_STATE = 3
"""A state is saved only for a prefix with two blocks or more, which together have this many chunks."""

TRITON_LOCK = threading.Lock()
"""Triton's interpreter rewires `triton.language` while it runs, so it and the compiler must take turns."""

_BYTES: Mapping[Element, int] = {"bf16": 2, "fp16": 2, "fp32": 4, "i32": 4}
_MOST_MULTIPROCESSORS = 188  # of any card that the kernels compile for
_SMALLEST_TILE = 16  # of a matrix product


@dataclass(frozen=True)
class KernelBuffer:
    element: Element
    size: int
    """Elements per token, or per chunk if it is scratch."""
    scratch: bool = False

    @property
    def bytes(self) -> int:
        return self.size * _BYTES[self.element]


@dataclass(frozen=True)
class Launch:
    """A kernel with all that it is specialised on, so equal launches compile to equal code."""

    label: str
    """Tells a mixer's launches apart."""
    module: str
    function: str
    pointers: tuple[tuple[str, Element], ...]
    constants: tuple[tuple[str, int], ...]
    parts: int
    """Programs per chunk or, if it is persistent, pieces of work per segment. They go by key head first."""
    warps: int = 4
    stages: int = 1
    persistent: bool = False

    @property
    def grid(self) -> tuple[int, int]:
        """The axes after the first. See `Kernel.grid_for`."""
        return 1 if self.persistent else self.parts, 1

    def path(self, mixer: Mixer, target: int) -> str:
        """Return its cubin's path in a bundle."""
        return f"{KERNELS}/{mixer.name}.{self.label}.sm{target}.cubin"

    def source(self) -> Any:
        """Import the Triton function."""
        require("triton", "build")
        return getattr(importlib.import_module(f"{__package__}.{self.module}"), self.function)


@dataclass(frozen=True)
class Interface:
    """What a launcher must know of a launch's PTX, and of each cubin that is made from it."""

    symbol: str
    threads: int
    shared_bytes: int
    parameters: tuple[str, ...]
    """Triton's own, which come last and are null, have no name."""


@dataclass(frozen=True)
class Resources:
    """What one thread takes up."""

    registers: int
    spilled_bytes: int


def launches_of(mixer: Mixer) -> tuple[Launch, ...]:
    """Return a mixer's launches, in order."""
    kinds = {"delta_rule": _delta_rule, "attention": _attention, "segment_attention": _segment_attention}
    return kinds[mixer.kind](mixer)


def buffers_of(mixer: Mixer) -> dict[str, KernelBuffer]:
    """Return the buffers that grow with a pass, apart from the two tables."""
    output = KernelBuffer("bf16", mixer.heads * mixer.value_size)
    if mixer.kind == "segment_attention":
        return dict.fromkeys(("query", "key", "value", "output"), output)
    if mixer.kind == "attention":
        return {
            "query": KernelBuffer("bf16", mixer.heads * mixer.key_size),
            "key": KernelBuffer("bf16", mixer.key_heads * mixer.key_size),
            "value": KernelBuffer("bf16", mixer.key_heads * mixer.value_size),
            "gate": output,
            "output": output,
        }
    gates = KernelBuffer("fp32", mixer.heads)
    squares = mixer.heads * CHUNK * CHUNK
    state = mixer.heads * _tile(mixer.key_size) * _tile(mixer.value_size)
    channels = 2 * mixer.key_heads * mixer.key_size + output.size
    return {
        "qkv": KernelBuffer("fp32" if mixer.fp32_input else "bf16", channels),
        "previous": KernelBuffer("i32", mixer.conv_width - 1),
        "log_decay": gates,
        "beta": gates,
        "query_keys": KernelBuffer("bf16", mixer.key_heads * 2 * CHUNK * _tile(mixer.key_size), scratch=True),
        "transforms": KernelBuffer("fp16", squares, scratch=True),
        "scores": KernelBuffer("bf16", squares, scratch=True),
        "factors": KernelBuffer("fp32", mixer.heads * FACTORS * CHUNK, scratch=True),
        "states": KernelBuffer("fp32", -(-state // CHUNKS_PER_STATE), scratch=True),
        "output": output,
    }


def require_32_bit_indices(mixer: Mixer, tokens: int, chunks: int) -> None:
    """Fail if a pass of that size has a buffer whose elements the kernels could not count."""
    for name, buffer in buffers_of(mixer).items():
        # A program computes the addresses of a whole chunk, even where the pass ends inside it.
        if buffer.size * (chunks if buffer.scratch else tokens + CHUNK) >= 2**31:
            raise BuildError(
                f"In a pass of {tokens:,} tokens, `{name}` of {mixer.name} is too large for the kernels' "
                "32-bit indices. Lower --max-tokens, or use --engines staged."
            )


def _delta_rule(mixer: Mixer) -> tuple[Launch, ...]:
    key_tile, value_tile = _tile(mixer.key_size), _tile(mixer.value_size)
    sizes = (
        ("HEADS", mixer.heads),
        ("KEY_HEADS", mixer.key_heads),
        ("VALUE_SIZE", mixer.value_size),
        ("KEY_TILE", key_tile),
        ("VALUE_TILE", value_tile),
    )
    shared = "chunk_table query_keys transforms scores factors"
    prepare = Launch(
        "prepare",
        "delta_rule",
        "prepare",
        _pointers(mixer, f"qkv taps previous log_decay beta {shared} output"),
        (
            *sizes,
            ("KEY_SIZE", mixer.key_size),
            ("WIDTH", mixer.conv_width),
            ("SLICE", min(32, key_tile, value_tile)),
        ),
        parts=mixer.key_heads,
    )

    def carry(label: str, forked: bool) -> Launch:
        columns = _SMALLEST_TILE if key_tile > 128 else min(32, value_tile)
        # Forks come two or more at a time, and fill a card without thin slices.
        thin = not forked and mixer.heads * value_tile <= _MOST_MULTIPROCESSORS * _SMALLEST_TILE
        return Launch(
            label,
            "delta_rule",
            "carry",
            _pointers(mixer, f"segment_table {shared} states output"),
            (
                *sizes,
                ("SLICE", columns),
                ("THIN_SLICE", _SMALLEST_TILE if thin else columns),
                ("FORKED", forked),
            ),
            parts=mixer.heads * value_tile // columns,
            stages=3 if key_tile <= 128 else 1,  # a wider head leaves no shared memory to load ahead into
            persistent=True,
        )

    return prepare, carry("carry-roots", forked=False), carry("carry-forks", forked=True)


def _attention(mixer: Mixer) -> tuple[Launch, ...]:
    key_tile, value_tile = _tile(mixer.key_size), _tile(mixer.value_size)
    wide = max(key_tile, value_tile) > 128
    sizes = (
        ("HEADS", mixer.heads),
        ("KEY_HEADS", mixer.key_heads),
        ("KEY_SIZE", mixer.key_size),
        ("VALUE_SIZE", mixer.value_size),
        ("KEY_TILE", key_tile),
        ("VALUE_TILE", value_tile),
        ("STEP", 16 if wide else 32),
    )
    pointers = _pointers(mixer, "query key value gate chunk_table output")
    return (Launch("attend", "attention", "attend", pointers, sizes, parts=mixer.heads, stages=3),)


def _segment_attention(mixer: Mixer) -> tuple[Launch, ...]:
    sizes = (
        ("HEADS", mixer.heads),
        ("SIZE", mixer.key_size),
        ("TILE", _tile(mixer.key_size)),
        ("WINDOW", mixer.window),
        ("LENGTH", mixer.table_length),
        *(() if mixer.weights else [("position_table", 0)]),  # a constant in place of the unused pointer
    )
    pointers = _pointers(mixer, f"query key value {' '.join(mixer.weights)} chunk_table output")
    warps, stages = (8, 1) if mixer.weights else (4, 2)  # on fewer warps, a relative bias spills registers
    return (
        Launch("attend", "segment_attention", "attend_segment", pointers, sizes, mixer.heads, warps, stages),
    )


def _pointers(mixer: Mixer, names: str) -> tuple[tuple[str, Element], ...]:
    elements: dict[str, Element] = {
        "chunk_table": "i32",
        "segment_table": "i32",
        **dict.fromkeys(mixer.weights, "fp32"),
    }
    elements |= {name: buffer.element for name, buffer in buffers_of(mixer).items()}
    return tuple((name, elements[name]) for name in names.split())


def _tile(size: int) -> int:
    return max(_SMALLEST_TILE, 1 << (size - 1).bit_length())
