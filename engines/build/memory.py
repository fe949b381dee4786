"""How much GPU memory a bundle's engines need, and whether a card has it."""

from collections.abc import Mapping
from dataclasses import dataclass

from s1rt.engines.build.gpus import Card, card_named
from s1rt.runtime.backends.tensorrt.buffers import ALIGNMENT, Buffers, aligned, tensor_bytes
from s1rt.runtime.backends.tensorrt.mixers import scratch_bytes
from s1rt.runtime.backends.tensorrt.transfers import USUAL_BYTES
from s1rt.runtime.bundle.manifest import Build, EngineKind, Kernel, Manifest
from s1rt.runtime.bundle.shapes import CHUNK, axis_limits, shape_at
from s1rt.runtime.errors import BuildError

RESERVE_BYTES = 3 << 29
"""An allowance, not a measurement: for the driver, the contexts and the kernels' code."""


@dataclass(frozen=True)
class MemoryBudget:
    """The memory of a build. While engines are still to come, it is the least that they will need."""

    manifest: Manifest
    weight_bytes: int
    activation_bytes: Mapping[int, int]
    """By each profile's tokens: the most that any one engine needs."""
    kind: EngineKind = "staged"
    kernels: tuple[Kernel, ...] = ()

    @property
    def max_tokens(self) -> int:
        return max(self.activation_bytes)

    def device_bytes(self, tokens: int) -> int:
        """Add up what the backend allocates at load, for passes of up to `tokens` tokens."""
        order, limits = self.manifest.running_order(self.kind), axis_limits(self.manifest, tokens)
        mixers = [graph.variants["bf16"] for graph in order if graph.mixer]
        mixer_bytes = sum(self.manifest.files[name].size for mixer in mixers for name in mixer.weights)
        scratch = max(ALIGNMENT, self._activations(tokens), scratch_bytes(self.kernels, limits["chunks"]))
        pixels = [spec for g in order if g.role == "encoder" for spec in g.variants["bf16"].inputs]
        transfers = 2 * USUAL_BYTES + sum(tensor_bytes(spec, shape_at(spec, limits)) for spec in pixels)
        return (
            self.weight_bytes + mixer_bytes + Buffers.plan(order, limits).size + aligned(scratch) + transfers
        )

    def require_fit(self, card: Card) -> None:
        room = max(0, card.memory_bytes - RESERVE_BYTES)
        if (needed := self.device_bytes(self.max_tokens)) <= room:
            return
        step = 1024 if self.device_bytes(min(1024, self.max_tokens)) <= room else CHUNK
        fitting = [n for n in range(step, self.max_tokens, step) if self.device_bytes(n) <= room]
        if not fitting:
            remedy = "No --max-tokens would fit: use a smaller model, or a larger --gpu."
        elif fitting[-1] >= min(self.activation_bytes):
            remedy = f"--max-tokens {fitting[-1]} would fit."
        else:
            remedy = f"Try --max-tokens {fitting[-1]} or less."
        raise BuildError(
            f"At {self.max_tokens} tokens the engines need at least {needed / 1e9:.1f} GB "
            f"({self.weight_bytes / 1e9:.1f} GB of it weights), and the {card.title} has room for "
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
    card = card_named(build.gpu, build.flavour)
    return (
        f"weights {_amount(weights)}; activations {activations}; "
        f"{_amount(build.device_bytes)} in all, of the {card.title}'s {_amount(card.memory_bytes)}"
    )


def _amount(size: int) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e8 else f"{size / 1e6:.1f} MB"
