"""Each table is held to its meaning: the path from a tree's root to every token."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from s1rt.runtime.bundle.shapes import CHUNK
from s1rt.runtime.execution.packing import Size, split
from s1rt.runtime.execution.tables import IndexTables, Resume
from s1rt.runtime.plan import Block, Image, Tree
from tests.support.bundles import FIXTURES
from tests.support.trees import ints, pieces_of, reading, tree_of

_LENGTHS = st.sampled_from([1, 2, 3, 63, 64, 65, 127, 128, 129])
_TREE = st.tuples(_LENGTHS, st.lists(st.just(0) | _LENGTHS, min_size=1, max_size=3))
FORESTS = st.lists(_TREE, min_size=1, max_size=3)
quick = settings(derandomize=True, deadline=None, max_examples=25)


def laid_out(forest, conv_width=4):
    """The layout, and for each token the indices of all that it sees, itself last."""
    trees = [tree_of(prefix, *blocks, seed=seed) for seed, (prefix, blocks) in enumerate(forest)]
    paths = []
    for prefix, blocks in forest:
        root = range(len(paths), len(paths) + prefix)
        paths += [list(root[: n + 1]) for n in range(prefix)]
        for length in blocks:
            first = len(paths)
            paths += [[*root, *range(first, first + n + 1)] for n in range(length)]
    return IndexTables(pieces_of(*trees), conv_width), paths, trees


def assert_recurrence_follows(paths, runs):
    """Replay the state as the list of tokens that went into it."""
    state, saved, reached = None, None, []
    for tokens, resume, save in runs:
        state = [*{Resume.ZERO: [], Resume.RUNNING: state, Resume.SAVED: saved}[resume], *tokens]
        assert state == paths[tokens[-1]]
        saved = state if save else saved
        reached += tokens
    assert reached == list(range(len(paths)))


@quick
@given(FORESTS)
def test_tokens_lie_depth_first_at_their_depth_in_the_tree(forest):
    layout, paths, trees = laid_out(forest)
    parts = [ids for tree in trees for ids in (tree.prefix, *(block.ids for block in tree.blocks))]
    assert layout.token_ids.tolist() == np.concatenate(parts).tolist()
    assert layout.positions.tolist() == [[len(path) - 1] * 3 for path in paths]


@quick
@given(FORESTS)
def test_a_token_attends_to_its_own_path_and_nothing_else(forest):
    layout, paths, _ = laid_out(forest)
    index = np.arange(layout.length)
    visible = (index <= index[:, None]) & (index[:, None] <= index + layout.reach)
    assert [np.flatnonzero(row).tolist() for row in visible] == paths
    from_segments = [
        [*range(past_start, past_stop), *range(start, token + 1)]
        for start, stop, past_start, past_stop in layout.segments
        for token in range(start, stop)
    ]
    assert from_segments == paths


@quick
@given(FORESTS, st.integers(2, 6))
def test_the_convolution_reads_its_own_path_and_zeros_before_the_root(forest, width):
    layout, paths, _ = laid_out(forest, width)
    assert (layout.previous - 1).tolist() == [([-1] * width + path)[-width:-1] for path in paths]


@quick
@given(FORESTS)
def test_chunks_and_tiles_carry_the_state_along_each_path(forest):
    layout, paths, _ = laid_out(forest)
    chunks = zip(layout.chunk_slots, layout.chunk_flags, strict=True)
    assert_recurrence_follows(paths, [((slots[slots > 0] - 1).tolist(), *flags) for slots, flags in chunks])
    assert_recurrence_follows(paths, [(list(range(a, b)), *flags) for a, b, *flags in layout.tiles])
    assert (layout.chunk_slots.ravel()[layout.token_slots] - 1).tolist() == list(range(layout.length))


@quick
@given(FORESTS)
def test_a_pass_has_at_most_the_size_that_packing_counted(forest):
    layout, _, trees = laid_out(forest)
    sizes = [piece.size for piece in pieces_of(*trees)]
    assert layout.length == sum(size.tokens for size in sizes)
    saved = sum(size.chunks for size in sizes) - len(layout.chunk_slots)  # where a prefix runs into its block
    assert 0 <= saved <= len(sizes) and layout.chunk_slots.shape[1] == CHUNK


@pytest.fixture
def text_image_text():
    image = Image(ints([1, 2]), np.zeros((2, 8), np.float32))
    positions = ints([[0, 1, 1], [0, 1, 1], [0, 1, 6]])
    trees = tree_of(1, 1), tree_of(3, 2, 1, image=image, positions=positions), tree_of(2, 0)
    return IndexTables(pieces_of(*trees), 4)


def test_only_the_images_own_tokens_take_features(text_image_text):
    assert text_image_text.feature_row.tolist() == [0, 0, 0, 1, 2, 0, 0, 0, 0, 0]


def test_blocks_count_on_from_the_prefixs_highest_position(text_image_text):
    assert text_image_text.positions.T.tolist() == [
        [0, 1, 0, 1, 1, 7, 8, 7, 0, 1],
        [0, 1, 0, 1, 1, 7, 8, 7, 0, 1],
        [0, 1, 0, 1, 6, 7, 8, 7, 0, 1],
    ]


def test_the_pass_that_the_manual_draws():
    page = (FIXTURES.parent / "docs/architecture.md").read_text("utf-8")

    def drawn(name):
        return [int(cell) for cell in re.search(rf"^{name} ((?: +\d+)+)", page, re.MULTILINE)[1].split()]

    trees = [
        Tree(ints([0] * prefix), tuple(Block("", ints([0] * n), reading([0])) for n in blocks))
        for prefix, blocks in ((3, (2, 2)), (2, (1,)))
    ]
    tables = IndexTables(split(trees, Size(64, 64, 64)), conv_width=4)
    assert drawn("positions") == tables.positions[:, 0].tolist()
    assert drawn("previous") == tables.previous[:, -1].tolist()
    assert drawn("reach") == tables.reach.tolist()
