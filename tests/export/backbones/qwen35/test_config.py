import json

import msgspec
import pytest

from s1rt.export.backbones.qwen35.config import BackboneConfig
from s1rt.export.backbones.qwen35.parts import Qwen35
from s1rt.export.families.open import open_checkpoint
from tests.support.bundles import FIXTURES, VELA
from tests.support.checkpoints import FULL, LINEAR, edited_json, refused

ROPE = {"rope_theta": 1e7, "partial_rotary_factor": 0.25}


def backbone_of(path, **changes):
    return msgspec.convert(json.loads(path.read_bytes())["backbone_config"] | changes, BackboneConfig)


@pytest.mark.parametrize(
    ("pattern", "sizes"),
    [("LLLFLLLF", [4, 4]), ("LLFL", [3, 1]), ("FFLF", [1, 1, 2]), ("LL", [2]), ("F", [1])],
)
def test_a_stage_ends_with_each_attention_layer_and_with_the_model(pattern, sizes):
    kinds = [FULL if letter == "F" else LINEAR for letter in pattern]
    stages = backbone_of(VELA / "config.json", layer_types=kinds, num_hidden_layers=len(kinds)).stages()
    assert [len(layers) for layers in stages.values()] == sizes
    assert [layer for layers in stages.values() for layer in layers] == list(range(len(kinds)))


def test_the_published_sizes_are_understood():
    configs = [backbone_of(FIXTURES / f"vela/shapes/{size}.json") for size in ("0.8b", "4b", "9b")]
    assert [len(config.stages()) for config in configs] == [6, 8, 8]
    assert Qwen35(configs[0], 16384).record().matrix_weights == 497_614_848


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"hidden_size": 0}, "hidden_size"),
        ({"hidden_size": "96"}, "hidden_size"),
        ({"hidden_size": 10**18}, "hidden_size"),
        ({"hidden_size": 128}, "misshapen"),
        ({"linear_conv_kernel_dim": 10**18}, "linear_conv_kernel_dim"),
        ({"num_hidden_layers": 5}, "layer_types must name"),
        ({"layer_types": [LINEAR] * 3 + ["sliding_attention"]}, "sliding_attention"),
        ({"num_key_value_heads": 3}, "must divide num_attention_heads"),
        ({"linear_num_key_heads": 3}, "must divide linear_num_value_heads"),
        ({"model_type": "qwen3_5_moe_text"}, "qwen3_5_moe_text"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"attention_bias": True}, "attention_bias"),
        ({"attn_output_gate": False}, "attn_output_gate"),
        ({"rms_norm_eps": -1}, "rms_norm_eps"),
        ({"rope_parameters": {}}, "rope_theta"),
        ({"rope_parameters": ROPE | {"rope_type": "yarn"}}, "yarn"),
        ({"rope_parameters": ROPE | {"type": "yarn"}}, "yarn"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4}}, "yarn"),
        ({"rope_parameters": ROPE | {"mrope_interleaved": False}}, "mrope_interleaved"),
        ({"rope_parameters": ROPE | {"mrope_section": [3, -3, 2]}}, "mrope_section"),
        ({"rope_parameters": ROPE | {"partial_rotary_factor": 0.11}}, "even number of channels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_setting_that_is_wrong_or_not_implemented_is_named(vela, change, cause):
    with edited_json(vela / "config.json") as config:
        config["backbone_config"] |= change
    with refused(vela, cause):
        open_checkpoint(str(vela))
