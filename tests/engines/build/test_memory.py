import re

import pytest

from s1rt.engines.build.gpus import card_named
from s1rt.engines.build.memory import MemoryBudget
from s1rt.runtime.errors import BuildError
from tests.support.stand_in_toy import HIDDEN, toy_bundle

GB = 10**9
CARD = card_named("rtx4090")


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return toy_bundle(tmp_path_factory.mktemp("toy"), window=16_384).manifest


def test_the_total_is_weights_activations_and_two_slots_of_hidden_states(manifest):
    budget = MemoryBudget(manifest, 16 * GB, {2048: GB, 16_384: 8 * GB})
    assert budget.device_bytes(16_384) == 24 * GB + 2 * 16_384 * HIDDEN * 4
    budget.require_fit(CARD)


@pytest.mark.parametrize("power", [1, 2])
def test_the_suggested_length_fits_whether_activations_are_linear_or_quadratic(manifest, power):
    def budget(tokens):
        return MemoryBudget(
            manifest, 16 * GB, {n: int(16 * GB * (n / 16_384) ** power) for n in (2048, tokens)}
        )

    with pytest.raises(BuildError, match=r"at least 32\.0 GB .* RTX 4090 has room for 24\.7 GB") as caught:
        budget(16_384).require_fit(CARD)
    suggested = int(re.search(r"--max-tokens (\d+) would fit", str(caught.value))[1])
    assert suggested >= 8192
    budget(suggested).require_fit(CARD)


def test_below_the_shortest_profile_the_suggestion_is_no_promise(manifest):
    with pytest.raises(BuildError, match="Try --max-tokens 320 or less"):
        MemoryBudget(manifest, 24 * GB, {2048: 4 * GB}).require_fit(CARD)


def test_no_length_is_suggested_when_the_weights_alone_are_too_large(manifest):
    with pytest.raises(BuildError, match="No --max-tokens would fit"):
        MemoryBudget(manifest, 25 * GB, {2048: 0, 16_384: 0}).require_fit(CARD)


def test_an_unknown_gpu_lists_the_known_ones():
    with pytest.raises(BuildError, match=r"'h100'\. Choose from: rtx4090"):
        card_named("h100")
