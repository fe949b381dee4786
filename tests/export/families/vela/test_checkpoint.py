import os

import pytest
import torch

from s1rt.export.families.open import open_checkpoint
from tests.support import bundles
from tests.support.checkpoints import VELA_SHARD, all_tensors, edited_json, edited_tensors, refused

BROAD = "broad_head.safetensors"
TENSORS = [
    (VELA_SHARD, "backbone.embed_tokens.weight"),
    (VELA_SHARD, "backbone.layers.1.linear_attn.A_log"),
    (VELA_SHARD, "backbone.layers.3.self_attn.q_proj.weight"),
    (VELA_SHARD, "head.key.weight"),
    (VELA_SHARD, "set_bias"),
    (VELA_SHARD, "span2.o.bias"),
    (BROAD, "span_broad.K.weight"),
    (BROAD, "span_broad.v.weight"),
]


def test_every_tensor_goes_into_one_graph_except_the_layers_that_vela_never_applies():
    graphs = open_checkpoint(str(bundles.VELA)).model.graphs
    used = [weight.name for graph in graphs for weight in graph.weights.values()]
    assert sorted(used) == sorted(name for name in all_tensors(bundles.VELA) if ".o." not in name)


@pytest.mark.parametrize(("file", "name"), TENSORS)
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors, name: tensors.pop(name), "missing"),
        (lambda tensors, name: tensors.update({name: tensors[name][..., None]}), "misshapen"),
        (lambda tensors, name: tensors[name].view(-1)[-1:].fill_(torch.nan), "NaN"),
        (lambda tensors, name: tensors.update({f"{name}_old": tensors[name].clone()}), "unknown"),
    ],
    ids=["missing", "misshapen", "NaN", "unknown"],
)
def test_a_faulty_tensor_is_named(vela, file, name, change, cause):
    with edited_tensors(vela / file) as tensors:
        change(tensors, name)
    with refused(name, cause):
        open_checkpoint(str(vela))


def test_the_broad_heads_file_cannot_replace_a_tensor_of_the_model(vela):
    with edited_tensors(vela / BROAD) as tensors:
        tensors["set_bias"] = torch.tensor(9.0)
    with refused(BROAD, "set_bias"):
        open_checkpoint(str(vela))


def test_a_dangling_link_to_the_broad_head_is_not_taken_for_its_absence(vela):
    (vela / BROAD).unlink()
    assert "span_broad" not in [graph.name for graph in open_checkpoint(str(vela)).model.graphs]
    (vela / BROAD).symlink_to("evicted")
    with refused(BROAD):
        open_checkpoint(str(vela))


@pytest.mark.parametrize("name", ["calibration.json", "tokenizer.json", "model.safetensors.index.json"])
@pytest.mark.parametrize("content", [None, '{"cut', "[1]", "version https://git-lfs.github.com/spec/v1\n"])
def test_a_missing_or_damaged_file_is_named_by_the_users_path(vela, name, content):
    (vela / name).unlink()
    if content:
        (vela / name).write_text(content)
    with refused(vela, name):
        open_checkpoint(str(vela))


def test_a_tokenizer_with_more_tokens_than_embeddings_is_refused(vela):
    with edited_json(vela / "config.json") as config:
        config["backbone_config"]["vocab_size"] = 1000
    with refused("tokenizer.json", "1000 embeddings"):
        open_checkpoint(str(vela))


@pytest.mark.parametrize("option", [{"modality": "text"}, {"max_pixels": 9}])
def test_the_other_familys_options_are_refused(option):
    with refused("not for Vela"):
        open_checkpoint(str(bundles.VELA), **option)


def test_another_models_adapter_is_refused():
    with refused("adapter", "unknown: base_model.model.model.layers"):
        open_checkpoint(str(bundles.VELA), adapter=str(bundles.CUA_ADAPTERS / "text"))


def test_a_folder_whose_name_is_not_utf8_is_read(vela):
    odd = vela.rename(vela.with_name(os.fsdecode(b"caf\xe9")))
    assert open_checkpoint(str(odd)).source.digest == open_checkpoint(str(bundles.VELA)).source.digest
