import json
import shutil

import onnx_ir as ir
import peft
import pytest
import torch

from s1rt.export import tensors as tensors_module
from s1rt.export.cua.adapter import read_adapter
from s1rt.export.tensors import model_tensors
from tests.support.bundles import CUA_ADAPTERS, CUA_BASE
from tests.support.checkpoints import all_tensors, copy_of, edited_json, edited_tensors, refused

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
TARGET = "model.language_model.layers.2.self_attn.q_proj"
DOWN, UP = (f"base_model.model.model.layers.2.self_attn.q_proj.lora_{half}.weight" for half in "AB")


def read(folder):
    return read_adapter(folder, model_tensors(CUA_BASE))


def exactly_merged():
    lora = all_tensors(CUA_ADAPTERS / "text")
    return (
        all_tensors(CUA_BASE)[f"{TARGET}.weight"].double() + 32 / 16 * lora[UP].double() @ lora[DOWN].double()
    )


@pytest.mark.parametrize("mode", ["text", "multimodal"])
def test_the_mode_is_recognised_and_every_tensor_is_used(mode):
    adapter = read(CUA_ADAPTERS / mode)
    used = [half.name for merged in adapter.merged.values() for half in (merged.down, merged.up)]
    assert (adapter.mode, sorted(used)) == (mode, sorted(all_tensors(CUA_ADAPTERS / mode)))


def test_merging_is_in_fp32_slab_by_slab(monkeypatch):
    monkeypatch.setattr(tensors_module, "_SLAB_VALUES", 5000)
    merged = read(CUA_ADAPTERS / "text").merged[f"{TARGET}.weight"]
    assert len(list(merged.slabs())) > 2
    torch.testing.assert_close(merged.read().double(), exactly_merged(), rtol=0, atol=2e-7)


def test_only_the_engine_graphs_hold_the_merged_weight_rounded_and_rounded_once(cua_text_bundle, tmp_path):
    folder = copy_of(cua_text_bundle.folder, tmp_path / "copy")  # onnx-ir reads no hard-linked weights

    def stored(variant):
        graph = ir.load(folder / cua_text_bundle.graphs(variant)["stage0"].path).graph
        tensor = graph.initializers["layers.2.self_attn.q_proj.weight"].const_value
        return tensor.dtype, torch.tensor(tensor.numpy().astype("float32"))

    merged = read(CUA_ADAPTERS / "text").merged[f"{TARGET}.weight"].read()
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
    assert read(folder).merged[f"{TARGET}.weight"].scale == 0.25


@pytest.mark.parametrize(
    "option",
    [
        {"use_dora": True},
        {"use_rslora": True},
        {"use_qalora": True},
        {"rank_pattern": {"q_proj": 8}},
        {"alpha_pattern": {"q_proj": 8}},
        {"bias": "all"},
        {"lora_bias": True},
        {"fan_in_fan_out": True},
        {"init_lora_weights": "pissa"},
        {"layers_to_transform": 0},
        {"layer_replication": [[0, 2]]},
        {"modules_to_save": ["lm_head"]},
        {"exclude_modules": ["q_proj"]},
        {"trainable_token_indices": list(range(5000))},
        {"alora_invocation_tokens": [1]},
        {"an_option_of_a_later_peft": 0},
        {"peft_type": "LOHA"},
        {"target_modules": ".*_proj"},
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


@pytest.mark.parametrize(("config", "weights"), [("text", "multimodal"), ("multimodal", "text")])
def test_one_adapters_config_with_the_others_tensors_is_refused(cua, config, weights):
    shutil.copy(cua / "adapter" / config / CONFIG, cua / "adapter" / weights)
    with refused("linear_fc1"):
        read(cua / "adapter" / weights)


def test_the_folder_above_the_adapters_lists_them():
    with refused("multimodal, text"):
        read(CUA_ADAPTERS)


def test_an_adapter_without_its_tensors_is_refused(cua):
    (cua / "adapter/text" / WEIGHTS).unlink()
    with refused(WEIGHTS):
        read(cua / "adapter/text")
