import pytest
import torch

from s1rt.export.families.open import open_checkpoint
from tests.support.checkpoints import all_tensors, edited_json, edited_tensors, refused

EMBEDDINGS = "model.language_model.embed_tokens.weight"
SHARDS = [f"model.safetensors-0000{number}-of-00002.safetensors" for number in (1, 2)]


def opened(cua, mode="multimodal", **options):
    return open_checkpoint(str(cua / "base"), adapter=str(cua / "adapter" / mode), family="cua-s1", **options)


def output_rows(checkpoint):
    (weight,) = checkpoint.model.graphs[-1].weights.values()
    return weight.read()


def test_the_draft_models_tensors_are_not_even_read(cua):
    digest, spoilt = opened(cua).source.digest, 0
    for shard in SHARDS:
        with edited_tensors(cua / "base" / shard) as tensors:
            spoilt += len([t.fill_(torch.nan) for name, t in tensors.items() if name.startswith("mtp.")])
    assert spoilt and opened(cua).source.digest == digest


def test_only_the_26_letters_rows_of_the_output_matrix_are_kept(cua):
    assert torch.equal(output_rows(opened(cua)), all_tensors(cua / "base")[EMBEDDINGS][32:58].float())


def test_an_untied_output_matrix_is_required_and_used(cua):
    with edited_json(cua / "base/config.json") as config:
        config["tie_word_embeddings"] = False
    with refused("missing: lm_head.weight"):
        opened(cua)
    matrix = -all_tensors(cua / "base")[EMBEDDINGS]
    with edited_tensors(cua / "base" / SHARDS[0]) as tensors:
        tensors["lm_head.weight"] = matrix
    assert torch.equal(output_rows(opened(cua)), matrix[32:58].float())


def test_the_text_adapter_leaves_the_vision_tower_out(cua):
    assert [graph.role for graph in opened(cua, "text").model.graphs] == [
        "input",
        "stage",
        "stage",
        "head",
    ]
    with refused("--max-pixels"):
        opened(cua, "text", max_pixels=10**6)


def test_a_base_alone_asks_for_its_adapter(cua):
    with refused("--adapter"):
        open_checkpoint(str(cua / "base"))


@pytest.mark.parametrize(
    ("section", "change", "cause"),
    [
        ("vision_config", {"out_hidden_size": 64}, "out_hidden_size"),
        ("vision_config", {"deepstack_visual_indexes": [1]}, "deepstack_visual_indexes"),
        ("vision_config", {"depth": 3}, "missing: model.visual.blocks.2"),
        ("vision_config", {"depth": 1}, "unknown: model.visual.blocks.1"),
        ("text_config", {"vocab_size": 1030}, "tokenizer_config.json"),
        (None, {"image_token_id": 1013}, "image_token_id"),
    ],
)
def test_a_config_that_does_not_fit_the_other_files_is_refused(cua, section, change, cause):
    with edited_json(cua / "base/config.json") as config:
        config.get(section, config).update(change)
    with refused(cause):
        opened(cua)


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "preprocessor_config.json"])
@pytest.mark.parametrize("content", [None, '{"cut'])
def test_a_missing_or_damaged_file_is_named(cua, name, content):
    (cua / "base" / name).unlink()
    if content:
        (cua / "base" / name).write_text(content)
    with refused(cua / "base" / name):
        opened(cua)
