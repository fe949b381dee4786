"""Writes a Q8_0 GGUF with random weights at the dimensions of a published Vela, for llama.cpp to time.

    python -m benchmarks.random_gguf fixtures/vela/shapes/0.8b.json build/vela-0.8b.gguf

As in llama.cpp's own conversion, every matrix is quantised, and the embeddings are also the output layer.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np

from s1rt.export.backbones.qwen35.config import BackboneConfig, backbone_config
from s1rt.runtime.files.text import Json, read_json
from s1rt.scoring.arrays import Array

_BLOCK = np.dtype([("scale", np.float16), ("codes", np.int8, 32)])
_CODE_DEVIATION = 73
"""Of codes that are uniform from -127 to 127."""


def tensor_shapes(config: BackboneConfig) -> Iterator[tuple[str, tuple[int, ...]]]:
    """List the tensors of llama.cpp's architecture qwen35, with matrices as [outputs, inputs]."""
    hidden, inner, heads = config.hidden_size, config.intermediate_size, config.linear_num_value_heads
    values = heads * config.linear_value_head_dim
    channels = 2 * config.linear_num_key_heads * config.linear_key_head_dim + values
    queries, keys = (n * config.head_dim for n in (config.num_attention_heads, config.num_key_value_heads))
    mixers: dict[str, dict[str, tuple[int, ...]]] = {
        "linear_attention": {
            "attn_qkv.weight": (channels, hidden),
            "attn_gate.weight": (values, hidden),
            "ssm_conv1d.weight": (channels, config.linear_conv_kernel_dim),
            "ssm_dt.bias": (heads,),
            "ssm_a": (heads,),
            "ssm_alpha.weight": (heads, hidden),
            "ssm_beta.weight": (heads, hidden),
            "ssm_norm.weight": (config.linear_value_head_dim,),
            "ssm_out.weight": (hidden, values),
        },
        "full_attention": {
            "attn_q.weight": (2 * queries, hidden),
            "attn_k.weight": (keys, hidden),
            "attn_v.weight": (keys, hidden),
            "attn_q_norm.weight": (config.head_dim,),
            "attn_k_norm.weight": (config.head_dim,),
            "attn_output.weight": (hidden, queries),
        },
    }
    common = {
        "attn_norm.weight": (hidden,),
        "post_attention_norm.weight": (hidden,),
        "ffn_gate.weight": (inner, hidden),
        "ffn_up.weight": (inner, hidden),
        "ffn_down.weight": (hidden, inner),
    }
    yield "token_embd.weight", (config.vocab_size, hidden)
    yield "output_norm.weight", (hidden,)
    for number, kind in enumerate(config.layer_types):
        for name, shape in (mixers[kind] | common).items():
            yield f"blk.{number}.{name}", shape


def write_gguf(config: BackboneConfig, path: Path) -> None:
    writer, random = gguf.GGUFWriter(path, "qwen35"), np.random.default_rng(0)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(16_384)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters.rope_theta)
    writer.add_rope_dimension_count(config.rotary_size)
    writer.add_rope_dimension_sections([*config.rope_parameters.mrope_section, 0])
    writer.add_full_attention_interval(config.layer_types.index("full_attention") + 1)
    writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    writer.add_ssm_state_size(config.linear_key_head_dim)
    writer.add_ssm_group_count(config.linear_num_key_heads)
    writer.add_ssm_time_step_rank(config.linear_num_value_heads)
    writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
    for name, shape in tensor_shapes(config):
        if len(shape) == 2 and "conv1d" not in name:
            writer.add_tensor(name, _matrix(random, *shape), raw_dtype=gguf.GGMLQuantizationType.Q8_0)
        else:  # ssm_a multiplies the decay's logarithm, so it is negative
            sign = -1 if name.endswith("ssm_a") else 1
            writer.add_tensor(name, sign * random.uniform(0.1, 1, shape).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _matrix(random: np.random.Generator, outputs: int, inputs: int) -> Array:
    """Draw the bytes of a Q8_0 matrix that keeps the size of the rows it multiplies."""
    blocks = np.empty((outputs, inputs // 32), _BLOCK)
    blocks["scale"] = inputs**-0.5 / _CODE_DEVIATION
    blocks["codes"] = random.integers(-127, 128, blocks["codes"].shape, np.int8)
    return blocks.view(np.uint8)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("config", type=Path, help="Vela's config.json")
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    fields = read_json(arguments.config, Json)["backbone_config"]
    write_gguf(backbone_config(fields, arguments.config), arguments.output)


if __name__ == "__main__":
    main()
