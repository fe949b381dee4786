"""What the mixers should compute, in numpy: exactly, and with the rounding of the cubins.

Both follow a forest's lengths, and read neither `chunk_table` nor `previous`. Both give
[tokens, heads, value_size].
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product

import numpy as np

from s1rt.engines.kernels.forests import Forest, bf16
from s1rt.engines.kernels.launches import L2_EPSILON, LEAST_LOG2_DECAY
from s1rt.runtime.bundle.manifest import Mixer
from s1rt.runtime.bundle.shapes import CHUNK
from s1rt.scoring.arrays import Array, Doubles

_BF16_EPSILON = 2.0**-8
_MARGIN = 2.0
"""A GPU sums in another order and approximates exp2, so it rounds as much as the emulation, but elsewhere."""


def reference(mixer: Mixer, forest: Forest, inputs: Mapping[str, Array]) -> Doubles:
    """Compute a mixer token by token, in f64."""
    wide = {name: values.astype(np.float64) for name, values in inputs.items()}
    kinds: dict[str, Callable[[Mixer, Forest, Mapping[str, Array]], Array]] = {
        "delta_rule": _delta_rule,
        "attention": _attention,
        "segment_attention": _segment_attention,
    }
    return kinds[mixer.kind](mixer, forest, wide)


def emulate(mixer: Mixer, forest: Forest, inputs: Mapping[str, Array]) -> Array:
    """Compute a mixer by the kernels' method, rounding wherever they do."""
    if mixer.kind == "attention":
        return bf16(_attention(mixer, forest, inputs, rounded=True))
    if mixer.kind == "segment_attention":
        return bf16(_segment_attention(mixer, forest, inputs, rounded=True))
    return bf16(_chunked_delta_rule(mixer, forest, inputs))


def relative_error(actual: Array, expected: Doubles) -> float:
    """Return the worst token's distance, as a share of a typical token's length. NaN counts as infinite."""
    distances = np.square(actual.astype(np.float64) - expected).sum((1, 2))
    error = np.sqrt(distances.max() / np.square(expected).sum((1, 2)).mean())
    return float(np.nan_to_num(error, nan=np.inf, posinf=np.inf))


def error_limit(emulated: Array, expected: Doubles) -> float:
    """Return the gate on a cubin's `relative_error`, from the emulation's on the same inputs."""
    return _MARGIN * max(relative_error(emulated, expected), _BF16_EPSILON)


def _segments(forest: Forest) -> Iterator[tuple[range, range]]:
    """Yield the tokens of each prefix and block, after those of the prefix that it continues, if any."""
    stop = 0
    for length, blocks in forest:
        prefix = range(stop, stop := stop + length)
        yield range(0), prefix
        for size in blocks:
            yield prefix, range(stop, stop := stop + size)


def _attention(mixer: Mixer, forest: Forest, inputs: Mapping[str, Array], rounded: bool = False) -> Array:
    # [key_heads, tokens, size]
    keys, values = inputs["key"].swapaxes(0, 1), inputs["value"].swapaxes(0, 1)
    output = np.empty_like(inputs["gate"])
    for past, own in _segments(forest):
        path_keys, path_values = keys[:, [*past, *own]], values[:, [*past, *own]]
        for start in range(0, len(own), CHUNK):
            tokens, seen = own[start : start + CHUNK], len(past) + min(start + CHUNK, len(own))
            # [key_heads, heads of each, tokens, size]
            query = (
                inputs["query"][tokens]
                .swapaxes(0, 1)
                .reshape(mixer.key_heads, -1, len(tokens), mixer.key_size)
            )
            scores = query @ path_keys[:, None, :seen].mT * mixer.key_size**-0.5
            scores[..., -len(tokens) :][..., ~np.tri(len(tokens), dtype=bool)] = -np.inf
            weights = np.exp(scores - scores.max(-1, keepdims=True))
            mixed = (bf16(weights) if rounded else weights) @ path_values[:, None, :seen]
            mixed /= weights.sum(-1, keepdims=True)
            output[tokens] = mixed.reshape(mixer.heads, len(tokens), -1).swapaxes(0, 1)
    gated: Array = output * _sigmoid(inputs["gate"])
    return gated


def _segment_attention(
    mixer: Mixer, forest: Forest, inputs: Mapping[str, Array], rounded: bool = False
) -> Array:
    output = np.empty_like(inputs["value"])
    for (_, own), head in product(_segments(forest), range(mixer.heads)):
        if not own:
            continue
        query, key, value = (inputs[name][own, head] for name in ("query", "key", "value"))
        offsets = np.subtract.outer(own, own).T  # of the column's token from the row's
        scores = query @ key.T
        if mixer.table_length:
            table = inputs["position_table"][:, head]
            by_query, by_key = (
                np.take_along_axis(rows @ vectors.T, offsets + mixer.table_length - 1, 1)
                for rows, vectors in zip((query, key), bf16(table) if rounded else table, strict=True)
            )
            scores += by_query + by_key.T
        if mixer.window:
            scores[abs(offsets) > mixer.window] = -np.inf
        weights = np.exp((scores - scores.max(1, keepdims=True)) * mixer.key_size**-0.5)
        output[own, head] = (bf16(weights) if rounded else weights) @ value / weights.sum(1, keepdims=True)
    return output


def _delta_rule(mixer: Mixer, forest: Forest, inputs: Mapping[str, Array]) -> Doubles:
    query, key, value = _convolved(mixer, forest, inputs)
    query, key = query * _inverse_norm(query) * mixer.key_size**-0.5, key * _inverse_norm(key)
    output = np.empty_like(value)
    saved = zero = np.zeros((mixer.heads, mixer.key_size, mixer.value_size))
    for past, own in _segments(forest):
        state = saved if past else zero
        for token in own:
            state = state * np.exp(inputs["log_decay"][token])[:, None, None]
            error = value[token] - (key[token, :, None] @ state)[:, 0]
            state += key[token, :, :, None] * (inputs["beta"][token, :, None] * error)[:, None]
            output[token] = (query[token, :, None] @ state)[:, 0]
        if not past:
            saved = state
    return output


def _chunked_delta_rule(mixer: Mixer, forest: Forest, inputs: Mapping[str, Array]) -> Array:
    """Follow the formulas at the top of `delta_rule.py`, with heads first."""
    queries, keys, values = (bf16(rows).swapaxes(0, 1) for rows in _convolved(mixer, forest, inputs))
    log_decay = np.maximum(inputs["log_decay"], LEAST_LOG2_DECAY * np.log(2))
    output = np.empty_like(values)
    saved = zero = np.zeros((mixer.heads, mixer.key_size, mixer.value_size), np.float32)
    for past, own in _segments([_joined(*tree) for tree in forest]):
        state = saved if past else zero
        for start in own[::CHUNK]:
            chunk = slice(start, min(start + CHUNK, own.stop))
            query, key, value = queries[:, chunk], keys[:, chunk], values[:, chunk]
            query_scale, key_scale = _inverse_norm(query) * mixer.key_size**-0.5, _inverse_norm(key)
            beta = inputs["beta"][chunk].T[..., None]
            g = log_decay[chunk].T[..., None].cumsum(1)
            decay = np.tril(np.exp(np.minimum(g - g.mT, 0)))
            scores = bf16(_fp16(query @ key.mT * query_scale * key_scale.mT) * decay)
            inverse = _invert(_fp16(key @ key.mT * key_scale * key_scale.mT) * decay * beta)
            update = _fp16(inverse * beta.mT) @ bf16(value - key @ bf16(state) * np.exp(g) * key_scale)
            output[:, chunk] = query @ bf16(state) * np.exp(g) * query_scale + scores @ bf16(update)
            state = state * np.exp(g[:, -1:]) + key.mT @ bf16(update * np.exp(g[:, -1:] - g) * key_scale)
        if not past:
            saved = state
    return output.swapaxes(0, 1)


def _joined(prefix: int, blocks: Sequence[int]) -> tuple[int, Sequence[int]]:
    """Join a prefix to its only block, as the runtime does, which moves the edges of the chunks."""
    return (prefix + sum(blocks), ()) if np.count_nonzero(blocks) == 1 else (prefix, blocks)


def _invert(lower: Array) -> Array:
    i, j = np.indices(lower.shape[1:])
    negated = _fp16(-np.tril(lower, -1))
    inverse: Array = (i == j).astype(np.float32)
    for level in range(CHUNK.bit_length() - 1):
        corners = np.where((i >> level) ^ 1 == j >> level, negated, 0)
        inverse = inverse + _fp16(_fp16(inverse @ corners) @ inverse)
    return inverse


def _convolved(mixer: Mixer, forest: Forest, inputs: Mapping[str, Array]) -> tuple[Array, Array, Array]:
    """Return the queries, keys and values, each [tokens, heads, size]."""
    qkv, width = inputs["qkv"], mixer.conv_width
    mixed = np.empty_like(qkv)
    for past, own in _segments(forest):
        path = np.pad(qkv[[*past, *own]], ((width - 1, 0), (0, 0)))[len(past) :]
        mixed[own.start : own.stop] = sum(
            path[tap : tap + len(own)] * inputs["taps"][:, tap] for tap in range(width)
        )
    edge = mixer.key_heads * mixer.key_size
    query, key, value = np.split(mixed * _sigmoid(mixed), [edge, 2 * edge], axis=1)

    def shared(rows: Array) -> Array:
        return rows.reshape(-1, mixer.key_heads, mixer.key_size).repeat(mixer.heads // mixer.key_heads, 1)

    return shared(query), shared(key), value.reshape(-1, mixer.heads, mixer.value_size)


def _inverse_norm(rows: Array) -> Array:
    scale: Array = (np.square(rows).sum(-1, keepdims=True) + L2_EPSILON) ** -0.5
    return scale


def _sigmoid(values: Array) -> Array:
    result: Array = np.exp(-np.logaddexp(0, -values))
    return result


def _fp16(values: Array) -> Array:
    return values.astype(np.float16).astype(np.float32)
