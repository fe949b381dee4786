"""Metrics from summed tallies. They broadcast, so that a thousand resamples cost one call.

A metric with nothing to measure, such as recall where nothing is expected, is NaN.
"""

from dataclasses import dataclass

import numpy as np

from s1rt.scoring.arrays import Array, Doubles
from s1rt.scoring.tallies import BINS, Counts, Tally

SHARES = ("precision", "recall", "f1")
OVERLAP_SHARES = tuple(f"overlap_{name}" for name in SHARES)
LOSSES = ("log_loss", "brier", "calibration_error", "level_error")
"""The metrics of which less is better."""

_SUMS = 6
_FIRST_LABEL = _SUMS + 3 * BINS
_PER_LABEL = len(Counts._fields)


def as_columns(tally: Tally, labels: dict[str, int]) -> tuple[Array, Doubles]:
    """Lay a tally out as the columns and values of a sparse row. `labels` numbers the labels, and grows."""
    sums = [1, tally.right, tally.scored, tally.log_loss, tally.brier, tally.level_error]
    numbers = np.array([labels.setdefault(name, len(labels)) for name in tally.labels], np.intp)
    own = _FIRST_LABEL + _PER_LABEL * numbers[:, None] + np.arange(_PER_LABEL)
    columns = np.concatenate([np.arange(_FIRST_LABEL), own.ravel()])
    values = np.concatenate([sums, tally.bins.ravel(), *tally.labels.values()])
    return columns[values != 0], values[values != 0]


def column_count(labels: int) -> int:
    return _FIRST_LABEL + _PER_LABEL * labels


@dataclass(frozen=True, eq=False)
class Totals:
    """The sums of rows that `as_columns` laid out, with any axes in front."""

    values: Doubles

    @property
    def sums(self) -> Doubles:
        """[6, ...]: rows, right ones, scored terms, log loss, Brier score and level error."""
        return np.moveaxis(self.values[..., :_SUMS], -1, 0)

    @property
    def bins(self) -> Doubles:
        """[3, ..., BINS], as in a `Tally`."""
        bins = self.values[..., _SUMS:_FIRST_LABEL].reshape(*self.values.shape[:-1], 3, BINS)
        return np.moveaxis(bins, -2, 0)

    @property
    def counts(self) -> Doubles:
        """[4, ..., labels], in the order of `Counts`."""
        return np.array([self.values[..., _FIRST_LABEL + each :: _PER_LABEL] for each in range(_PER_LABEL)])


def metrics(kind: str, totals: Totals) -> dict[str, Doubles]:
    """Compute the metrics of one kind of question.

    A choice's or score's precision, recall and F1 are means over the options that were expected or answered,
    where one that was only one of the two has 0. The other kinds count all their labels together.
    """
    rows, right, scored, log_loss, brier, level_error = totals.sums
    found = {"accuracy": ratio(right, rows)}
    if kind in ("choice", "score"):
        expected, answered, hits, _ = totals.counts
        present = np.count_nonzero(expected + answered, axis=-1)
        for name, values in shares(expected, answered, hits).items():
            found[name] = ratio(np.nansum(values, axis=-1), present * ~np.isnan(values).all(axis=-1))
    else:
        found |= label_metrics(kind, totals.counts.sum(axis=-1))
    forecasts, probability, came_true = totals.bins
    found |= {
        "log_loss": ratio(log_loss, scored),
        "brier": ratio(brier, scored),
        "calibration_error": ratio(np.abs(probability - came_true).sum(axis=-1), forecasts.sum(axis=-1)),
    }
    return found | ({"level_error": ratio(level_error, scored)} if kind == "score" else {})


def label_metrics(kind: str, counts: Doubles) -> dict[str, Doubles]:
    """Compute precision, recall and F1 from `Totals.counts`; for spans, by overlap too."""
    expected, answered, hits, overlaps = counts
    by_overlap = zip(OVERLAP_SHARES, shares(expected, answered, overlaps).values(), strict=True)
    return shares(expected, answered, hits) | (dict(by_overlap) if kind == "span" else {})


def shares(expected: Array, answered: Array, hits: Array) -> dict[str, Doubles]:
    values = ratio(hits, answered), ratio(hits, expected), ratio(2 * hits, expected + answered)
    return dict(zip(SHARES, values, strict=True))


def ratio(part: Array, whole: Array) -> Doubles:
    quotient: Doubles = np.divide(part, whole, out=np.full(np.shape(part), np.nan), where=whole != 0)
    return quotient
