import numpy as np
import pytest
from scipy.stats import binomtest

from s1rt.evaluate.intervals import paired_shares, wilson
from s1rt.evaluate.ledger import Ledger, paired
from s1rt.evaluate.results import Estimate
from s1rt.scoring.outcomes import Expected
from s1rt.scoring.tallies import Counts, Tally, tally
from tests.support.labelled import decided


def ledger_of(tallies):
    ledger = Ledger()
    for each in tallies:
        ledger.add(each)
    return ledger


def nouls(probabilities):
    outcomes = (decided("noul", ("no", "yes"), [1 - p, p]).outcome for p in probabilities)
    return ledger_of(tally("noul", Expected(("yes",)), outcome) for outcome in outcomes)


@pytest.mark.parametrize(("hits", "trials"), [(0, 7), (3, 7), (7, 7), (950, 1000)])
def test_wilsons_interval_equals_scipys(hits, trials):
    expected = binomtest(hits, trials).proportion_ci(method="wilson")
    assert wilson(hits / trials, trials).interval == pytest.approx(tuple(expected))


def test_the_paired_interval_holds_the_truth_even_where_few_rows_differ():
    draws = np.random.default_rng(0).multinomial(100, [0.02, 0.005, 0.975], 2000)
    intervals = [paired_shares(gained, lost, 100).interval for gained, lost, _ in draws]
    assert np.mean([low <= 0.015 <= high for low, high in intervals]) > 0.95


def test_a_means_interval_is_two_standard_errors_wide_and_the_same_each_time():
    probabilities = np.random.default_rng(0).uniform(0.2, 1, 300)
    found = nouls(probabilities).estimates("noul")
    losses = -np.log(probabilities)
    reach = 1.96 * losses.std() / np.sqrt(len(losses))
    assert np.subtract(found["log_loss"].interval, losses.mean()) == pytest.approx([-reach, reach], rel=0.15)
    assert found == nouls(probabilities).estimates("noul")


def test_rows_are_resampled_whole_so_that_their_spans_do_not_count_as_independent():
    rows = [Tally(hit, {"P": Counts(50, 50, 50 * hit, 50 * hit)}) for hit in (True, False) * 5]
    low, high = ledger_of(rows).estimates("span")["recall"].interval
    assert low <= 0.25 and high >= 0.75  # 500 independent spans would give 0.46 to 0.54


def test_a_few_perfect_rows_do_not_give_a_certain_score():
    ledger = nouls([0.9] * 5)
    assert ledger.estimates("noul")["f1"] == ledger.label_scores("noul")["yes"].metrics["f1"] == wilson(1, 5)
    assert nouls([0.1]).estimates("noul")["precision"] == Estimate(None, None)


@pytest.mark.parametrize(
    ("fixed", "broken", "verdict"), [(12, 1, "better"), (1, 12, "worse"), (3, 0, "unclear"), (0, 0, "same")]
)
def test_a_verdict_needs_enough_rows_that_differ(fixed, broken, verdict):
    old, new = ([a] * fixed + [b] * broken + [0.9] * 50 for a, b in ((0.2, 0.8), (0.8, 0.2)))
    found = paired("noul", nouls(old), nouls(new))
    assert (found.fixed, found.broken, found.verdict) == (fixed, broken, verdict)


def test_pairing_shows_a_shift_that_is_far_smaller_than_the_spread():
    probabilities = np.random.default_rng(0).uniform(0.1, 0.9, 50)
    found = paired("noul", nouls(probabilities), nouls(probabilities * 1.001))
    assert found.difference["log_loss"].interval == pytest.approx([-np.log(1.001)] * 2)


def test_the_loss_of_one_row_has_no_interval():
    assert nouls([0.5]).estimates("noul")["brier"] == Estimate(0.25, None)
