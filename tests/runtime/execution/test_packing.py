from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from s1rt.runtime.errors import RequestError
from s1rt.runtime.execution.packing import Size, computed_tokens, split
from s1rt.runtime.plan import Block, GraphCall, Image, Tree
from tests.support.trees import ROOMY, Calls, ints, reading, tree_of


def indices(pieces):
    return [[trimmed.index for trimmed in piece.blocks] for piece in pieces]


def test_a_tree_that_fits_exactly_is_one_piece_and_counts_its_prefix_once():
    (piece,) = split([tree_of(65, 64, 1, 0)], Size(130, 4, 130))
    assert piece.size == Size(tokens=130, chunks=4)


@pytest.mark.parametrize("capacity", [Size(129, 4, 130), Size(130, 3, 130)], ids=["tokens", "chunks"])
def test_a_tree_is_split_between_blocks_and_repeats_its_prefix(capacity):
    pieces = split([tree_of(65, 64, 1)], capacity)
    assert indices(pieces) == [[0], [1]]
    assert [piece.size.tokens for piece in pieces] == [129, 66]


def test_rows_of_joined_head_calls_also_split_a_tree():
    readout = Calls([GraphCall("head", rows={"rows": ints([0, 0, 0])}, batchable=True)])
    tree = Tree(ints([7]), tuple(Block(name, ints([]), readout) for name in "abc"))
    assert indices(split([tree], Size(8, 8, 8))) == [[0, 1], [2]]


def test_blocks_are_numbered_through_all_trees_and_a_tree_without_any_costs_nothing():
    assert indices(split([tree_of(3, 1, 1), tree_of(9), tree_of(2, 1)], ROOMY)) == [[0, 1], [2]]


@pytest.mark.parametrize(("last_read", "kept"), [(0, []), (2, []), (3, [4]), (5, [4, 5, 6])])
def test_tokens_after_the_last_one_read_are_dropped(last_read, kept):
    tree = Tree(ints([1, 2, 3]), (Block("q", ints([4, 5, 6]), reading([last_read, 0])),), trim=True)
    (piece,) = split([tree], ROOMY)
    assert piece.blocks[0].ids.tolist() == kept
    assert piece.size.tokens == 3 + len(kept)


def test_a_prefix_and_one_block_that_do_not_fit_get_a_413():
    with pytest.raises(RequestError, match=r"'block 1' needs 101 tokens.* at most 100.*--max-tokens") as info:
        split([tree_of(60, 40, 41)], Size(100, 9, 100))
    assert info.value.status == 413


def test_two_images_do_not_share_a_pass():
    (piece,) = split([tree_of(4, 1, image=Image(ints([1]), GraphCall("vision")))], ROOMY)
    capacity = Size.capacity({"tokens": 100, "chunks": 9})
    assert (piece.size + Size(5, 1)).within(capacity)
    assert not (piece.size + piece.size).within(capacity)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(1, 130), st.lists(st.integers(0, 130), min_size=1, max_size=12))
def test_pieces_fit_hold_every_block_once_and_are_full(prefix, blocks):
    capacity = Size(260, 7, 260)
    pieces = split([tree_of(prefix, *blocks)], capacity)
    assert [index for piece in indices(pieces) for index in piece] == list(range(len(blocks)))
    assert all(piece.size.within(capacity) for piece in pieces)
    for piece, following in pairwise(pieces):
        assert not (piece.size + following.blocks[0].size).within(capacity)


def test_a_tree_that_is_not_trimmed_keeps_its_unread_tokens():
    tree = Tree(ints([1, 2, 3]), (Block("q", ints([4, 5, 6]), reading([3])),))
    assert (computed_tokens([tree]), computed_tokens([replace(tree, trim=True)])) == (6, 4)
