"""The convolution and the gated delta rule over a packed pass, as Triton kernels.

Within a chunk, let g be the running sum of the log decay, D[i, j] = exp(g[i] - g[j]) for i >= j, and Q and K
the unit queries and keys. From the state S [key_size, value_size] that the chunk starts with:

    T = inverse(I + strictly_lower(beta D * (K K'))) diag(beta)       `transforms`
    P = D * (Q K') / sqrt(key_size)                                   `scores`
    U = T (V - exp(g) K S)                                            what each token writes to the state
    output = exp(g) Q S / sqrt(key_size) + P U
    S = exp(g[-1]) S + K' (exp(g[-1] - g) U)

`prepare` computes all that does not depend on S, for all chunks at once, and `carry` walks each segment.
Products take BF16 operands and accumulate in FP32, and the state stays FP32. Between the two kernels lie:

    query_keys           [chunks, KEY_HEADS, 2, CHUNK, KEY_TILE]   not normalised; zero past a chunk's end
    transforms, scores   [chunks, HEADS, CHUNK, CHUNK]             FP16 and BF16
    factors              [chunks, HEADS, FACTORS, CHUNK]           FP32: each token's decays and norms
    states               [slots, HEADS, KEY_TILE, VALUE_TILE]      FP32: the state at the end of a prefix
    output               [tokens, HEADS, VALUE_SIZE]               holds V until `carry` replaces it

A *_TILE is a head's size, padded to what the products need.
"""

import triton
import triton.language as tl

from s1rt.engines.kernels import launches
from s1rt.engines.kernels.chunks import (
    CHUNK,
    COLUMNS,
    FIRST_CHUNK,
    LOAD_SLOT,
    LOG2_E,
    ROOTS,
    SAVE_SLOT,
    SEGMENT_CHUNKS,
    SEGMENT_COLUMNS,
    SEGMENTS,
    START,
    STOP,
    locate,
    within,
)

L2_EPSILON = tl.constexpr(launches.L2_EPSILON)
LEAST_LOG2_DECAY = tl.constexpr(launches.LEAST_LOG2_DECAY)
LEVELS = tl.constexpr(CHUNK.value.bit_length() - 1)

# The rows of `factors` scale K S, Q S, U and S. The last holds only one number.
FACTORS = tl.constexpr(launches.FACTORS)
RECALL, READ, WRITE, KEEP = map(tl.constexpr, range(launches.FACTORS))


@triton.jit
def convolve(
    qkv, taps, previous, tokens, live, first, columns,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Return SiLU of the convolution along each token's own path, and zero where there is no token.

    `tokens` and `live` are [CHUNK, 1]. `columns` [1, n] count from channel `first`, where a head starts.
    """
    channels = first + columns
    weights = taps + (first + (columns if SIZE == TILE else tl.minimum(columns, SIZE - 1))) * WIDTH
    own = tl.load(qkv + tokens * CHANNELS + channels, within(live, columns, SIZE, TILE), 0.0)
    total = own.to(tl.float32) * tl.load(weights + (WIDTH - 1))
    for tap in tl.static_range(WIDTH - 1):
        source = tl.load(previous + tokens * (WIDTH - 1) + tap, live, 0) - 1
        earlier = tl.load(qkv + source * CHANNELS + channels, within(source >= 0, columns, SIZE, TILE), 0.0)
        total += earlier.to(tl.float32) * tl.load(weights + tap)
    return total / (1.0 + tl.exp2(total * -LOG2_E))


@triton.jit
def invert(lower, OPERAND: tl.constexpr):
    """Return the inverse of I + the strictly lower part of `lower`, by doubling its diagonal blocks.

    Every intermediate is a block of the true inverse, whose entries are at most 1. A series in powers of
    `lower` would overflow on a run of equal keys.
    """
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    negated = tl.where(i > j, -lower, 0.0).to(OPERAND)
    inverse = tl.where(i == j, 1.0, tl.where(i ^ 1 == j, negated, 0.0)).to(OPERAND)
    for level in range(1, LEVELS):
        corners = tl.where((i >> level) ^ 1 == j >> level, negated, 0.0)  # which join two blocks of 2**level
        inverse += tl.dot(tl.dot(inverse, corners).to(OPERAND), inverse).to(OPERAND)
    return inverse.to(tl.float32)


@triton.jit
def prepare(
    qkv, taps, previous, log_decay, beta, chunk_table, query_keys, transforms, scores, factors, output,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    KEY_TILE: tl.constexpr, VALUE_TILE: tl.constexpr, WIDTH: tl.constexpr, SLICE: tl.constexpr,
):  # fmt: skip
    """Compute all that does not depend on the state. One program takes one chunk and key head."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    # FP16 has TF32's precision at twice its speed, and serves for matrices whose entries are at most 1.
    BOUNDED: tl.constexpr = transforms.dtype.element_ty

    chunk, key_head = locate(KEY_HEADS)
    start, stop = (
        tl.load(chunk_table + chunk * COLUMNS + START),
        tl.load(chunk_table + chunk * COLUMNS + STOP),
    )
    if start == stop:
        return
    slots = tl.arange(0, CHUNK)
    i, j = slots[:, None], slots[None, :]
    tokens = start + i
    live = tokens < stop

    for index in range(GROUP * (VALUE_TILE // SLICE)):
        head = key_head * GROUP + index // (VALUE_TILE // SLICE)
        columns = index % (VALUE_TILE // SLICE) * SLICE + tl.arange(0, SLICE)[None, :]
        first = 2 * KEY_HEADS * KEY_SIZE + head * VALUE_SIZE
        value = convolve(
            qkv, taps, previous, tokens, live, first, columns, CHANNELS, WIDTH, VALUE_SIZE, VALUE_TILE
        )
        cells = (tokens * HEADS + head) * VALUE_SIZE + columns
        tl.store(output + cells, value, within(live, columns, VALUE_SIZE, VALUE_TILE))

    # Heads go through in slices of columns, to fit the registers, and so are normalised later, by factors.
    rows = query_keys + ((chunk * KEY_HEADS + key_head) * 2 * CHUNK + i) * KEY_TILE
    for index in range(2 * (KEY_TILE // SLICE)):
        is_key = index // (KEY_TILE // SLICE)
        columns = index % (KEY_TILE // SLICE) * SLICE + tl.arange(0, SLICE)[None, :]
        first = (is_key * KEY_HEADS + key_head) * KEY_SIZE
        mixed = convolve(
            qkv, taps, previous, tokens, live, first, columns, CHANNELS, WIDTH, KEY_SIZE, KEY_TILE
        )
        tl.store(rows + is_key * CHUNK * KEY_TILE + columns, mixed)

    # Given the convolution as an operand, Triton 3.9 would compute it again for each product's layout.
    tl.debug_barrier()
    query_key = tl.zeros([CHUNK, CHUNK], tl.float32)
    key_key = tl.zeros([CHUNK, CHUNK], tl.float32)
    query_squares = tl.zeros([CHUNK], tl.float32)
    for offset in range(0, KEY_TILE, SLICE):
        cells = rows + offset + tl.arange(0, SLICE)[None, :]
        query, key = tl.load(cells), tl.load(cells + CHUNK * KEY_TILE)
        query_squares += tl.sum(query.to(tl.float32) * query.to(tl.float32), 1)
        query_key = tl.dot(query, tl.trans(key), query_key)
        key_key = tl.dot(key, tl.trans(key), key_key)
    # The norms are those of the rounded rows, so the keys that the products see are exactly unit.
    query_scale = tl.rsqrt((query_squares + L2_EPSILON) * KEY_SIZE)
    key_scale = tl.rsqrt(tl.sum(tl.where(i == j, key_key, 0.0), 1) + L2_EPSILON)
    query_key = (query_key * query_scale[:, None] * key_scale[None, :]).to(BOUNDED)
    key_key = (key_key * key_scale[:, None] * key_scale[None, :]).to(BOUNDED)

    # Keeping what the heads have in common outside the loop would take more registers than there are.
    for head in tl.range(key_head * GROUP, (key_head + 1) * GROUP, disable_licm=True):
        # An empty slot has no decay and a beta of zero, so it leaves the state alone.
        gates, filled = (start + slots) * HEADS + head, start + slots < stop
        strength = tl.load(beta + gates, filled, 0.0)
        steps = tl.load(log_decay + gates, filled, 0.0) * LOG2_E
        steps = tl.where(steps < LEAST_LOG2_DECAY, LEAST_LOG2_DECAY, steps)
        g, whole = tl.cumsum(steps, 0), tl.sum(steps, 0)

        block = chunk * HEADS + head
        own_factors = factors + block * FACTORS * CHUNK
        tl.store(own_factors + RECALL * CHUNK + slots, tl.exp2(g) * key_scale)
        tl.store(own_factors + READ * CHUNK + slots, tl.exp2(g) * query_scale)
        tl.store(own_factors + WRITE * CHUNK + slots, tl.exp2(whole - g) * key_scale)
        tl.store(own_factors + KEEP * CHUNK, tl.exp2(whole))

        decay = tl.exp2(tl.where(i >= j, g[:, None] - g[None, :], float("-inf")))
        square = (block * CHUNK + i) * CHUNK + j
        tl.store(scores + square, query_key.to(tl.float32) * decay)
        inverse = invert(key_key.to(tl.float32) * decay * strength[:, None], BOUNDED)
        tl.store(transforms + square, inverse * strength[None, :])


@triton.jit
def carry(
    segment_table, chunk_table, query_keys, transforms, scores, factors, states, output,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, VALUE_SIZE: tl.constexpr, KEY_TILE: tl.constexpr,
    VALUE_TILE: tl.constexpr, SLICE: tl.constexpr, THIN_SLICE: tl.constexpr, FORKED: tl.constexpr,
):  # fmt: skip
    """Carry the states through the segments that start from zero or, if FORKED, those that continue them.

    A program takes so much shared memory that a multiprocessor holds one, even if it has no work. So there is
    one for each multiprocessor, and they share out the slices of the states. Thin slices spread a few
    segments over more of the card, and are chosen if each then has a program to itself.
    """
    roots = tl.load(segment_table + ROOTS)
    first = roots if FORKED else 0
    count = tl.load(segment_table + SEGMENTS) - roots if FORKED else roots
    firsts = segment_table + first * SEGMENT_COLUMNS + FIRST_CHUNK
    PARTS: tl.constexpr = HEADS * VALUE_TILE // SLICE
    THIN_PARTS: tl.constexpr = HEADS * VALUE_TILE // THIN_SLICE
    program, programs = tl.program_id(0), tl.num_programs(0)

    if THIN_SLICE < SLICE and count * THIN_PARTS <= programs:
        if program < count * THIN_PARTS:
            carry_slice(
                tl.load(firsts + program // THIN_PARTS * SEGMENT_COLUMNS), program % THIN_PARTS,
                chunk_table, query_keys, transforms, scores, factors, states, output,
                HEADS, KEY_HEADS, VALUE_SIZE, KEY_TILE, VALUE_TILE, THIN_SLICE, FORKED,
            )  # fmt: skip
    else:
        for work in tl.range(program, count * PARTS, programs, num_stages=1, disable_licm=True):
            carry_slice(
                tl.load(firsts + work // PARTS * SEGMENT_COLUMNS), work % PARTS,
                chunk_table, query_keys, transforms, scores, factors, states, output,
                HEADS, KEY_HEADS, VALUE_SIZE, KEY_TILE, VALUE_TILE, SLICE, FORKED,
            )  # fmt: skip


@triton.jit
def carry_slice(
    first_chunk, part, chunk_table, query_keys, transforms, scores, factors, states, output,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, VALUE_SIZE: tl.constexpr,
    KEY_TILE: tl.constexpr, VALUE_TILE: tl.constexpr, SLICE: tl.constexpr, FORKED: tl.constexpr,
):  # fmt: skip
    """Carry SLICE columns of one head's state through the segment that starts at `first_chunk`."""
    SLICES: tl.constexpr = VALUE_TILE // SLICE
    OPERAND: tl.constexpr = query_keys.dtype.element_ty

    row = chunk_table + first_chunk * COLUMNS
    chunks = tl.load(row + SEGMENT_CHUNKS)
    start, stop = tl.load(row + START), tl.load(row + (chunks - 1) * COLUMNS + STOP)
    head = part // SLICES
    key_head = head // (HEADS // KEY_HEADS)
    slots, channels = tl.arange(0, CHUNK), tl.arange(0, KEY_TILE)
    i, j = slots[:, None], slots[None, :]
    columns = part % SLICES * SLICE + tl.arange(0, SLICE)[None, :]

    STATE: tl.constexpr = HEADS * KEY_TILE * VALUE_TILE
    state_cells = (head * KEY_TILE + channels[:, None]) * VALUE_TILE + columns
    if FORKED:
        state = tl.load(states + (tl.load(row + LOAD_SLOT) - 1) * STATE + state_cells)
    else:
        state = tl.zeros([KEY_TILE, SLICE], tl.float32)

    STRIDE: tl.constexpr = KEY_HEADS * 2 * CHUNK * KEY_TILE
    queries = query_keys + key_head * 2 * CHUNK * KEY_TILE
    keys = queries + CHUNK * KEY_TILE
    tile, square = i * KEY_TILE + channels[None, :], i * CHUNK + j
    key = tl.load(keys + first_chunk * STRIDE + tile)
    for step in range(chunks):
        chunk, tokens = first_chunk + step, start + step * CHUNK + i
        block = chunk * HEADS + head
        cells = output + (tokens * HEADS + head) * VALUE_SIZE + columns
        live = within(tokens < stop, columns, VALUE_SIZE, VALUE_TILE)
        own_factors = factors + block * FACTORS * CHUNK
        recall, read = tl.load(own_factors + RECALL * CHUNK + i), tl.load(own_factors + READ * CHUNK + i)
        write, keep = tl.load(own_factors + WRITE * CHUNK + i), tl.load(own_factors + KEEP * CHUNK)

        rounded = state.to(OPERAND)
        error = (tl.load(cells, live, 0.0).to(tl.float32) - tl.dot(key, rounded) * recall).to(OPERAND)
        # On a run of equal tokens, T's rounding errors add up over the chunk: to 13% in BF16. The other
        # operand could overflow FP16, so T goes in as two BF16 terms.
        transform = tl.load(transforms + block * CHUNK * CHUNK + square).to(tl.float32)
        leading = transform.to(OPERAND)
        update = tl.dot((transform - leading.to(tl.float32)).to(OPERAND), error)
        update = tl.dot(leading, error, update)  # [CHUNK, SLICE]

        # Triton 3.9 loads the other operands ahead by itself, but not one that is used in two layouts.
        next_key = tl.load(keys + (first_chunk + tl.minimum(step + 1, chunks - 1)) * STRIDE + tile)
        result = tl.dot(tl.load(queries + chunk * STRIDE + tile), rounded) * read
        result = tl.dot(tl.load(scores + block * CHUNK * CHUNK + square), update.to(OPERAND), result)
        tl.store(cells, result, live)
        state = tl.dot(tl.trans(key), (update * write).to(OPERAND), state * keep)
        key = next_key

    if not FORKED:
        save_slot = tl.load(row + SAVE_SLOT)
        if save_slot > 0:
            tl.store(states + (save_slot - 1) * STATE + state_cells, state)
