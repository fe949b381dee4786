import codecs
import json

import pytest
import torch

from s1rt.export.families.open import open_checkpoint
from tests.support.bundles import CUA_ADAPTERS, CUA_BASE
from tests.support.checkpoints import all_tensors, copy_of, edited_json, edited_tensors, refused
from tests.support.decider_cases import DECIDER

SETTINGS = "decider_config.json"


@pytest.fixture
def chat(tmp_path):
    return copy_of(DECIDER / "chat", tmp_path / "chat")


@pytest.mark.parametrize(
    ("layout", "matrix"), [("plain", "model.language_model.embed_tokens.weight"), ("chat", "lm_head.weight")]
)
def test_only_the_label_rows_of_the_output_matrix_are_kept(layout, matrix):
    checkpoint = open_checkpoint(DECIDER / layout)
    labels = list(checkpoint.planner.config.label_ids)
    (kept,) = checkpoint.model.graphs[-1].weights.values()
    assert (checkpoint.family.name, len(labels)) == ("decider", 255)
    assert torch.equal(kept.read(), all_tensors(DECIDER / layout)[matrix][labels].float())


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("config.json", {"model_type": "gemma4_text"}, "Gemma"),
        ("config.json", {"model_type": "qwen3_5_moe_text"}, "mixture-of-experts"),
        ("config.json", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("config.json", {"vocab_size": 1200}, "1200 embeddings"),
        (SETTINGS, {"schema_first": True}, "schema_first"),
        (SETTINGS, {"second_reading": {"below": 0.8}}, "second_reading"),
        (SETTINGS, {"layout": "xml"}, "layout"),
        (SETTINGS, {"layout": "plain", "chat_template": True}, "contradicts"),
        (SETTINGS, {"temperature": 0}, "temperature"),
        (SETTINGS, {"temperature": float("inf")}, "temperature"),
        (SETTINGS, {"temperature_by_type": {"bool": 1}}, "choice|noul|score"),
        (SETTINGS, {"temperature_by_options": {"a": 1, "b": 1}}, "exclude each other"),
        (
            SETTINGS,
            {"temperature_by_type": None, "temperature_by_options": {"a": 1, "b": 1, "min": 0}},
            "min",
        ),
        ("tokenizer_config.json", {"split_special_tokens": True}, "split_special_tokens"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name_without_the_weights(chat, file, change, cause):
    (chat / "model.safetensors").unlink()
    with edited_json(chat / file) as content:
        content.update(change)
    with refused(cause):
        open_checkpoint(chat)


def test_gguf_is_refused_by_name(chat):
    gguf = (chat / "model.safetensors").rename(chat / "decider-Q8_0.gguf")
    for _ in ("with a config", "and without"):
        for path in (chat, gguf):
            with refused("GGUF"):
                open_checkpoint(path)
        (chat / "config.json").unlink(missing_ok=True)


def test_a_model_that_also_reads_images_compiles_for_text_with_a_notice(chat, s1rt_log):
    with edited_json(chat / SETTINGS) as settings:
        settings.update(images=True, second_reading={"below": 0}, vllm_attention="x", unheard_of=[1])
    assert open_checkpoint(chat).planner.name == "decider-tiny-chat"
    assert "only text" in s1rt_log.text
    with refused("images"):
        open_checkpoint(chat, modality="multimodal")


def test_a_model_without_settings_is_refused_and_empty_ones_give_the_packages_defaults(chat):
    (chat / SETTINGS).unlink()
    with refused(SETTINGS):
        open_checkpoint(chat, family="decider")
    (chat / SETTINGS).write_text("{}")
    config = open_checkpoint(chat).planner.config
    assert (config.settings.name, config.settings.neutralize_none, config.layout) == (
        "decider-dev",
        True,
        "plain",
    )


def test_a_thinking_block_that_the_template_leaves_open_is_closed(chat):
    (chat / "chat_template.jinja").write_bytes((CUA_BASE / "chat_template.jinja").read_bytes())
    assert open_checkpoint(chat).planner.config.chat.tail.endswith("assistant\n<think>\n</think>\n\n")


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("chat_template.jinja", None, "no chat template"),
        ("chat_template.jinja", b"{{ raise_exception('no') }}", "no chat template"),
        ("tokenizer.json", None, "is missing"),
        ("tokenizer.json", b"{", "Cannot load the tokenizer"),
        (SETTINGS, b"{", "not valid"),
    ],
)
def test_a_missing_or_damaged_file_is_named(chat, file, content, cause):
    (chat / file).write_bytes(content) if content else (chat / file).unlink()
    with refused(cause):
        open_checkpoint(chat)


def test_files_as_an_editor_saves_them_give_the_same_model(chat):
    for path in (*chat.glob("*.json"), chat / "chat_template.jinja"):
        text = path.read_text("utf-8").replace("\n", "\r\n")
        path.write_bytes(text.encode("utf-16") if "config" in path.name else codecs.BOM_UTF8 + text.encode())
    assert open_checkpoint(chat).model.model_files == open_checkpoint(DECIDER / "chat").model.model_files


def test_tied_weights_may_be_stored_as_the_output_matrix_alone(chat):
    with edited_json(chat / "config.json") as config:
        config["tie_word_embeddings"] = True
    with edited_tensors(chat / "model.safetensors") as tensors:
        del tensors["model.embed_tokens.weight"]
    (embeddings,) = open_checkpoint(chat).model.graphs[0].weights.values()
    assert torch.equal(embeddings.read(), tensors["lm_head.weight"].float())


def test_a_model_with_a_vision_tower_and_an_adapter_is_read_as_text(tmp_path):
    folder = copy_of(CUA_BASE, tmp_path / "base")
    (folder / SETTINGS).write_text("{}")
    with refused("needs 255"):
        open_checkpoint(folder)
    # This base has too few embeddings for the tiny Decider's vocabulary, so the labels replace other tokens.
    tokenizer = json.loads((DECIDER / "plain/tokenizer.json").read_bytes())
    kept = [
        token
        for token in tokenizer["model"]["vocab"]
        if len(token) == 1 or (len(token) == 2 and token.isupper())
    ]
    merges = [list(token) for token in kept if len(token) == 2]
    tokenizer["model"] |= {"vocab": {token: number for number, token in enumerate(kept)}, "merges": merges}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer | {"added_tokens": []}))
    (folder / "tokenizer_config.json").unlink()
    checkpoint = open_checkpoint(folder, adapter=CUA_ADAPTERS / "text")
    assert checkpoint.planner.name == "decider-dev+text"
    assert [graph.name for graph in checkpoint.model.graphs] == ["input", "stage0", "stage1", "letters"]
    assert checkpoint.source.digest != open_checkpoint(folder).source.digest
