import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from s1rt.runtime.errors import BundleError
from s1rt.runtime.families.cua.prompt import PromptTokenizer, prompt_parts, shared_parts
from s1rt.runtime.families.cua.request import Choice
from tests.support.cua_cases import BASE, planner_for, write_model_folder
from tests.support.tokenizers import Counting

ADDED = json.loads((BASE / "tokenizer_config.json").read_bytes())["added_tokens_decoder"]
AWKWARD = [
    "\n",
    "\r\n",
    " ",
    "\t",
    "\u2028",
    "\u0301",
    "\u0338",
    "'s",
    "<|im_end|>",
    "<|audio_pad|>",
    "<|",
    "Save",
]
texts = st.lists(st.sampled_from(AWKWARD) | st.text(max_size=3), max_size=6).map("".join)


def whole_tokenizer(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([token["content"] for token in ADDED.values()])
    return tokenizer


WHOLE = whole_tokenizer(BASE)


def edited(folder, name, edit):
    content = json.loads((write_model_folder(folder, "text") / name).read_bytes())
    edit(content)
    (folder / name).write_text(json.dumps(content))
    return folder


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.none() | texts, st.lists(st.tuples(texts, texts), min_size=1, max_size=3))
def test_ids_equal_those_of_the_whole_prompt(state, questions):
    shared = shared_parts(state)
    prompts = [prompt_parts(shared, Choice(None, goal, ("a",), (label,))) for goal, label in questions]
    encoded = planner_for("text", legacy=True).tokenizer.encode(prompts, 1000)
    assert [ids.tolist() for ids in encoded] == [WHOLE.encode("".join(parts)).ids for parts in prompts]


def test_a_tokenizer_whose_tokens_span_lines_gets_whole_prompts(tmp_path):
    def span_lines(tokenizer):
        tokenizer["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = r"[\s\S]{7}"

    folder = edited(tmp_path, "tokenizer.json", span_lines)
    parts = prompt_parts(shared_parts("Screen"), Choice(None, "Save the document", ("a",), ("Save",)))
    whole = whole_tokenizer(folder)
    [ids] = PromptTokenizer(folder).encode([parts], 1000)
    assert ids.tolist() == whole.encode("".join(parts)).ids
    assert ids.tolist() != [id for part in parts for id in whole.encode(part).ids]


@pytest.fixture
def counted():
    tokenizer = PromptTokenizer(BASE)
    counter = tokenizer._encoder.tokenizer = Counting(tokenizer._tokenizer)
    return tokenizer, counter


def test_a_shared_state_is_encoded_once(counted):
    tokenizer, counter = counted
    shared = shared_parts(state := "button Save\n" * 1000)
    prompts = [prompt_parts(shared, Choice(None, f"Goal {n}", ("a",), ("Save",))) for n in range(64)]
    assert all(ids is not None for ids in tokenizer.encode(prompts, 16_384))
    assert len(state) < counter.characters < 2 * len(state)


@pytest.mark.parametrize(("unit", "most"), [("Save ", 0), ("漢。", 2**14), ("😀", 2**16)])
def test_far_oversized_text_is_refused_with_little_of_it_encoded(counted, unit, most):
    tokenizer, counter = counted
    assert list(tokenizer.encode([[unit * 500_000]], 1000)) == [None]
    assert counter.characters <= most


@pytest.mark.parametrize(
    "unit", ["😀", "漢字", "9f3a", "<|object_ref_start|>", "<|object_ref_end|>\u0338", "e\u0301"]
)
def test_text_at_the_limit_is_judged_by_tokens(unit):
    text, tokenizer = unit * 500, planner_for("text", legacy=True).tokenizer
    length = len(WHOLE.encode(text).ids)
    assert len(next(tokenizer.encode([[text]], length))) == length
    assert next(tokenizer.encode([[text]], length - 1)) is None


def test_truncation_saved_in_the_tokenizer_is_not_applied(tmp_path):
    truncation = {"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0}
    folder = edited(tmp_path, "tokenizer.json", lambda tokenizer: tokenizer.update(truncation=truncation))
    assert len(next(PromptTokenizer(folder).encode([["7" * 20]], 100))) == 20


def test_added_tokens_must_get_their_listed_ids(tmp_path):
    folder = edited(
        tmp_path, "tokenizer_config.json", lambda config: config["added_tokens_decoder"].pop("1026")
    )
    with pytest.raises(BundleError, match="same checkpoint"):
        PromptTokenizer(folder)
