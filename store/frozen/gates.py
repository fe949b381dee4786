"""How far a result may lie from the frozen one. Gates are fixed when the tensors are frozen.

Each follows from the reference drift: how far the reference itself moves when it runs in BF16. That measures
how much this model amplifies rounding on these requests.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from s1rt.runtime.bundle.precision import Precision
from s1rt.runtime.errors import S1rtError
from s1rt.scoring.arrays import Array, Floats

Key = TypeVar("Key")
Value = TypeVar("Value")

ROTARY = "rotary"
"""The name of the input graph's cosines and sines, which are compared apart from its embeddings."""

_FP32_SHARE = 1 / 200
"""FP32's part of the reference drift. Its rounding is 65,536 times finer, but it sums in other orders."""

INT8_BUDGET = 6.0
"""INT8's gates are this many times BF16's, as its rounding is: 0.017 of a product, against 0.003.

No publisher runs INT8, and gates that followed from our own drift would be wider for a worse quantiser.
"""

SUMMED_PROBABILITIES = 10
"""A response's numbers are sums of at most this many probabilities, such as a score over its levels."""

TOO_WIDE, IN_ITS_PLACE = 0.25, 0.1
"""A gate on probabilities beyond the first would pass almost any answer, so the second is used."""

MANY_ROWS = 32
"""The tokens, or words, that a case needs for their mean error and their bulk to be steady."""
BULK, NEARLY_ALL = 20, 100
"""One row in this many lies outside each. The bulk ends where the errors are still dense, so it is steady."""


def bulk_of(errors: Array, one_in: int = BULK) -> Array:
    """List the rows that are left without the worst in each `one_in`. Of a few rows, all are left.

    In BF16 a few tokens amplify rounding a hundredfold, and differently in every implementation.
    """
    outliers = -(-len(errors) // one_in) if len(errors) >= MANY_ROWS else 0
    return np.sort(errors.reshape(len(errors), -1).max(axis=1).argsort()[: len(errors) - outliers])


@dataclass(frozen=True)
class Drift:
    """How far the reference moved in BF16, by each of the statistics that are gated."""

    worst: float = 0.0
    mean: float = 0.0
    bulk: float = 0.0

    @classmethod
    def of(cls, errors: Array) -> "Drift":
        sizes = np.abs(errors)
        if not sizes.size:
            return cls()
        return cls(float(sizes.max()), float(sizes.mean()), float(sizes[bulk_of(sizes)].max()))

    @classmethod
    def largest(cls, drifts: Iterable["Drift"]) -> "Drift":
        return cls(*np.max([(d.worst, d.mean, d.bulk) for d in (cls(), *drifts)], axis=0).tolist())


@dataclass(frozen=True)
class Gate:
    """The errors that one output may have in one precision."""

    worst: float
    mean: float | None = None
    """The largest of a million errors varies widely and needs slack. Their mean does not."""
    reference_drift: float | None = None
    """For reports, where it is what sets the gate."""
    bulk: float | None = None
    """For the largest error in `bulk_of` a case. Frozen tensors in bundles of format 1 have none."""

    def has_bulk(self, rows: int) -> bool:
        """Say whether a case of this many rows is judged by its mean and its bulk too."""
        return self.mean is not None and rows >= MANY_ROWS

    def largest(self, rows: int) -> float:
        """Return the limit on every value of a case. Rows outside a gated bulk get twice `worst`."""
        return 2 * self.worst if self.has_bulk(rows) else self.worst

    def narrowed(self, factor: float) -> "Gate":
        """Replace a gate that says nothing. `factor` converts limits on probabilities to its own scale."""
        return (
            self
            if self.worst <= TOO_WIDE * factor
            else Gate(IN_ITS_PLACE * factor, None, self.reference_drift)
        )

    def scaled(self, factor: float) -> "Gate":
        mean, bulk = (limit and limit * factor for limit in (self.mean, self.bulk))
        return Gate(self.worst * factor, mean, self.reference_drift, bulk)

    @classmethod
    def combined(cls, gates: Sequence["Gate"], choose: "Choose") -> "Gate":
        def chosen(limits: Iterable[float | None]) -> float | None:
            given = [limit for limit in limits if limit is not None]
            return choose(given) if given else None

        return cls(
            choose([gate.worst for gate in gates]),
            chosen(gate.mean for gate in gates),
            chosen(gate.reference_drift for gate in gates),
            chosen(gate.bulk for gate in gates),
        )


Choose = Callable[[Sequence[float]], float]
"""Makes one limit of several."""


GateByPrecision = Mapping[Precision, Gate]

_TABLE_BUDGET = Gate(0.2, mean=0.02)
"""For INT8's embeddings, where normal values lose 0.005 in the mean. BF16 often holds a table exactly, so its
drift says nothing here."""


def gate_for_states(drift: Drift) -> GateByPrecision:
    """Derive the gates on errors divided by `error_scale`."""
    return {
        Precision.FP32: Gate(1e-4 + _FP32_SHARE * drift.worst),
        Precision.BF16: Gate(
            0.01 + 2 * drift.worst, 0.001 + 2 * drift.mean, drift.worst, 0.01 + 2 * drift.bulk
        ),
    }


def gate_for_logits(drift: Drift, largest_logit: float) -> GateByPrecision:
    return {
        Precision.FP32: Gate(2e-4 + 1e-5 * largest_logit + _FP32_SHARE * drift.worst),
        Precision.BF16: Gate(
            0.04 + 3 * drift.worst, 0.01 + 2 * drift.mean, drift.worst, 0.04 + 3 * drift.bulk
        ),
    }


def gate_for_probabilities(drift: float) -> GateByPrecision:
    return {
        Precision.FP32: Gate(1e-4 + _FP32_SHARE * drift),
        Precision.BF16: Gate(0.01 + 2 * drift, None, drift),
    }


def gate_for_words(drift: Drift) -> GateByPrecision:
    """Derive the gates on logits over the temperature.

    The sigmoid's slope is at most 1/4, so 0.04 in a logit is at most 0.01 in a probability.
    """
    return {
        Precision.FP32: Gate(4e-4 + _FP32_SHARE * drift.worst),
        Precision.BF16: Gate(
            0.04 + 2 * drift.worst, 0.01 + 2 * drift.mean, drift.worst, 0.04 + 2 * drift.bulk
        ),
    }


def gate_for_head_alone(largest_logit: float) -> Gate:
    return Gate(4e-5 + 1e-5 * largest_logit)


@dataclass(frozen=True)
class ChangeMargins:
    """How close to the edge an outcome must have been, if it is to change."""

    score: float
    """How far each score may move."""
    lead: float
    """A choice that led by this much must stay."""


@dataclass(frozen=True)
class PrecisionGates:
    """The gates that apply in one precision."""

    tensors: Mapping[str, Gate]
    answers: Mapping[str, Gate]
    margin: float | None
    """None if no outcome may change."""

    @property
    def response_tolerance(self) -> float | None:
        """For the numbers of a whole response. None if outcomes may change, as its structure then may too."""
        if self.margin is not None:
            return None
        return SUMMED_PROBABILITIES * max((gate.worst for gate in self.answers.values()), default=0)


@dataclass(frozen=True)
class Gates:
    """All the gates of one set of frozen tensors."""

    tensors: Mapping[str, GateByPrecision]
    """By graph name, and `ROTARY`."""
    heads_alone: Mapping[str, Gate]
    """By graph name: for FP32 heads that are given the frozen hidden states."""
    answers: Mapping[str, GateByPrecision]
    """By question kind."""
    scoring: float = 1e-6
    """For answers that are computed from the frozen logits."""
    margins: Mapping[Precision, float] = field(default_factory=lambda: {Precision.BF16: 0.05})
    """A choice must stay if its frozen lead is this large. Where there is none, no outcome may change."""
    cases: Mapping[str, "Gates"] = field(default_factory=dict)
    """The wider gates of those cases on which the reference itself drifts further, by name."""
    int8_budget: float = INT8_BUDGET
    int8_table: Gate = _TABLE_BUDGET
    """Neither is stored, so frozen tensors of any age gate INT8."""

    @classmethod
    def combined(cls, several: Sequence["Gates"], choose: Choose) -> "Gates":
        """Make each limit from those of `several` that have it."""

        def merged(
            tables: Sequence[Mapping[Key, Value]], merge: Callable[[list[Value]], Value]
        ) -> dict[Key, Value]:
            keys = dict.fromkeys(key for table in tables for key in table)
            return {key: merge([table[key] for table in tables if key in table]) for key in keys}

        def one(gates: list[Gate]) -> Gate:
            return Gate.combined(gates, choose)

        def by_precision(gates: list[GateByPrecision]) -> GateByPrecision:
            return merged(gates, one)

        return cls(
            merged([each.tensors for each in several], by_precision),
            merged([each.heads_alone for each in several], one),
            merged([each.answers for each in several], by_precision),
        )

    def of_case(self, name: str) -> "Gates":
        return self.cases.get(name, self)

    def at(self, precision: Precision) -> PrecisionGates:
        if precision is Precision.INT8:
            wider = replace(self, cases={}).scaled(self.int8_budget).at(Precision.BF16)
            return replace(wider, tensors={**wider.tensors, "input": self.int8_table})

        def chosen(gates: Mapping[str, GateByPrecision]) -> dict[str, Gate]:
            return {name: each[precision] for name, each in gates.items() if precision in each}

        return PrecisionGates(chosen(self.tensors), chosen(self.answers), self.margins.get(precision))

    def for_heads_alone(self, reference_precision: Precision) -> PrecisionGates:
        """Look up the gates on heads that get frozen states. The tight ones need an FP32 reference."""
        gates = self.at(reference_precision)
        return replace(gates, tensors=self.heads_alone) if reference_precision is Precision.FP32 else gates

    def scaled(self, factor: float) -> "Gates":
        def all_scaled(gates: GateByPrecision) -> GateByPrecision:
            return {precision: gate.scaled(factor) for precision, gate in gates.items()}

        return Gates(
            {name: all_scaled(gates) for name, gates in self.tensors.items()},
            {name: gate.scaled(factor) for name, gate in self.heads_alone.items()},
            {kind: all_scaled(gates) for kind, gates in self.answers.items()},
            self.scoring * factor,
            {precision: margin * factor for precision, margin in self.margins.items()},
            {name: gates.scaled(factor) for name, gates in self.cases.items()},
            self.int8_budget,
            self.int8_table.scaled(factor),
        )

    def with_int8_scaled(self, factor: float) -> "Gates":
        cases = {name: gates.with_int8_scaled(factor) for name, gates in self.cases.items()}
        budget, table = self.int8_budget * factor, self.int8_table.scaled(factor)
        return replace(self, cases=cases, int8_budget=budget, int8_table=table)


def coarsest(*precisions: Precision) -> Precision:
    """Choose the precision whose gates apply when results in these are compared: the last in `Precision`."""
    return max(precisions, key=list(Precision).index)


def require_tightening(factor: float) -> None:
    if not 0 < factor <= 1:
        raise S1rtError(f"Gates can only be tightened: give a factor above 0 and at most 1, not {factor}.")


def error_scale(states: Floats) -> Floats:
    """Compute what an error in each value is divided by, as [tokens, channels].

    That is the token's typical value, unless the value itself or its channel is larger. So the few
    channels that are a thousand times larger than the rest neither fail the gate nor hide other errors.
    """
    sizes = np.abs(states)
    token = 1.5 * np.median(sizes, axis=1, keepdims=True)  # the standard deviation, were they normal
    channel = np.sqrt(np.mean(np.square(states, dtype=np.float64), axis=0)).astype(np.float32)
    largest: Floats = np.maximum(sizes, np.maximum(token, channel))
    return largest.clip(np.finfo(np.float32).tiny)
