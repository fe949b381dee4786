import json
import shutil

import onnx_ir as ir
import peft
import pytest
import torch

from s1rt.export.backbones.qwen35.lora import read_adapter
from s1rt.export.backbones.qwen35.saved_model import MULTIMODAL_NAMINGS, TEXT_NAMINGS
from s1rt.export.checkpoint import tensors as tensors_module
from s1rt.export.checkpoint.locate import locate
from s1rt.export.checkpoint.tensors import model_tensors
from tests.support.bundles import CUA_ADAPTERS, CUA_BASE
from tests.support.checkpoints import all_tensors, copy_of, edited_json, edited_tensors, refused

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
TARGET = "model.language_model.layers.2.self_attn.q_proj"
DOWN, UP = (f"base_model.model.model.layers.2.self_attn.q_proj.lora_{half}.weight" for half in "AB")
BASE = model_tensors(locate(str(CUA_BASE)), lambda name: not name.startswith("mtp."))


def read(folder):
    shapes = {name: tensor.shape for name, tensor in BASE.items()}
    return read_adapter(locate(str(folder)), shapes, (*TEXT_NAMINGS, *MULTIMODAL_NAMINGS), ())


def merged_target(folder):
    return read(folder).apply(BASE)[f"{TARGET}.weight"]


def exactly_merged():
    lora = all_tensors(CUA_ADAPTERS / "text")
    return (
        all_tensors(CUA_BASE)[f"{TARGET}.weight"].double() + 32 / 16 * lora[UP].double() @ lora[DOWN].double()
    )


@pytest.mark.parametrize("mode", ["text", "multimodal"])
def test_the_mode_is_recognised_and_every_tensor_is_used(mode):
    adapter = read(CUA_ADAPTERS / mode)
    used = [half.name for update in adapter.updates.values() for half in (update.a, update.b)]
    assert sorted(used) == sorted(all_tensors(CUA_ADAPTERS / mode))
    assert (adapter.naming in TEXT_NAMINGS) == (mode == "text")


def test_merging_is_in_fp32_slab_by_slab(monkeypatch):
    monkeypatch.setattr(tensors_module, "_SLAB_VALUES", 5000)
    merged = merged_target(CUA_ADAPTERS / "text")
    assert len(list(merged.slabs())) > 2
    torch.testing.assert_close(merged.read().double(), exactly_merged(), rtol=0, atol=2e-7)


def test_only_the_engine_graphs_hold_the_merged_weight_rounded_and_rounded_once(cua_text_bundle, tmp_path):
    folder = copy_of(cua_text_bundle.folder, tmp_path / "copy")  # onnx-ir reads no hard-linked weights

    def stored(variant):
        graph = ir.load(folder / cua_text_bundle.graphs(variant)["stage0"].path).graph
        tensor = graph.initializers["layers.2.self_attn.q_proj.weight"].const_value
        return tensor.dtype, torch.tensor(tensor.numpy().astype("float32"))

    merged = merged_target(CUA_ADAPTERS / "text").read()
    for variant, dtype, expected in (
        ("cpu", ir.DataType.FLOAT, merged),
        ("fp32", ir.DataType.FLOAT, merged),
        ("bf16", ir.DataType.BFLOAT16, merged.bfloat16().float()),
    ):
        found, values = stored(variant)
        assert found == dtype and torch.equal(values, expected)


def test_a_plain_config_as_the_installed_peft_saves_it_is_accepted(cua):
    folder = cua / "adapter/text"
    targets = json.loads((folder / CONFIG).read_bytes())["target_modules"]
    peft.LoraConfig(r=16, lora_alpha=4, target_modules=targets).save_pretrained(str(folder))
    assert merged_target(folder).update.scale == 0.25


@pytest.mark.parametrize(
    "option",
    [
        {"use_dora": True},
        {"use_qalora": True},
        {"lora_bias": True},
        {"init_lora_weights": "pissa"},
        {"layer_replication": [[0, 2]]},
        {"trainable_token_indices": list(range(5000))},
        {"alora_invocation_tokens": [1]},
        {"an_option_of_a_later_peft": 0},
        {"peft_type": "LOHA"},
        {"target_modules": "nothing"},
        {"target_modules": []},
        {"r": 0},
        {"lora_alpha": None},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_option_that_would_change_the_arithmetic_is_named(cua, option):
    with edited_json(cua / "adapter/text" / CONFIG) as config:
        config |= option
    with refused(CONFIG, *option):
        read(cua / "adapter/text")


@pytest.mark.parametrize(
    ("change", "causes"),
    [
        (lambda t: t.pop(UP), ["missing", UP]),
        (lambda t: (t.pop(UP), t.pop(DOWN)), ["missing", DOWN, UP]),
        (lambda t: t.update({UP.replace(".2.", ".9."): t[UP].clone()}), ["unknown", "layers.9."]),
        (lambda t: t.update({UP.replace("lora_B", "lora_magnitude"): t[UP].clone()}), ["lora_magnitude"]),
        (lambda t: t.update({DOWN: t[DOWN][:8]}), ["misshapen", DOWN]),
        (lambda t: t.update({DOWN: t[DOWN].repeat(1, 2)}), ["misshapen", DOWN]),
        (lambda t: t[UP].fill_(torch.inf), ["infinity", UP]),
        (lambda t: t.clear(), ["missing"]),
    ],
    ids=["half", "pair", "unused", "DoRA", "other rank", "other base", "infinite", "empty"],
)
def test_missing_unused_and_faulty_tensors_are_named(cua, change, causes):
    with edited_tensors(cua / "adapter/text" / WEIGHTS) as tensors:
        change(tensors)
    with refused(*causes):
        read(cua / "adapter/text")


@pytest.mark.parametrize(
    ("option", "causes"),
    [
        ({"rank_pattern": {"q_proj": 8}}, ["misshapen", DOWN]),
        ({"exclude_modules": ["q_proj"]}, ["unknown", DOWN]),
        ({"layers_to_transform": 0}, ["unknown"]),
        ({"modules_to_save": ["norm"]}, ["missing", "layernorm"]),
        ({"target_modules": ["conv1d"]}, ["convolution", "merge_and_unload"]),
        ({"target_modules": "(unclosed"}, ["PEFT cannot use"]),
    ],
    ids=lambda value: next(iter(value)),
)
def test_a_config_that_the_tensors_do_not_bear_out_is_refused(cua, option, causes):
    with edited_json(cua / "adapter/text" / CONFIG) as config:
        config |= option
    with refused(*causes):
        read(cua / "adapter/text")


def test_tensors_that_peft_would_drop_with_a_warning_are_refused(cua):
    shutil.copy(cua / "adapter/text" / CONFIG, cua / "adapter/multimodal")
    with refused("unknown", "linear_fc1"):
        read(cua / "adapter/multimodal")


def test_the_folder_above_the_adapters_lists_them():
    with refused("multimodal, text"):
        read(CUA_ADAPTERS)


def test_an_adapter_without_its_tensors_is_refused(cua):
    (cua / "adapter/text" / WEIGHTS).unlink()
    with refused(WEIGHTS):
        read(cua / "adapter/text")
