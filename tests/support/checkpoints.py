"""Copies, edits and invents checkpoints, and runs them on stock transformers."""

import contextlib
import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.random_checkpoint import write_vela
from s1rt.runtime.errors import CheckpointError
from tests.support.bundles import VELA

LINEAR, FULL = "linear_attention", "full_attention"
VELA_SHARD = "model-00001-of-00001.safetensors"
INDEX = "model.safetensors.index.json"

_REMEDY = re.compile(
    r"(^|[.:;] )(Check|Correct|Download|Give|Leave|Lower|Name|Run|Save|Take|Use|use|give|s1rt compiles)\b"
)


def copy_of(folder, target):
    return shutil.copytree(folder, target, copy_function=shutil.copyfile)


@contextlib.contextmanager
def edited_json(path):
    content = json.loads(path.read_bytes())
    yield content
    path.write_text(json.dumps(content))


@contextlib.contextmanager
def edited_tensors(path):
    """An index beside the file that names it follows the change."""
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    yield tensors
    save_file(tensors, path)
    if (path.parent / INDEX).exists():
        with edited_json(path.parent / INDEX) as index:
            others = {name: shard for name, shard in index["weight_map"].items() if shard != path.name}
            if others != index["weight_map"]:
                index["weight_map"] = others | dict.fromkeys(tensors, path.name)


def all_tensors(folder):
    return {n: t for path in sorted(folder.glob("*.safetensors")) for n, t in load_file(path).items()}


@contextlib.contextmanager
def refused(*causes):
    """The block must raise a one-line `CheckpointError` that names the causes, and a remedy."""
    with pytest.raises(CheckpointError) as refusal:
        yield
    message = str(refusal.value)
    assert all(str(cause) in message for cause in causes), message
    assert _REMEDY.search(message), f"no remedy in: {message}"
    assert "\n" not in message and len(message) < 1000, message


def random_vela(folder, layer_types, max_length=16384, **backbone):
    """A checkpoint like the tiny one, with other layers and dimensions."""
    config = json.loads((VELA / "config.json").read_bytes())
    config["max_length"] = max_length
    config["backbone_config"] |= {"layer_types": layer_types, "num_hidden_layers": len(layer_types)}
    config["backbone_config"] |= backbone
    write_vela(folder, config)
    return folder


class StockBackbone:
    """A Vela checkpoint in transformers' own whole model, which is not how `freeze` runs it either."""

    def __init__(self, folder):
        from transformers.models.qwen3_5 import Qwen3_5TextConfig, Qwen3_5TextModel

        config = json.loads((folder / "config.json").read_bytes())["backbone_config"]
        self._known = {}
        self.model = Qwen3_5TextModel(Qwen3_5TextConfig(**config)).eval()
        tensors = all_tensors(folder).items()
        self.model.load_state_dict(
            {n.removeprefix("backbone."): t for n, t in tensors if n.startswith("backbone.")}
        )

    def __call__(self, ids, positions=None):
        """[tokens, hidden], for one plain sequence. Each form of the graphs asks for the same ones."""
        key = ids.tobytes(), None if positions is None else positions.tobytes()
        if key not in self._known:
            self._known[key] = self._run(ids, positions)
        return self._known[key]

    @torch.inference_mode()
    def _run(self, ids, positions):
        positions = None if positions is None else torch.tensor(positions)[:, None]
        states = self.model(torch.tensor(ids).long()[None], position_ids=positions, use_cache=False)
        return states.last_hidden_state[0].numpy()
