import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from s1rt.runtime import tokenizer as tokens
from s1rt.runtime.tokenizer import TextEncoder, UnbrokenTextError
from tests.support.tokenizers import Counting
from tests.support.vela_cases import TINY, read

WHOLE = Tokenizer.from_file(str(TINY / "tokenizer.json"))
AWKWARD = [
    *" \n\r\t,.;:\"/'_漢の。\u0301\u0338\u0958",
    "'s",
    "the",
    "42",
    "<|im_end|>",
    "  ",
    "\r\n",
    "x" * 9,
]
texts = st.lists(st.sampled_from(AWKWARD) | st.text(max_size=2), max_size=30).map("".join)


def counted():
    counter = Counting(WHOLE)
    return TextEncoder(counter), counter


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(texts, st.integers(1, 4))
def test_slices_change_no_id_and_no_range(text, size):
    encoder, whole = TextEncoder(WHOLE), WHOLE.encode(text, add_special_tokens=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokens, "_SLICE_CHARACTERS", size)
        ids, ranges = encoder.encode_with_ranges(text, len(whole))
        assert ids.tolist() == encoder.encode(text).tolist() == whole.ids
        assert list(map(tuple, ranges.tolist())) == whole.offsets
        assert encoder.encode_within(text, len(whole)).tolist() == whole.ids
        assert not text or encoder.encode_within(text, len(whole) - 1) is None


@pytest.mark.parametrize("unit", ["My card was charged. ", "漢字の文。", "9f3a"])
def test_a_huge_text_is_read_only_as_far_as_needed(unit):
    encoder, counter = counted()
    assert encoder.encode_within(unit * (2**20 // len(unit)), 1000) is None
    assert counter.characters <= 2**14


def test_too_many_words_are_refused_without_the_tokenizer():
    encoder, counter = counted()
    assert encoder.encode_with_ranges("word " * 800_000, 100_000) is None
    assert counter.characters == 0


def test_an_unbroken_run_gets_exact_ids_or_an_error(monkeypatch):
    monkeypatch.setattr(tokens, "_SLICE_CHARACTERS", 4)
    monkeypatch.setattr(tokens, "MAX_UNBROKEN_BYTES", 16)
    encoder, text = TextEncoder(WHOLE), "a b " + "the" * 20
    assert encoder.encode(text).tolist() != WHOLE.encode(text).ids
    assert encoder.encode_within(text, 100).tolist() == WHOLE.encode(text).ids
    with pytest.raises(UnbrokenTextError):
        encoder.encode_with_ranges(text, 100)


def test_a_tokenizer_that_splits_elsewhere_gets_whole_texts():
    settings = read(TINY / "tokenizer.json")
    settings["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = r"[\s\S]{1,7}"
    tokenizer, text = Tokenizer.from_str(json.dumps(settings)), "the other card " * 1200
    assert np.array_equal(TextEncoder(tokenizer).encode(text), tokenizer.encode(text).ids)
