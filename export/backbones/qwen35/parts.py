"""Cuts Qwen3.5's text backbone into graphs."""

from dataclasses import dataclass

from s1rt.export.backbones.contract import Place, matrix_weights, unbound_graphs
from s1rt.export.backbones.qwen35.config import BackboneConfig
from s1rt.export.backbones.qwen35.model import Input, Stage, mixer_of
from s1rt.export.backbones.qwen35.split import MixerModule, Split
from s1rt.export.checkpoint.graphs import UnboundGraph
from s1rt.export.checkpoint.locate import Location
from s1rt.export.checkpoint.tokenizer import require_embeddings
from s1rt.runtime.bundle.manifest import Backbone
from s1rt.runtime.errors import CheckpointError
from s1rt.runtime.files.text import as_utf8
from s1rt.runtime.tokenizer import read_tokenizer


@dataclass(frozen=True)
class Qwen35:
    """The `TraceableBackbone` of the decoder families."""

    config: BackboneConfig
    max_tokens: int
    image_token_id: int | None = None

    def stages(self) -> dict[str, range]:
        return self.config.stages()

    def input(self) -> Input:
        return Input(self.config)

    def stage(self, layers: range) -> Stage:
        last = layers.stop == self.config.num_hidden_layers
        return Stage(self.config.cut_to(layers), first=layers.start == 0, last=last)

    def split(self, layers: range, place: Place) -> Split:
        return Split(self.config.cut_to(layers), place)

    def mixer(self, layer: int) -> MixerModule:
        return MixerModule(mixer_of(self.config, self.config.layer_types[layer], first=layer == 0))

    def record(self) -> Backbone:
        config = self.config
        return Backbone(
            config.hidden_size,
            config.vocab_size,
            self.max_tokens,
            config.linear_conv_kernel_dim,
            matrix_weights(self),
            self.image_token_id,
        )


def backbone_graphs(config: BackboneConfig, prefix: str) -> list[UnboundGraph]:
    """Make the input graph and the stages, which do not depend on the context length."""
    return unbound_graphs(Qwen35(config, max_tokens=0), prefix)


def tokenizer_file(location: Location, config: BackboneConfig) -> bytes:
    path = location.file("tokenizer.json")
    if not path.exists():
        raise CheckpointError(
            f"{path} is missing. Save the tokenizer beside the model, with its own save_pretrained."
        )
    require_embeddings(read_tokenizer(path, CheckpointError), config.vocab_size, str(path))
    return as_utf8(path, CheckpointError)
