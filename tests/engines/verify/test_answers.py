"""A gate that would say nothing of an answer gives way to one that does."""

import numpy as np
import pytest

from s1rt.engines.verify.answers import change_of, judged
from s1rt.engines.verify.compare import compare
from s1rt.runtime.plan import OptionDecision, Scaling
from s1rt.store.frozen.gates import Gate, PrecisionGates


def noul(log_odds, temperature):
    scaling = Scaling("noul", temperature, np.array([0.0, log_odds]))
    return OptionDecision("q", "noul", ("no", "yes"), scaling.probabilities(temperature), scaling=scaling)


@pytest.mark.parametrize(
    ("before", "after", "temperature", "on_answers", "on_logits", "factor", "passes"),
    [
        (1.0, 2.0, 1, 0.2, 9, 1, True),  # the probability moves by 0.15
        (1.0, 2.0, 1, 0.9, 9, 1, False),
        (1.0, 1.2, 1, 0.9, 9, 1, True),
        (1.0, 1.2, 1, 0.09, 9, 0.1, False),  # tightening does not bring the wide gate back
        (3.0, 3.5, 0.05, 0.01, 0.1, 1, False),  # both are 1 to the last digit
        (0.02, -0.02, 0.05, 0.01, 0.1, 1, True),  # from 0.6 to 0.4, by rounding alone
        (3.0, 3.5, 0.05, 0.01, 5, 1, False),
    ],
)
def test_what_passes(before, after, temperature, on_answers, on_logits, factor, passes):
    gates = PrecisionGates({"head": Gate(on_logits)}, {"noul": Gate(on_answers)}, margin=0.05)
    own = judged(noul(before, temperature), noul(after, temperature), gates, ["head"], factor)
    check, _ = compare("bf16", "answers", own.place, {"case": own.scores}, own.scores.gate)
    change = change_of("bf16", "case", own.before, own.after, own.margins)
    assert (check.passed and (change is None or change.allowed)) is passes
