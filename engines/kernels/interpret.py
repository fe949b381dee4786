"""Runs the kernels' own source on the CPU, in Triton's interpreter, and holds it to the reference."""

import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from s1rt.engines.kernels.forests import Forest, random_inputs
from s1rt.engines.kernels.launches import Element, buffers_of, launches_of
from s1rt.engines.kernels.reference import emulate, error_limit, reference, relative_error
from s1rt.runtime.bundle.manifest import Mixer
from s1rt.runtime.bundle.shapes import CHUNK
from s1rt.runtime.errors import require
from s1rt.runtime.execution.tables import ChunkColumn, segment_table_of
from s1rt.scoring.arrays import Array, Floats

FP32_LIMIT = 1e-4
"""On the `relative_error` of the source when nothing is rounded to 16 bits."""
SAMPLE: Forest = ((66, (2, 0, 5)), (3, (1, 2)))
"""Two trees that fork, with a full chunk, a state carried on, and an empty block."""

_DTYPES: Mapping[Element, type] = {
    "bf16": ml_dtypes.bfloat16,
    "fp16": np.float16,
    "fp32": np.float32,
    "i32": np.int32,
}
_SPARE_TOKENS, _SPARE_CHUNKS = 3, 1


@dataclass(frozen=True)
class MixerCheck:
    """How far a mixer's interpreted kernels were from the f64 reference, by `relative_error`."""

    mixer: str
    precision: str
    """With bf16 it rounds as the cubins do. With fp32 it does not, and so shows much smaller faults."""
    tokens: int
    heads: int
    """How many of the mixer's heads were run."""
    error: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit


def sample_for(mixer: Mixer) -> Forest:
    """Choose a small forest that takes a mixer through all its branches."""
    if mixer.kind != "segment_attention":
        return SAMPLE
    longest = min(2 * CHUNK + mixer.window + 2, mixer.table_length or sys.maxsize)
    return [(length, (0,)) for length in (3, longest, 1)]


def check_mixer(mixer: Mixer, forest: Forest | None = None, seed: int = 0) -> tuple[MixerCheck, ...]:
    """Interpret a mixer at its own sizes on seeded inputs, for the heads that share its last key head."""
    forest = forest or sample_for(mixer)
    inputs = random_inputs(mixer, forest, seed)
    group = mixer.heads // mixer.key_heads
    expected = reference(mixer, forest, inputs)[:, -group:]
    limits = {"fp32": FP32_LIMIT, "bf16": error_limit(emulate(mixer, forest, inputs)[:, -group:], expected)}
    checks = []
    for precision, limit in limits.items():
        rounded = precision == "bf16"  # the two runs also differ in the card, to take both kinds of slice
        actual = interpret_mixer(
            mixer, inputs, rounded=rounded, key_heads=[mixer.key_heads - 1], large_card=rounded
        )
        error = relative_error(actual[: len(expected), -group:], expected)
        checks.append(MixerCheck(mixer.name, precision, len(expected), group, error, limit))
    return tuple(checks)


def interpret_mixer(
    mixer: Mixer,
    inputs: Mapping[str, Array],
    *,
    rounded: bool = True,
    key_heads: Collection[int] | None = None,
    large_card: bool = False,
) -> Floats:
    """Run a mixer's launches on its inputs, padded as a bucket would be, and return the padded output.

    Padding, scratch and the output start as NaN, and an access outside them raises IndexError. Unless
    `rounded`, every 16-bit buffer and product is FP32 instead. `key_heads` limits the run to their programs.
    On a `large_card`, a persistent launch has a program for each thin slice. Otherwise each takes many
    slices.
    """
    run_programs = require(f"{__package__}.interpreter", "build").run_programs

    def widened(element: Element) -> Element:
        return "fp32" if element in ("bf16", "fp16") and not rounded else element

    table = np.pad(inputs["chunk_table"].astype(np.int32), ((0, _SPARE_CHUNKS), (0, 0)))
    chunks, tokens = len(table), int(table[:, ChunkColumn.STOP].max())
    arrays: dict[str, Array] = {"chunk_table": table, "segment_table": segment_table_of(table)}
    arrays |= {name: np.ascontiguousarray(inputs[name], np.float32) for name in mixer.weights}
    for name, buffer in buffers_of(mixer).items():
        shape = chunks if buffer.scratch else tokens + _SPARE_TOKENS, buffer.size
        poison = np.iinfo(np.int32).max if buffer.element == "i32" else np.nan
        arrays[name] = np.full(shape, poison, _DTYPES[widened(buffer.element)])
        if not buffer.scratch and name != "output":
            arrays[name][:tokens] = inputs[name].reshape(tokens, buffer.size)

    for launch in launches_of(mixer):
        pointers = {name: (arrays[name].ctypes.data, widened(element)) for name, element in launch.pointers}
        parts, grid = launch.parts, (chunks, *launch.grid)
        if launch.persistent:
            constants = dict(launch.constants)
            parts *= constants["SLICE"] // constants["THIN_SLICE"] if large_card else 1
            grid = parts * chunks if large_card else parts, *launch.grid
        # This follows `chunks.locate`. A GPU promises no order, and the reverse is the least forgiving.
        programs = [
            (number % grid[0], number // grid[0], 0)
            for number in reversed(range(grid[0] * grid[1]))
            if key_heads is None or number % parts * mixer.key_heads // parts in key_heads
        ]
        run_programs(launch, grid, programs, pointers, [addresses_of(arrays[name]) for name in pointers])
    return arrays["output"].astype(np.float32).reshape(-1, mixer.heads, mixer.value_size)


def addresses_of(array: Array) -> range:
    if not array.flags.c_contiguous:
        raise ValueError("A kernel's buffers must be contiguous.")
    return range(array.ctypes.data, array.ctypes.data + array.nbytes)
