"""Judges one engine or kernel alone: its output against the exact one, for the very same inputs.

The limits come from how far the CPU emulation lies from that exact output. That is one layer's rounding, so
they do not grow with depth. Errors are shares of what the graph computed: for a graph that adds to the
residual stream, of what it added. Nothing is exempt.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from s1rt.engines.verify.results import Measure
from s1rt.scoring.arrays import Array, Floats

_FP32_FLOOR = 1e-4
"""FP32's own gate, for outputs that the emulation does not round at all."""
_FP32_STEPS = 2e-6
"""A few FP32 roundings of the output itself, which may be a residual far larger than what was added to it."""
_TOKEN_MARGIN, _MEAN_MARGIN = 4.0, 2.0
"""An engine fuses and reorders, so it rounds about as much as the emulation, but in other places."""
_FEW_CHANNELS = 8
"""A distance over this few channels varies so much that its margin is doubled."""
_LARGEST_PREDICTION = 0.05
_SLOPE_FLOOR = 0.003
"""Above 2**-9, the most that rounding one factor to BF16 can scale a product."""
_STANDARD_ERRORS = 5
_SHARED_ERRORS = 0.25


@dataclass(frozen=True, eq=False)
class Reference:
    """One output of one graph, for one piece's inputs. Each array is [rows, channels]."""

    exact: Floats
    emulated: Floats
    terms: Sequence[Floats]
    """What each mixer and MLP added to the residual stream. Any other output is its own only term."""


@dataclass(frozen=True)
class LayerErrors:
    token: Measure
    """The distance of the token that is furthest off."""
    mean: Measure
    slope: Measure
    """By what share a term is too large or small. Rounding errors cancel in it; a wrong scale does not."""

    @property
    def share(self) -> float:
        """The largest share of a limit that an error takes."""
        return max(measure.share for measure in (self.token, self.mean, self.slope))

    @classmethod
    def worst(cls, several: Sequence["LayerErrors"]) -> "LayerErrors":
        return cls(
            _nearest_limit(each.token for each in several),
            _nearest_limit(each.mean for each in several),
            _nearest_limit(each.slope for each in several),
        )


@dataclass(frozen=True, eq=False)
class Limits:
    """How far one output of one piece may lie from the exact one."""

    exact: Floats
    scale: Floats
    """What errors are divided by, so that a token's distance is a share of what was computed for it."""
    tokens: Array
    mean: float
    terms: Sequence[Floats]
    """Scaled like the errors, and so that a product with them is a least-squares slope."""
    slopes: Sequence[float]

    def errors(self, actual: Floats) -> LayerErrors:
        """Measure a finite output of the right shape."""
        with np.errstate(over="ignore", invalid="ignore"):
            error = (actual.reshape(self.exact.shape) - self.exact) / self.scale
            distances = np.nan_to_num(_lengths(error))
            slopes = np.nan_to_num(np.array([_dots(error, term).sum() for term in self.terms], np.float32))
        worst = int((distances / self.tokens).argmax())
        return LayerErrors(
            Measure(float(distances[worst]), float(self.tokens[worst])),
            Measure(float(distances.mean(dtype=float)), self.mean),
            _nearest_limit(map(Measure, np.abs(slopes).tolist(), self.slopes)),
        )


def limits_for(pieces: Sequence[Mapping[str, Reference]]) -> list[dict[str, Limits]]:
    """Derive the limits on each output of one graph, for each of some pieces.

    The pieces together say what is typical of a channel and of a token. Beyond that, a token that amplifies
    rounding widens only its own limit.
    """
    roundings = {name: _roundings([piece[name] for piece in pieces]) for name in pieces[0]}
    limits = []
    for index, piece in enumerate(pieces):
        own = {name: each[index] for name, each in roundings.items()}
        # In the decay's few channels, a sensitive token may be spared by chance. The other outputs show it.
        sensitivity = np.max([np.maximum(_lengths(each.noise), each.high) for each in own.values()], axis=0)
        for name in (name for name, output in piece.items() if len(output.terms) > 1):
            sensitivity = np.maximum(sensitivity, _after_norm(piece[name].exact, own[name]))
        size = np.max([each.size for each in own.values()], axis=0)
        limits.append({name: _limits(piece[name], each, sensitivity, size) for name, each in own.items()})
    return limits


@dataclass(frozen=True, eq=False)
class _Rounding:
    """The emulation's errors in one output of one piece, divided by `scale`."""

    scale: Floats
    noise: Floats
    size: Floats
    """Each token's, in multiples of a typical token's, and at least 1."""
    usual: float
    """The median distance of a token, in all the pieces."""
    high: float
    """The distance that 99 tokens in 100 stay within."""


def _roundings(pieces: Sequence[Reference]) -> list[_Rounding]:
    computed = [np.sum(piece.terms, axis=0) for piece in pieces]
    # A few channels are a thousand times larger than the rest, and would hide every error in those.
    channels = _at_least_typical(np.sqrt(np.square(np.concatenate(computed), dtype=float).mean(axis=0)))
    sizes = _at_least_typical(np.concatenate([_lengths(each / channels) for each in computed]))
    edges = np.cumsum([len(each) for each in computed])[:-1]
    scales = [own[:, None] * channels for own in np.split(sizes, edges)]
    noises = [(piece.emulated - piece.exact) / scale for piece, scale in zip(pieces, scales, strict=True)]
    usual, high = np.quantile(np.concatenate([*map(_lengths, noises)]), (0.5, 0.99), method="lower")
    relative = np.split(sizes / sizes.min(), edges)
    return [_Rounding(*each, usual, high) for each in zip(scales, noises, relative, strict=True)]


def _after_norm(residual: Floats, rounding: _Rounding) -> Array:
    """Predict each token's error once the residual stream has been normed.

    Where a token's few huge channels happen to cancel, the norm magnifies their rounding. That is a matter
    of so few numbers that the emulation may not show it.
    """
    errors = rounding.high * _lengths(rounding.scale) / np.sqrt(residual.shape[1])
    shares: Array = np.minimum(errors / _lengths(residual).clip(1e-12), _LARGEST_PREDICTION)
    return shares


def _limits(piece: Reference, rounding: _Rounding, sensitivity: Array, size: Array) -> Limits:
    scale, noise, (rows, channels) = rounding.scale, rounding.noise, piece.exact.shape
    floor = _FP32_FLOOR + _FP32_STEPS * _lengths(piece.exact / scale)
    # The decay and β saturate, so they do not grow with a token's size, although their errors do.
    tokens = floor + _TOKEN_MARGIN * (1 + size * _FEW_CHANNELS / channels) * sensitivity
    likely = np.maximum(_lengths(noise), rounding.usual)
    mean = (floor + _MEAN_MARGIN * likely).mean() + tokens.max() / rows  # one token may use all of its limit
    terms, slopes = [], []
    # A wrong scale before a sigmoid shows in the spread of its output, and hardly in its size.
    spread = [piece.exact - piece.exact.mean(axis=0)] if len(piece.terms) == 1 and rows > 1 else []
    for direction in (term / scale for term in (*piece.terms, *spread)):
        # No token weighs more than a typical one, or the slope would be the error of one or two.
        term = direction / np.square(_at_least_typical(_lengths(direction)))[:, None]
        term /= max(float(_dots(term, direction).sum()), 1e-12)
        by_token = _dots(noise, term)
        # A few tokens may happen to show little noise along the term, so expect no less than a random share.
        random = (floor + sensitivity) * _lengths(term) / np.sqrt(channels)
        standard_error = np.linalg.norm(np.maximum(np.abs(by_token), random))
        # A stage holds mixers, which hand one token's errors to the others, so these cancel only in part.
        shared = _SHARED_ERRORS * (likely * _lengths(term)).sum() if len(piece.terms) > 2 else 0
        terms.append(term)
        slopes.append(float(_SLOPE_FLOOR + abs(by_token.sum()) + shared + _STANDARD_ERRORS * standard_error))
    return Limits(piece.exact, scale, tokens, float(mean), terms, slopes)


def _at_least_typical(sizes: Array) -> Floats:
    raised: Floats = np.maximum(sizes, max(np.median(sizes), 1e-12)).astype(np.float32)
    return raised


def _dots(first: Array, second: Array) -> Array:
    products: Array = np.einsum("rc,rc->r", first, second)
    return products


def _lengths(rows: Array) -> Array:
    lengths: Array = np.sqrt(_dots(rows, rows))
    return lengths


def _nearest_limit(measures: Iterable[Measure]) -> Measure:
    return max(measures, key=lambda measure: measure.share)
