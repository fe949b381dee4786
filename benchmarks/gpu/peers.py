"""The kernels that ours must match in speed, each in its best fair form for a forest of trees.

Moving tokens into the order that a peer wants is done in advance, and so is not timed.
"""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

from s1rt.runtime.bundle.manifest import Mixer
from s1rt.runtime.execution.tables import Segment


@dataclass(frozen=True)
class Peer:
    run: Callable[[], list[Tensor]]
    """The work that is timed."""
    gather: Callable[[list[Tensor]], Tensor]
    """Makes [tokens, heads, value_size] of its results, to compare with ours."""


def fused_attention(mixer: Mixer, tensors: Mapping[str, Tensor], segments: list[Segment]) -> Peer:
    """PyTorch's attention, with a call for each segment. The output's gate is not timed."""
    query, key, value = (
        torch.unflatten(tensors[name], 1, (-1, mixer.key_size)).transpose(0, 1)[
            None
        ]  # [1, heads, tokens, size]
        for name in ("query", "key", "value")
    )

    def path(tensor: Tensor, s: Segment) -> Tensor:
        return torch.cat([tensor[:, :, s.past_start : s.past_stop], tensor[:, :, s.start : s.stop]], 2)

    operands = [(query[:, :, s.start : s.stop], path(key, s), path(value, s)) for s in segments]
    masks = [causal_lower_right(q.shape[2], k.shape[2]) for q, k, _ in operands]

    def run() -> list[Tensor]:
        return [
            F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
            for (q, k, v), mask in zip(operands, masks, strict=True)
        ]

    def gather(outputs: list[Tensor]) -> Tensor:
        mixed = torch.cat(outputs, 2)[0].transpose(0, 1).float()
        return mixed * tensors["gate"].float().sigmoid().view(mixed.shape)

    return Peer(run, gather)


def padded_attention(mixer: Mixer, tensors: Mapping[str, Tensor], segments: list[Segment]) -> Peer:
    """PyTorch's attention on one batch, padded to its longest text. Making a relative bias is timed too."""
    device, longest = tensors["query"].device, max(s.stop - s.start for s in segments)
    starts, stops = torch.tensor([(s.start, s.stop) for s in segments], device=device).T[..., None]
    index = torch.arange(longest, device=device)
    real, offsets = starts + index < stops, index - index[:, None]
    query, key, value = (  # [texts, heads, tokens, size]
        torch.unflatten(tensors[name][(starts + index) * real], 2, (mixer.heads, -1)).transpose(1, 2)
        for name in ("query", "key", "value")
    )
    seen = real[:, None, None] & ((offsets.abs() <= (mixer.window or longest)) | ~real[:, None, :, None])
    middle = slice(mixer.table_length - longest, mixer.table_length + longest)
    table = tensors["position_table"][:, :, middle].bfloat16() if mixer.table_length else None
    columns = (offsets + longest - 1).expand(*query.shape[:3], -1)
    mask = None if seen.all() else seen

    def run() -> list[Tensor]:
        if table is None:
            return [F.scaled_dot_product_attention(query, key, value, mask)]
        bias = (query @ table[0].mT).gather(3, columns) + (key @ table[1].mT).gather(3, columns).mT
        bias = (bias * mixer.key_size**-0.5).masked_fill(~seen, -torch.inf)
        return [F.scaled_dot_product_attention(query, key, value, bias)]

    return Peer(run, lambda outputs: outputs[0].transpose(1, 2)[real].float())


def flash_linear_attention(mixer: Mixer, tensors: Mapping[str, Tensor], segments: list[Segment]) -> Peer:
    """Its convolution, and its chunked delta rule: one call for all prefixes, and one for all blocks."""
    delta_rule = importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    convolve = importlib.import_module("fla.modules.causal_conv1d").causal_conv1d
    qkv, taps, device = tensors["qkv"], tensors["taps"], tensors["qkv"].device

    # Its convolution knows no trees. It is timed on the pass as one sequence, and the rule is fed from this.
    earlier = F.pad(qkv, (0, 0, 1, 0))[tensors["previous"].long()]  # [tokens, width - 1, channels]
    mixed = F.silu((torch.cat([earlier, qkv[:, None]], 1).float() * taps.T).sum(1)).bfloat16()
    keys = mixer.key_heads * mixer.key_size
    query, key, value = torch.split(mixed, [keys, keys, mixer.heads * mixer.value_size], 1)
    by_token = {
        "q": torch.unflatten(query, 1, (mixer.key_heads, -1)),
        "k": torch.unflatten(key, 1, (mixer.key_heads, -1)),
        "v": torch.unflatten(value, 1, (mixer.heads, -1)),
        "g": tensors["log_decay"],
        "beta": tensors["beta"].bfloat16(),
    }

    def tokens_of(own: list[Segment]) -> Tensor:
        return torch.cat([torch.arange(s.start, s.stop, device=device) for s in own])

    def arguments(own: list[Segment]) -> dict[str, object]:
        edges = torch.tensor([0, *accumulate(s.stop - s.start for s in own)], device=device)
        packed = {name: tensor[tokens_of(own)][None] for name, tensor in by_token.items()}
        return {**packed, "cu_seqlens": edges, "use_qk_l2norm_in_kernel": True}

    roots, forks = [s for s in segments if s.is_prefix], [s for s in segments if not s.is_prefix]
    starts = [s.start for s in roots]
    parents = torch.tensor([starts.index(s.past_start) for s in forks], dtype=torch.long, device=device)
    first, second = arguments(roots), arguments(forks) if forks else None

    def run() -> list[Tensor]:
        convolve(qkv[None], taps, activation="silu")
        output, states = delta_rule(**first, output_final_state=bool(forks))
        return [output, delta_rule(**second, initial_state=states[parents])[0]] if second else [output]

    return Peer(run, lambda outputs: torch.cat(outputs, 1)[0].float()[tokens_of(roots + forks).argsort()])
