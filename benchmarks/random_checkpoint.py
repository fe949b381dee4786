"""Writes a checkpoint with random weights at the dimensions of a published model.

    python -m benchmarks.random_checkpoint vela-0.8b build/vela-0.8b

The tokenizer and the calibration are the tiny fixtures'. The answers mean nothing, but time and memory
are those of the real model on the same number of tokens.
"""

import argparse
import json
import math
import shutil
from collections.abc import Mapping
from pathlib import Path

import msgspec
import torch
from safetensors.torch import save_file
from torch import Tensor

from s1rt.export.config import BackboneConfig
from s1rt.export.cua.adapter import LANGUAGE, VISION
from s1rt.export.cua.modules import VisionConfig, VisionTower
from s1rt.export.source import backbone_parts
from s1rt.export.tensors import Shape
from s1rt.export.vela.heads import CandidateHead, SpanHead
from s1rt.runtime.documents import Json, read_json, write_json

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures"
MODELS = ("vela-0.8b", "vela-4b", "vela-9b", "cua-4b")

_SHARD_VALUES = 1 << 28
_CUA_VISION = {
    "depth": 24,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_heads": 16,
    "out_hidden_size": 2560,
}


def write_vela(folder: Path, config: Json, seed: int = 0) -> None:
    torch.manual_seed(seed)
    backbone = msgspec.convert(config["backbone_config"], BackboneConfig)
    hidden = backbone.hidden_size
    with torch.device("meta"):
        candidate = _shapes(CandidateHead(hidden, config["head_dim"]), "head.")
        span = SpanHead(hidden, config["span_head"]["d"], config["span_head"]["slots"])
    candidate["set_bias"] = candidate.pop("head.set_bias")

    def span_head(prefix: str) -> dict[str, Shape]:
        return _shapes(span, prefix) | {f"{prefix}o.weight": (1, hidden), f"{prefix}o.bias": (1,)}

    write_json(folder / "config.json", config)
    shapes = _backbone_shapes(backbone, "backbone.")
    narrow = {name for name, shape in shapes.items() if len(shape) > 1 and ".layers." in name}
    _write_shards(folder, shapes | candidate | span_head("span2."), narrow)
    broad = {name: _random(name, shape) for name, shape in span_head("span_broad.").items()}
    save_file(broad, folder / "broad_head.safetensors")
    for name in ("calibration.json", "tokenizer.json"):
        shutil.copyfile(FIXTURES / "vela/tiny" / name, folder / name)


def write_cua(folder: Path, config: Json, seed: int = 0) -> None:
    """Write `base`, `adapter/text` and `adapter/multimodal`."""
    torch.manual_seed(seed)
    with torch.device("meta"):
        tower = _shapes(VisionTower(msgspec.convert(config["vision_config"], VisionConfig)), VISION)
    shapes = {name.replace("projection.", "patch_embed.proj."): shape for name, shape in tower.items()}
    shapes |= _backbone_shapes(msgspec.convert(config["text_config"], BackboneConfig), LANGUAGE)
    write_json(folder / "base/config.json", config)
    _write_shards(
        folder / "base", shapes, {n for n in shapes if not n.endswith(("A_log", "linear_attn.norm.weight"))}
    )
    for name in ("tokenizer.json", "tokenizer_config.json", "preprocessor_config.json"):
        shutil.copyfile(FIXTURES / "cua/tiny/base" / name, folder / "base" / name)

    for mode, language in (("text", "model."), ("multimodal", LANGUAGE)):
        adapter = read_json(FIXTURES / "cua/tiny/adapter" / mode / "adapter_config.json", Json)
        write_json(folder / "adapter" / mode / "adapter_config.json", adapter)
        tensors = {}
        for name, shape in shapes.items():
            if name.split(".")[-2] in adapter["target_modules"] and len(shape) == 2:
                module = "base_model.model." + name.replace(LANGUAGE, language).removesuffix("weight")
                tensors[f"{module}lora_A.weight"] = _random(name, (adapter["r"], shape[1]))
                tensors[f"{module}lora_B.weight"] = 0.1 * _random(name, (shape[0], adapter["r"]))
        save_file(tensors, folder / "adapter" / mode / "adapter_model.safetensors")


def _shapes(module: torch.nn.Module, prefix: str) -> dict[str, Shape]:
    return {prefix + name: tuple(parameter.shape) for name, parameter in module.named_parameters()}


def _backbone_shapes(config: BackboneConfig, prefix: str) -> dict[str, Shape]:
    return {name: shape for part in backbone_parts(config, prefix) for name, shape in part.shapes().items()}


def _write_shards(folder: Path, shapes: Mapping[str, Shape], narrow: set[str]) -> None:
    shards: list[list[str]] = [[]]
    for name in shapes:
        if sum(math.prod(shapes[earlier]) for earlier in shards[-1]) > _SHARD_VALUES:
            shards.append([])
        shards[-1].append(name)
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        dtypes = {name: torch.bfloat16 if name in narrow else torch.float32 for name in names}
        save_file({name: _random(name, shapes[name]).to(dtypes[name]) for name in names}, folder / file)
        weight_map |= dict.fromkeys(names, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}, indent=1))


def _random(name: str, shape: Shape) -> Tensor:
    """Scaled as in a trained model, where a layer changes the residual stream but does not replace it."""
    if name.endswith("A_log"):
        return torch.empty(shape).uniform_(0.02, 2).log()
    if name.endswith("dt_bias"):
        return torch.empty(shape).uniform_(-4, 0)
    values = torch.randn(shape)
    if "embed_tokens" in name:
        return values.mul_(
            0.3 if LANGUAGE not in name else 2 / math.sqrt(shape[1])
        )  # there, also the output matrix
    if len(shape) > 1:
        writes_residual = name.endswith(("out_proj.weight", "o_proj.weight", "down_proj.weight"))
        return values.mul_((0.2 if writes_residual else 1) / math.sqrt(math.prod(shape[1:])))
    centred_on_zero = name.startswith(("backbone.", LANGUAGE)) and "linear_attn.norm" not in name
    return 0.1 * values + (name.endswith("weight") and not centred_on_zero)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.folder.exists() and any(arguments.folder.iterdir()):
        parser.error(f"{arguments.folder} is not empty. Choose another folder.")
    family, size = arguments.model.split("-")
    config = read_json(FIXTURES / f"vela/shapes/{size}.json", Json)
    if family == "vela":
        write_vela(arguments.folder, config, arguments.seed)
        return
    base = read_json(FIXTURES / "cua/tiny/base/config.json", Json)
    base["text_config"] = config["backbone_config"]  # both 4B models have the same backbone
    base["vision_config"] |= _CUA_VISION
    write_cua(arguments.folder, base, arguments.seed)


if __name__ == "__main__":
    main()
