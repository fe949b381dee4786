"""Makes seeded inputs for a mixer, over a forest of trees that is given by its lengths."""

from collections.abc import Sequence
from typing import TypeAlias, cast

import ml_dtypes
import numpy as np

from s1rt.engines.kernels.launches import buffers_of
from s1rt.runtime.bundle.manifest import Mixer
from s1rt.runtime.execution.packing import Piece, Size, TrimmedBlock
from s1rt.runtime.execution.tables import IndexTables
from s1rt.runtime.plan import Block, Readout, Tree
from s1rt.scoring.arrays import Array, Floats

Forest: TypeAlias = Sequence[tuple[int, Sequence[int]]]
"""For each tree, the length of its prefix and those of its blocks. They lie depth first in the pass."""


def bf16(values: Array) -> Floats:
    """Round to the nearest BF16 number."""
    return values.astype(np.float32).astype(ml_dtypes.bfloat16).astype(np.float32)


def index_tables(forest: Forest, conv_width: int) -> IndexTables:
    """Lay out a forest as the runtime would."""
    pieces = []
    for prefix, lengths in forest:
        blocks = tuple(Block("", np.zeros(length, np.int32), cast(Readout, None)) for length in lengths)
        trimmed = tuple(TrimmedBlock(index, block, (), block.ids) for index, block in enumerate(blocks))
        pieces.append(Piece(Tree(np.zeros(prefix, np.int32), blocks), trimmed, Size()))
    return IndexTables(pieces, conv_width)


def random_inputs(mixer: Mixer, forest: Forest, seed: int = 0) -> dict[str, Array]:
    """Return a mixer's inputs, with no padding. BF16 ones are FP32 arrays of rounded values."""
    rng = np.random.default_rng(seed)
    tables = index_tables(forest, mixer.conv_width)

    def normal(*shape: int) -> Floats:
        return rng.standard_normal((tables.length, *shape), np.float32)

    if mixer.kind == "segment_attention":
        heads = {name: bf16(normal(mixer.heads, mixer.key_size)) for name in ("query", "key", "value")}
        weights = {name: bf16(rng.standard_normal(shape)) for name, shape in mixer.weights.items()}
        return {**heads, **weights, "query": 2 * heads["query"], "chunk_table": tables.chunk_table}
    if mixer.kind == "attention":
        return {
            "query": bf16(2 * normal(mixer.heads, mixer.key_size)),  # so that a few keys stand out
            "key": bf16(normal(mixer.key_heads, mixer.key_size)),
            "value": bf16(normal(mixer.key_heads, mixer.value_size)),
            "gate": bf16(normal(mixer.heads, mixer.value_size)),
            "chunk_table": tables.chunk_table,
        }
    qkv = normal(buffers_of(mixer)["qkv"].size)
    return {
        "qkv": qkv if mixer.fp32_input else bf16(qkv),
        "taps": 0.5 * rng.standard_normal((qkv.shape[1], mixer.conv_width), np.float32),
        "previous": tables.previous,
        "log_decay": -np.exp(normal(mixer.heads) - 5),  # slow, so that a state matters for several chunks
        "beta": rng.random((tables.length, mixer.heads), np.float32),
        "chunk_table": tables.chunk_table,
    }
