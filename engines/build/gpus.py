"""The GPUs that engines can be built for."""

from dataclasses import dataclass

from s1rt.runtime.errors import BuildError

RTX_TARGETS = (80, 86, 89, 120, 121)
"""Every compute capability that TensorRT-RTX has, but for SM75, which cannot multiply BF16."""


@dataclass(frozen=True)
class Card:
    name: str
    title: str
    capability: int
    memory_bytes: int


CARDS = {card.name: card for card in [Card("rtx4090", "RTX 4090", 89, 24_564 << 20)]}


def card_named(name: str) -> Card:
    if name not in CARDS:
        raise BuildError(f"s1rt cannot build for the GPU {name!r}. Choose from: {', '.join(CARDS)}.")
    return CARDS[name]
