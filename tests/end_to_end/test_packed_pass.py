"""Packed trees of arbitrary tokens, against stock transformers on each plain prefix-plus-block sequence."""

from dataclasses import replace

import numpy as np
import pytest

from s1rt.runtime.errors import RequestError
from s1rt.runtime.execution.tables import TILE
from s1rt.runtime.model import Model
from s1rt.runtime.plan import Block, Tree
from tests.support import bundles
from tests.support.checkpoints import FULL, LINEAR, StockBackbone, random_vela
from tests.support.runners import running
from tests.support.trees import ints, reading, tree_of

pytestmark = pytest.mark.slow

TOLERANCE = 2e-4
"""What logits are allowed. States are of the order of 1 as well."""

OTHER_SHAPES = {
    "layer_types": [LINEAR, FULL, LINEAR, FULL, FULL],
    "max_length": 1000,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 3,
    "linear_conv_kernel_dim": 6,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "head_dim": 32,
    "rms_norm_eps": 1e-3,
    "rope_parameters": {"rope_theta": 500, "partial_rotary_factor": 1.0, "mrope_section": [10, 4, 2]},
}


@pytest.fixture(scope="module", params=["tiny", "other shapes"])
def subject(request, tmp_path_factory):
    """A bundle, and its checkpoint in stock transformers."""
    if request.param == "tiny":
        return request.getfixturevalue("vela_bundle"), StockBackbone(bundles.VELA)
    folder = tmp_path_factory.mktemp("other")
    checkpoint = random_vela(folder / "checkpoint", **OTHER_SHAPES)
    return bundles.exported(checkpoint, folder / "bundle"), StockBackbone(checkpoint)


@pytest.fixture(scope="module", params=["cpu", "twin"])
def form(request):
    return request.param


@pytest.fixture(scope="module")
def runner(subject, form):
    with running(subject[0], form) as scheduler:
        yield scheduler


@pytest.fixture(scope="module")
def check(subject, runner):
    def check(*trees, on=runner):
        results = on.run(trees)
        blocks = [(tree, block) for tree in trees for block in tree.blocks]
        for (tree, block), states in zip(blocks, results, strict=True):
            expected = subject[1](np.concatenate([tree.prefix, block.ids]), tree.positions)
            assert_close(states, expected[block.readout.calls()[0].rows["rows"]])
        return results

    return check


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=TOLERANCE, equal_nan=False, strict=True)


@pytest.mark.parametrize("length", [1, 2, 63, 64, 65, 127, 128, 129])
def test_prefixes_and_blocks_at_the_edges_of_chunks(check, length):
    check(tree_of(length, 0))
    check(tree_of(length, length, 1, 64, length))


@pytest.mark.parametrize("length", [TILE - 1, TILE, TILE + 1, TILE + 2])
def test_prefixes_and_blocks_at_the_edges_of_tiles(check, length):
    check(tree_of(length, 0))
    check(tree_of(length, 2, 5))
    check(tree_of(2, length, 5))


def test_the_longest_pass_runs_and_one_token_more_is_a_413(check, runner):
    longest = runner.manifest.backbone.max_tokens
    check(tree_of(longest - 65, 65))
    with pytest.raises(RequestError, match=f"{longest + 1} tokens") as refusal:
        runner.run([tree_of(longest - 65, 66)])
    assert refusal.value.status == 413


def test_prefixes_shorter_than_the_convolution_see_nothing_of_the_tree_before(check):
    check(*(tree_of(length, 1, 2, 7, seed=length) for length in (5, 1, 2, 3, 4)))


def test_empty_blocks_anywhere_read_their_prefix(check):
    check(tree_of(70, 0, 5, 0, 0, 66, 0), tree_of(3, 0, 0, seed=1), tree_of(9, 2, seed=2))


def test_reading_a_few_rows_in_any_order_gives_those_rows(check):
    tree = tree_of(70, 80, 80, 80)
    readouts = reading([149, 0, 69, 70]), reading([3]), reading([100, 100])
    blocks = (replace(block, readout=each) for block, each in zip(tree.blocks, readouts, strict=True))
    check(replace(tree, blocks=tuple(blocks)))
    check(Tree(tree.prefix, (Block("first token", ints([]), reading([0])),)))


@pytest.mark.parametrize("token", [0, 220, 777])
def test_a_run_of_300_equal_tokens(check, token):
    check(Tree(ints([token] * 300), (Block("more", ints([token] * 70), reading(range(370))),)))


def test_three_dimensional_positions(subject, runner):
    generator = np.random.default_rng(0)
    ids, positions = generator.integers(0, 1000, 150), generator.integers(0, 100, (3, 150))
    assert_close(Model(None, runner).hidden_states(ids, None, positions), subject[1](ids, positions))


def test_a_tree_gives_the_same_alone_and_packed_with_others_in_one_pass(check, runner):
    tree, others = tree_of(100, 30, 70), [tree_of(129, 3, seed=1), tree_of(2, 65, 0, seed=2)]
    alone = check(tree)
    before = runner.counters
    packed = check(others[0], tree, others[1])
    assert (runner.counters.passes - before.passes, runner.counters.tokens - before.tokens) == (1, 399)
    assert_close(np.concatenate(packed[1:3]), np.concatenate(alone))


def test_long_short_long_leaves_no_state(check, runner):
    long = tree_of(600, 200, 130)
    first = check(long)
    check(tree_of(2, 1, seed=1))
    np.testing.assert_array_equal(np.concatenate(runner.run([long])), np.concatenate(first))


@pytest.mark.parametrize(
    ("tree", "passes"),
    [(tree_of(100, 20, 8, 28, 1), 3), (tree_of(1, *[1] * 30), 2)],
    ids=["tokens", "chunks"],
)
def test_a_tree_too_large_for_one_pass_is_split_between_blocks(check, subject, form, tree, passes):
    with running(subject[0], form, max_tokens=128) as small:
        check(tree, on=small)
        assert small.counters.passes == passes
