"""What lies beside an adapter, and would change the prompt, is never passed over in silence."""

import json
import shutil

import pytest
import torch
from transformers import AutoTokenizer

from s1rt.export.families.open import open_checkpoint
from tests.support.bundles import CUA_ADAPTERS, CUA_BASE, VELA
from tests.support.checkpoints import all_tensors, copy_of, edited_tensors, refused
from tests.support.decider_cases import DECIDER

pytestmark = pytest.mark.slow


@pytest.fixture
def adapter(tmp_path):
    return copy_of(CUA_ADAPTERS / "text", tmp_path / "adapter")


@pytest.mark.parametrize(("base", "family"), [(CUA_BASE, "cua-s1"), (DECIDER / "chat", None), (VELA, None)])
def test_added_tokens_are_refused_by_name(adapter, base, family):
    shutil.copyfile(base / "tokenizer.json", adapter / "tokenizer.json")
    (adapter / "added_tokens.json").write_text(json.dumps({"<ticket>": 9999}))
    with refused("another tokenizer", "<ticket>"):
        open_checkpoint(base, adapter=adapter, family=family)


def test_the_bases_tokenizer_may_be_saved_again_but_not_changed(adapter):
    tokenizer = AutoTokenizer.from_pretrained(CUA_BASE)
    tokenizer.save_pretrained(adapter)
    assert open_checkpoint(CUA_BASE, adapter=adapter, family="cua-s1").family.name == "cua-s1"
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(adapter)
    with refused("another chat template"):
        open_checkpoint(CUA_BASE, adapter=adapter, family="cua-s1")
    tokenizer.add_tokens(["<ticket>"])
    tokenizer.save_pretrained(adapter)
    with refused("<ticket>"):
        open_checkpoint(CUA_BASE, adapter=adapter, family="cua-s1")


def test_settings_of_its_own_are_refused(adapter):
    (adapter / "decider_config.json").write_text('{"temperature": 3}')
    with refused("another decider_config.json"):
        open_checkpoint(DECIDER / "chat", adapter=adapter)


def test_a_resized_table_is_named_as_that(adapter):
    rows, width = all_tensors(CUA_BASE)["model.language_model.embed_tokens.weight"].shape
    with edited_tensors(adapter / "adapter_model.safetensors") as tensors:
        tensors["base_model.model.model.embed_tokens.weight"] = torch.zeros(rows + 2, width)
    with refused("resized the vocabulary"):
        open_checkpoint(CUA_BASE, adapter=adapter, family="cua-s1")
