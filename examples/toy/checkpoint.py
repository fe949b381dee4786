"""Writes the toy in the layout of a Vela 2.0 release."""

from pathlib import Path

import torch
from safetensors.torch import save
from tokenizers import Tokenizer

from examples.toy.calibration import calibration_file
from examples.toy.network import Network
from examples.toy.questions import MODEL
from examples.toy.vocabulary import END_OF_TEXT
from s1rt.export.backbones.qwen35.config import BackboneConfig, backbone_config
from s1rt.runtime.families.vela.config import CALIBRATION, CONFIG
from s1rt.runtime.files.text import Json, write_json
from s1rt.runtime.tokenizer import TOKENIZER

_SHARD = "model-00001-of-00001.safetensors"
_BACKBONE: Json = {
    "model_type": "qwen3_5_text",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    # The mixers have the sizes of fixtures/vela/tiny, so that the two share their compiled kernels.
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10_000_000,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [3, 3, 2],
    },
}


def write_settings(folder: Path, tokenizer: Tokenizer) -> BackboneConfig:
    """Write all that the planner reads, with a calibration that is not fitted yet."""
    backbone = _BACKBONE | {"vocab_size": tokenizer.get_vocab_size()}
    config = {
        "architectures": ["Vela2DecoderModel"],
        "model_type": "vela2-decoder",
        "format_version": 1,
        "model_name": MODEL,
        "description": "A toy, trained on generated tickets. It knows only team, injection and PII questions",
        "backbone_config": backbone,
        "head_dim": 64,
        "span_head": {"d": 64, "slots": 8},
        "pad_token_id": tokenizer.token_to_id(END_OF_TEXT),
        "max_length": 16384,
        "span_layout": {"hybrid_rmax": 2048, "window": 1800, "stride": 1536, "window_above": 2048},
    }
    write_json(folder / CONFIG, config)
    write_json(folder / CALIBRATION, calibration_file())
    tokenizer.save(str(folder / TOKENIZER), pretty=False)
    special = {"eos_token": END_OF_TEXT, "pad_token": END_OF_TEXT}
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", **special})
    return backbone_config(backbone, folder / CONFIG)


@torch.no_grad()
def write_weights(folder: Path, network: Network) -> None:
    """Write the weights, with the layers' matrices in BF16. The network is left rounded in the same way."""
    tensors = {"backbone.embed_tokens.weight": network.embedding(torch.arange(network.config.vocab_size))}
    for name, weight in network.layers.named_parameters("backbone.layers"):
        tensors[name] = weight.bfloat16() if weight.ndim > 1 else weight
        weight.copy_(tensors[name])
    for prefix, module in (
        ("backbone.norm.", network.norm),
        ("head.", network.candidate),
        ("span2.", network.span_router),
    ):
        tensors |= module.state_dict(prefix=prefix)
    tensors["set_bias"] = tensors.pop("head.set_bias")
    # Releases hold this layer, though nothing applies it.
    tensors |= {"span2.o.weight": torch.zeros(1, network.config.hidden_size), "span2.o.bias": torch.zeros(1)}

    (folder / _SHARD).write_bytes(save(tensors, {"format": "pt"}))
    metadata = {"total_size": sum(tensor.nbytes for tensor in tensors.values())}
    index = {"metadata": metadata, "weight_map": dict.fromkeys(sorted(tensors), _SHARD)}
    write_json(folder / "model.safetensors.index.json", index)
