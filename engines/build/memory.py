"""How much GPU memory a bundle's engines need, and whether a card has it."""

from collections.abc import Mapping
from dataclasses import dataclass

from s1rt.engines.build.gpus import Card, card_named
from s1rt.runtime.backends.tensorrt.buffers import Buffers
from s1rt.runtime.bundle.manifest import Build, Manifest
from s1rt.runtime.bundle.shapes import CHUNK, axis_limits
from s1rt.runtime.errors import BuildError

RESERVE_BYTES = 1 << 30
"""An allowance, not a measurement: for the driver, the CUDA context, kernels, inputs and logits."""


@dataclass(frozen=True)
class MemoryBudget:
    """The memory of a build. While engines are still to come, it is the least that they will need."""

    manifest: Manifest
    weight_bytes: int
    activation_bytes: Mapping[int, int]
    """By each profile's tokens: the most that any one engine needs."""

    @property
    def max_tokens(self) -> int:
        return max(self.activation_bytes)

    def device_bytes(self, tokens: int) -> int:
        """Weights, activations and buffers, for passes of up to `tokens` tokens."""
        buffers = Buffers.plan(self.manifest.graphs, axis_limits(self.manifest, tokens))
        return self.weight_bytes + self._activations(tokens) + buffers.size

    def require_fit(self, card: Card) -> None:
        room = card.memory_bytes - RESERVE_BYTES
        if (needed := self.device_bytes(self.max_tokens)) <= room:
            return
        step = 1024 if self.device_bytes(min(1024, self.max_tokens)) <= room else CHUNK
        fitting = [n for n in range(step, self.max_tokens, step) if self.device_bytes(n) <= room]
        if not fitting:
            remedy = "No --max-tokens would fit: use a smaller model."
        elif fitting[-1] >= min(self.activation_bytes):
            remedy = f"--max-tokens {fitting[-1]} would fit."
        else:
            remedy = f"Try --max-tokens {fitting[-1]} or less."
        raise BuildError(
            f"At {self.max_tokens} tokens the engines need at least {needed / 1e9:.1f} GB "
            f"({self.weight_bytes / 1e9:.1f} GB of it weights), and an {card.title} has room for "
            f"{room / 1e9:.1f} GB. {remedy}"
        )

    def _activations(self, tokens: int) -> int:
        """Activations grow at least linearly, so a line between two profiles never lies below them.

        Below the shortest profile there is only the origin to draw it to, which makes it a guess.
        """
        known = {0: 0, **self.activation_bytes}
        low, high = max(n for n in known if n < tokens), min(n for n in known if n >= tokens)
        return known[low] + (known[high] - known[low]) * (tokens - low) // (high - low)


def memory_summary(build: Build) -> str:
    weights = sum(engine.weight_bytes for engine in build.engines.values())
    activations = ", ".join(
        f"{_amount(p.activation_bytes)} at {p.limits['tokens']:,} tokens" for p in build.profiles
    )
    card = card_named(build.gpu)
    return (
        f"weights {_amount(weights)}; activations {activations}; "
        f"{_amount(build.device_bytes)} in all, of an {card.title}'s {_amount(card.memory_bytes)}"
    )


def _amount(size: int) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e8 else f"{size / 1e6:.1f} MB"
