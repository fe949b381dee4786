"""Collects all that an evaluation says of one question.

scikit-learn computes the metrics that it has. Their intervals come from the ledger, as do the metrics that it
lacks: those of spans, and the losses of questions whose options may differ from row to row.
"""

from array import array
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from sklearn import metrics as sklearn

from s1rt.evaluate.deciding import outcome_of
from s1rt.evaluate.examples import NOTHING, REFUSED, Examples, counted_spans, described, example
from s1rt.evaluate.intervals import defined
from s1rt.evaluate.ledger import Ledger
from s1rt.evaluate.results import Bin, Confusion, Estimate, Metrics, QuestionScores, SweepPoint
from s1rt.evaluate.thresholds import sweep, threshold_of
from s1rt.runtime.batch.rows import Row
from s1rt.runtime.plan import Decision, SpanDecision
from s1rt.scoring.metrics import SHARES, shares
from s1rt.scoring.outcomes import Expected, MarkedSpan, Outcome, difference
from s1rt.scoring.tallies import YES, Tally, forecasts, marked_words, tally, truth_of

_TAIL = np.array([1, 2, 5, 10, 20])
_THRESHOLDS = np.concatenate([_TAIL, np.arange(50, 1000, 50), 1000 - _TAIL[::-1]]) / 1000
"""Closer near 0 and 1, where a confident model's probabilities lie."""
_MOST_NAMES = 20
_OTHER = "(other)"
_UNITS = {"set": "options", "span": "words"}


class Scorecard:
    def __init__(self) -> None:
        self._ledger = Ledger()
        self._mistakes = Examples()
        self._pairs: Counter[tuple[str, str]] = Counter()
        self._sweep = np.zeros((3, len(_THRESHOLDS)), np.int64)
        self._probabilities, self._truth = array("d"), array("b")
        self._refused = self._truncated = 0
        self._in_use: tuple[float, float] | None = None

    def add(
        self, row: Row, kind: str, expected: Expected, decision: Decision | None, truncated: bool = False
    ) -> None:
        """Score one row. With no `decision`, it was refused."""
        outcome = outcome_of(decision) if decision else None
        found = tally(kind, expected, outcome)
        self._ledger.add(found)
        self._pairs.update(_pairs(kind, expected, outcome))
        self._truncated += truncated
        if decision is None or outcome is None:
            self._refused += 1
            self._sweep[0] += sum(counts.expected for counts in found.labels.values())
            return
        self._sweep += sweep(decision, expected, _THRESHOLDS)
        if (threshold := threshold_of(decision)) is not None:
            seen = (threshold, *(self._in_use or ()))
            self._in_use = min(seen), max(seen)
        if kind in ("noul", "set"):
            probabilities, truth = forecasts(kind, outcome.probabilities, truth_of(expected, outcome))
            self._probabilities.extend(probabilities.tolist())
            self._truth.extend(truth.tolist())
        if not found.right:
            text = decision.text if isinstance(decision, SpanDecision) else None
            self._keep_mistake(row, text, expected, outcome, found)

    def _keep_mistake(
        self, row: Row, text: str | None, expected: Expected, outcome: Outcome, found: Tally
    ) -> None:
        spans = difference(replace(outcome, spans=expected.spans), outcome)
        wanted = ", ".join(expected.picked) or (counted_spans(len(expected.spans)) if text else NOTHING)
        self._mistakes.offer(
            found.log_loss,
            row,
            lambda: example(row, text, wanted, described(outcome), spans.lost, spans.gained),
        )

    def scores(self, kind: str) -> QuestionScores:
        metrics = self._ledger.estimates(kind)
        for name, value in self._from_sklearn(kind, metrics).items():
            metrics[name] = replace(metrics.get(name, Estimate(None)), value=value)
        bins = zip(*self._ledger.totals.bins.tolist(), strict=True)
        swept = zip(_THRESHOLDS.tolist(), *shares(*self._sweep).values(), strict=True)
        return QuestionScores(
            kind=kind,
            rows=len(self._ledger),
            refused=self._refused,
            truncated=self._truncated,
            metrics=metrics,
            labels=self._ledger.label_scores(kind),
            confusion=self._confusion(kind),
            reliability=tuple(Bin(int(n), total / n, true / n) for n, total, true in bins if n),
            sweep=tuple(SweepPoint(threshold, *map(defined, values)) for threshold, *values in swept),
            thresholds=self._in_use,
            mistakes=self._mistakes.heaviest(),
        )

    def _from_sklearn(self, kind: str, metrics: Metrics) -> dict[str, float | None]:
        found: dict[str, float | None] = {}
        if kind != "span" and self._pairs:
            (expected, answered), weights = zip(*self._pairs, strict=True), list(self._pairs.values())
            labels = [YES] if kind in ("noul", "set") else list(self._ledger.labels)
            values = sklearn.precision_recall_fscore_support(
                expected, answered, labels=labels, average="macro", sample_weight=weights, zero_division=0
            )
            found = {name: float(v) for name, v in zip(SHARES, values, strict=False)}
            found = {name: value for name, value in found.items() if metrics[name].value is not None}
        if kind in ("noul", "set"):
            truth, probabilities = np.asarray(self._truth), np.asarray(self._probabilities)
            if truth.size:
                found["log_loss"] = float(sklearn.log_loss(truth, probabilities, labels=[0, 1]))
                found["brier"] = float(sklearn.brier_score_loss(truth, probabilities, pos_label=1))
            both = truth.any() and not truth.all()
            found["roc_auc"] = float(sklearn.roc_auc_score(truth, probabilities)) if both else None
        return found

    def _confusion(self, kind: str) -> Confusion:
        """Tabulate the pairs, with all but the most frequent names as one."""
        frequency: Counter[str] = Counter()
        for pair, count in self._pairs.items():
            frequency.update(dict.fromkeys(pair, count))
        kept = [name for name, _ in frequency.most_common(_MOST_NAMES)]
        names = sorted(kept, key=lambda name: (name in (NOTHING, REFUSED), name))
        names += [_OTHER] * (len(frequency) > len(kept))
        counts = np.zeros((len(names), len(names)), np.int64)
        for pair, count in self._pairs.items():
            counts[tuple(names.index(name) if name in kept else -1 for name in pair)] += count
        return Confusion(_UNITS.get(kind, "rows"), tuple(names), counts.tolist())


def _pairs(kind: str, expected: Expected, outcome: Outcome | None) -> Iterable[tuple[str, str]]:
    """List what was expected and what was answered: of the row, of each option of a set, or of each word."""
    if outcome is None:
        return [(YES if kind == "set" else name, REFUSED) for name in expected.picked]
    if kind == "set":
        return [(_yes(name in expected.picked), _yes(name in outcome.picked)) for name in outcome.names]
    if kind == "span":
        return zip(_word_labels(expected.spans, outcome), _word_labels(outcome.spans, outcome), strict=True)
    return zip(expected.picked, outcome.picked, strict=True)


def _yes(selected: bool) -> str:
    return YES if selected else "no"


def _word_labels(spans: Iterable[MarkedSpan], outcome: Outcome) -> list[str]:
    assert outcome.words is not None
    marks, names = marked_words(spans, outcome.words, outcome.names), (*outcome.names, NOTHING)
    return [names[column] for column in np.where(marks.any(axis=1), marks.argmax(axis=1), -1).tolist()]
