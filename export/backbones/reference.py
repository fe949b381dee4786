"""The model that frozen tensors come from: stock transformers, run a few layers at a time.

It shares no model code with the exported graphs, and knows nothing of packing.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from s1rt.runtime.files.text import Json
from s1rt.runtime.plan import GraphCall, Readout


class Tokens(Protocol):
    """One plain sequence."""

    @property
    def token_ids(self) -> Tensor: ...

    @property
    def token_types(self) -> Tensor: ...

    @property
    def positions(self) -> Tensor:
        """[3, tokens]"""


Step = Callable[[Tensor, Tokens], Tensor]
"""Takes one sequence's [tokens, hidden] states through one or more layers."""


class Reference(ABC):
    """With `bf16`, each method gives what the publisher's own runtime would on a GPU."""

    @abstractmethod
    def embed(self, sequences: Sequence[Tokens], bf16: bool) -> Sequence[Tensor]:
        """Return each sequence's states before the first layer."""

    @abstractmethod
    def steps(self, layers: range) -> Iterator[Step]:
        """Yield the steps through these layers, and through the final norm if they are the last."""

    @abstractmethod
    def logits(self, readout: Readout, states: Tensor, bf16: bool) -> Tensor:
        """Return a block's logits, from the final hidden states of its prefix and itself."""

    def encode(self, calls: Sequence[GraphCall]) -> list[tuple[Tensor, Tensor]]:
        """Return each image's features, in FP32 and in BF16."""
        raise NotImplementedError(f"{type(self).__name__} has no vision tower")

    def rotary(self, sequence: Tokens) -> Tensor | None:
        """Return the cosines and sines that follow the embeddings in the input graph's output, if any do."""
        return None

    def between_layers(self, states: Tensor, bf16: bool) -> Tensor:
        """Under autocast, the residual stream stays in FP32."""
        return states


def to_bf16_and_back(value: Tensor) -> Tensor:
    return value.bfloat16().float()


class _Autocast(TorchFunctionMode):
    """What BF16 autocast does, by rounding, since many CPUs have no BF16 arithmetic."""

    _ROUNDED = (
        F.linear,
        F.conv1d,
        F.conv3d,
        F.scaled_dot_product_attention,
        F.multi_head_attention_forward,
        torch.bmm,
    )

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Json | None = None
    ) -> Any:
        if func not in self._ROUNDED:
            return func(*args, **(kwargs or {}))
        narrowed = (
            to_bf16_and_back(a) if isinstance(a, Tensor) and a.is_floating_point() else a for a in args
        )
        result = func(*narrowed, **(kwargs or {}))
        return (
            (to_bf16_and_back(result[0]), *result[1:])
            if isinstance(result, tuple)
            else to_bf16_and_back(result)
        )


def precision(bf16: bool) -> contextlib.AbstractContextManager[object]:
    return _Autocast() if bf16 else contextlib.nullcontext()
