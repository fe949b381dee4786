"""Keeps one question's tallies, row by row, and estimates its metrics by resampling the rows."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from s1rt.evaluate.intervals import paired_shares, percentiles, wilson
from s1rt.evaluate.results import Estimate, LabelScores, Metrics, Paired, Verdict
from s1rt.scoring.arrays import Doubles
from s1rt.scoring.metrics import LOSSES, Totals, as_columns, column_count, label_metrics, metrics
from s1rt.scoring.tallies import INDEPENDENT, Tally

RESAMPLES = 1000
MOST_LABELS = 255
"""Those that are scored one by one, most frequent first. Only options that differ by row come to more."""
_VALUES_AT_ONCE = 2**17


class Ledger:
    """A sparse matrix with a row for each tally. Add all rows before asking for a result."""

    def __init__(self) -> None:
        self.labels: dict[str, int] = {}
        self.right, self.answered = array("b"), array("b")
        self._values, self._columns, self._ends = array("d"), array("i"), array("q", [0])

    def __len__(self) -> int:
        return len(self.right)

    def add(self, tally: Tally) -> None:
        columns, values = as_columns(tally, self.labels)
        self._columns.extend(columns.tolist())
        self._values.extend(values.tolist())
        self._ends.append(len(self._values))
        self.right.append(tally.right)
        self.answered.append(tally.answered)

    @cached_property
    def _matrix(self) -> csr_array:
        parts = tuple(map(np.asarray, (self._values, self._columns, self._ends)))
        return csr_array(parts, shape=(len(self), column_count(len(self.labels))))

    @cached_property
    def totals(self) -> Totals:
        return Totals(self._matrix.sum(axis=0))

    def _resamples(self) -> Iterator[Totals]:
        """Sum rows that are drawn with replacement. Ledgers of one length draw the same rows."""
        random, rows = np.random.default_rng(0), len(self)
        step = max(1, _VALUES_AT_ONCE // max(self._matrix.shape))
        for start in range(0, RESAMPLES, step):
            count = min(step, RESAMPLES - start)
            draws = [np.bincount(random.integers(rows, size=rows), minlength=rows) for _ in range(count)]
            yield Totals((self._matrix.T @ np.transpose(draws)).T)

    def resampled(self, kind: str) -> dict[str, Doubles]:
        """Compute each metric of each resample."""
        return _joined(metrics(kind, totals) for totals in self._resamples())

    def estimates(self, kind: str, resampled: dict[str, Doubles] | None = None) -> Metrics:
        resampled = resampled or self.resampled(kind)
        counts = self.totals.counts.sum(axis=-1)
        found = {
            name: _estimate(name, float(value), resampled[name], counts, independent=kind == "noul")
            for name, value in metrics(kind, self.totals).items()
        }
        return found | {"accuracy": wilson(sum(self.right) / len(self), len(self))}

    def label_scores(self, kind: str) -> dict[str, LabelScores]:
        names, counts = list(self.labels), self.totals.counts
        order = np.argsort(-counts[0], kind="stable")[:MOST_LABELS]
        resampled = _joined(label_metrics(kind, totals.counts[..., order]) for totals in self._resamples())
        scores = {}
        for place, label in enumerate(order.tolist()):
            own = counts[:, label]
            found = {
                name: _estimate(name, float(value), resampled[name][:, place], own, kind != "span")
                for name, value in label_metrics(kind, own).items()
            }
            scores[names[label]] = LabelScores(int(own[0]), int(own[1]), found)
        return scores


def paired(kind: str, old: Ledger, new: Ledger) -> Paired:
    """Compare two ledgers of the same rows."""
    steps = np.subtract(new.right, old.right)
    fixed, broken = int((steps > 0).sum()), int((steps < 0).sum())
    before, after = old.resampled(kind), new.resampled(kind)
    was, now = metrics(kind, old.totals), metrics(kind, new.totals)
    difference = {name: percentiles(float(now[name] - was[name]), after[name] - before[name]) for name in was}
    difference["accuracy"] = paired_shares(fixed, broken, len(old))
    verdict = _verdict([difference[name] for name in judged_metrics(kind)], bool(fixed or broken))
    answered = int(np.logical_or(old.answered, new.answered).sum())
    estimates = old.estimates(kind, before), new.estimates(kind, after)
    return Paired(len(old), answered, fixed, broken, verdict, *estimates, difference)


def judged_metrics(kind: str) -> tuple[str, ...]:
    """Name the metrics that say which of two models is better.

    Accuracy alone misses lost spans and options, since a row with many is seldom wholly right on either side.
    """
    return ("accuracy", "f1") if kind in INDEPENDENT else ("accuracy",)


def _verdict(differences: Sequence[Estimate], rows_differ: bool) -> Verdict:
    intervals = [each.interval for each in differences if each.interval]
    better, worse = any(low > 0 for low, _ in intervals), any(high < 0 for _, high in intervals)
    if better != worse:
        return "better" if better else "worse"
    return "unclear" if rows_differ or any(each.value for each in differences) else "same"


def _estimate(name: str, value: float, resampled: Doubles, counts: Doubles, independent: bool) -> Estimate:
    """Choose a metric's interval. `independent` says that each row is one trial at most.

    Wilson's interval then fits precision and recall. It also stands in for any share that has no hit or no
    miss, since all its resamples are the same. A loss whose resamples are all the same has no interval.
    """
    found = percentiles(value, resampled)
    if found.interval is None:
        return found
    flat = math.isclose(*found.interval)
    if name in LOSSES:
        return Estimate(value) if flat else found
    expected, answered = counts[:2].tolist()
    trials = {"precision": answered, "recall": expected}.get(name.removeprefix("overlap_"))
    if (independent and trials) or flat:
        return wilson(value, trials or max(expected, answered))
    return found


def _joined(parts: Iterator[dict[str, Doubles]]) -> dict[str, Doubles]:
    lists: dict[str, list[Doubles]] = defaultdict(list)
    for part in parts:
        for name, values in part.items():
            lists[name].append(values)
    return {name: np.concatenate(values) for name, values in lists.items()}
