"""Confidence intervals at 95%."""

import math

import numpy as np

from s1rt.evaluate.results import Estimate
from s1rt.scoring.arrays import Doubles

Z = 1.959963984540054


def wilson(share: float, trials: float) -> Estimate:
    """Give a share of independent trials its Wilson interval, which holds at 0 and 1 too."""
    if not trials:
        return Estimate(None)
    centre = share + Z**2 / (2 * trials)
    reach = Z * math.sqrt(share * (1 - share) / trials + Z**2 / (4 * trials**2))
    low, high = (end / (1 + Z**2 / trials) for end in (centre - reach, centre + reach))
    return Estimate(share, (low if share > 0 else 0.0, high if share < 1 else 1.0))


def paired_shares(gained: int, lost: int, trials: int) -> Estimate:
    """Give the difference of two shares of the same trials Bonett and Price's interval.

    Resampling is too sure of itself where only a few trials differ, which is the usual case.
    """
    centre = (gained - lost) / (trials + 2)
    reach = Z * math.sqrt(((gained + lost + 2) / (trials + 2) - centre**2) / (trials + 2))
    return Estimate((gained - lost) / trials, (max(centre - reach, -1.0), min(centre + reach, 1.0)))


def percentiles(value: float, resampled: Doubles) -> Estimate:
    """Give a value the middle 95% of its resamples, widened to hold the value. NaN means undefined."""
    if math.isnan(value):
        return Estimate(None)
    low, high = np.nanquantile(np.append(resampled, value), [0.025, 0.975]).tolist()
    return Estimate(value, (min(low, value), max(high, value)))


def defined(value: float) -> float | None:
    return None if math.isnan(value) else float(value)
