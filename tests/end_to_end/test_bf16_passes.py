"""Each kind of pass on real engines, against the CPU backend. The stand-in rehearses the test."""

from dataclasses import replace

import numpy as np
import pytest

from s1rt.runtime.plan import Block
from tests.support.cua_cases import load_case, planner_for
from tests.support.runners import ON_A_CARD, running
from tests.support.trees import ints, reading, tree_of


def image():
    (tree,) = planner_for("multimodal").plan(load_case("image-wide")["request"]).trees
    return [replace(tree, blocks=(Block("states", ints([]), reading(range(len(tree.prefix)))),))]


PASSES = {
    "long": lambda: [tree_of(2000, 70, 130)],
    "shared": lambda: [tree_of(100, 30, 70), tree_of(129, 3, seed=1), tree_of(2, 65, 0, seed=2)],
    "image": image,
}


@pytest.fixture(scope="module")
def expected(cua_image_bundle):
    """Each pass's hidden states in FP32, and in the engines' emulation."""
    with running(cua_image_bundle) as cpu, running(cua_image_bundle, "rounded") as rounded:
        return {name: (cpu.run(trees()), rounded.run(trees())) for name, trees in PASSES.items()}


@pytest.mark.slow
@pytest.mark.parametrize("form", ["stand-in", *ON_A_CARD])
def test_no_block_strays_much_further_than_rounding_explains(cua_image_bundle, expected, form, subtests):
    with running(cua_image_bundle, form) as runner:
        for name, trees in PASSES.items():
            with subtests.test(name):
                before = runner.counters.passes
                for states, exact, rounded in zip(runner.run(trees()), *expected[name], strict=True):
                    assert np.linalg.norm(states - exact) < 3 * np.linalg.norm(rounded - exact)
                assert runner.counters.passes == before + 1
