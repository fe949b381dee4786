"""The backbone again, cut at its mixers, for engines that leave the mixers to kernels of ours.

    input ─▶ split0 ─▶ mixer0 ─▶ split1 ─▶ mixer1 ─▶ ... ─▶ splitN ─▶ heads

A split graph finishes one layer and starts the next, and treats each token alone. The residual stream, the
decay, β and the first layer's projection cross in FP32, and all else in BF16.
"""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from s1rt.export.backbones.contract import Place, TraceableMixer
from s1rt.export.backbones.qwen35.config import BackboneConfig
from s1rt.export.backbones.qwen35.model import Layer, RmsNorm, mixer_of
from s1rt.export.tracing import ops
from s1rt.export.tracing.ops import Traceable, bfloats, floats, ints, kept
from s1rt.runtime.bundle.manifest import Mixer, TensorSpec


class Split(Traceable):
    """From one layer's mixer to the next one's. `config` has those layers; the ends have only one."""

    def __init__(self, config: BackboneConfig, place: Place) -> None:
        super().__init__(config, place)
        self.widths = [config.hidden_size, config.rotary_size // 2, config.rotary_size // 2]
        self.layers = nn.ModuleList(Layer(config, kind, place == "first") for kind in config.layer_types)
        self.place = place
        before, after = config.layer_types[0], config.layer_types[-1]
        self.inputs = ()
        self.outputs = (floats("output", "reads" if place == "last" else "tokens", config.hidden_size),)
        if place != "first":
            mixer = mixer_of(config, before, False)
            self.inputs += (floats("hidden", "tokens", config.hidden_size), _mixed("mixed", mixer))
            self.inputs += (_z("mixed_z", mixer),) if before == "linear_attention" else ()
        if place == "last":
            self.norm = RmsNorm(config.hidden_size, config.rms_norm_eps)
            self.inputs += (ints("read_rows", "reads"),)
            return
        if place == "first" or after == "full_attention":
            self.inputs += (floats("embedded", "tokens", sum(self.widths)),)  # the input graph's output
        mixer = mixer_of(config, after, place == "first")
        self.outputs += _mixer_inputs(mixer) + ((_z("z", mixer),) if after == "linear_attention" else ())

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip((spec.name for spec in self.inputs), inputs, strict=True))
        before, after = cast(Layer, self.layers[0]), cast(Layer, self.layers[-1])
        if "embedded" in given:
            x, cos, sin = torch.split(given["embedded"], self.widths, -1)
        if self.place != "first":
            rows = given.get("read_rows")
            mixed = kept(given["mixed"], rows)
            if before.kind == "full_attention":
                projected = before.self_attn.project_out(mixed)
            else:
                projected = before.linear_attn.project_out(mixed, kept(given["mixed_z"], rows))
            x = before.finish(kept(given["hidden"], rows), projected)
        if self.place == "last":
            return (self.norm.forward(x),)

        h = after.input_layernorm(x)
        if after.kind == "full_attention":
            return x, *after.self_attn.project_in(h, cos, sin)
        delta = after.linear_attn
        qkv = F.linear(h, delta.in_proj_qkv.weight) if delta.first else delta.in_proj_qkv(h)
        return x, qkv, *delta.decay_and_beta(h), delta.in_proj_z(h)


class MixerModule(TraceableMixer):
    def __init__(self, mixer: Mixer) -> None:
        super().__init__(mixer)
        self.mixer = mixer
        self.inputs, self.outputs = _mixer_inputs(mixer), (_mixed("output", mixer),)
        if mixer.kind == "delta_rule":
            self.taps = nn.Parameter(torch.empty(_channels(mixer), 1, mixer.conv_width))
            self.stored_as = "linear_attn.conv1d.weight"

    def forward(self, *inputs: Tensor) -> Tensor:
        if self.mixer.kind == "attention":
            query, key, value, gate = inputs
            return ops.tree_attention(query, key, value) * gate.sigmoid()
        qkv, log_decay, beta = inputs
        return ops.delta_rule(qkv, self.taps, log_decay, beta, self.mixer)


def _mixer_inputs(mixer: Mixer) -> tuple[TensorSpec, ...]:
    if mixer.kind == "attention":
        heads = {"query": mixer.heads, "key": mixer.key_heads, "value": mixer.key_heads, "gate": mixer.heads}
        return tuple(bfloats(name, "tokens", count, mixer.key_size) for name, count in heads.items())
    qkv = (floats if mixer.fp32_input else bfloats)("qkv", "tokens", _channels(mixer))
    return qkv, floats("log_decay", "tokens", mixer.heads), floats("beta", "tokens", mixer.heads)


def _channels(mixer: Mixer) -> int:
    return 2 * mixer.key_heads * mixer.key_size + mixer.heads * mixer.value_size


def _mixed(name: str, mixer: Mixer) -> TensorSpec:
    return bfloats(name, "tokens", mixer.heads, mixer.value_size)


def _z(name: str, mixer: Mixer) -> TensorSpec:
    """What gates the delta rule's normed output. It passes from one split graph straight to the next."""
    return bfloats(name, "tokens", mixer.heads * mixer.value_size)
