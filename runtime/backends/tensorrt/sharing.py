"""What the models on one GPU have in common: the memory that a pass works in, which they use in turn."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass

from s1rt.runtime.backends.tensorrt.device import Device
from s1rt.runtime.bundle.manifest import Build
from s1rt.runtime.errors import UnavailableError


@dataclass(eq=False)
class _Block:
    address: int
    size: int
    users: int = 0


class SharedGpu:
    """Nothing in a block outlives its pass, so each model after the first adds only its weights and contexts.

    A block cannot grow, because contexts and CUDA graphs hold its address. A model that needs more than any
    block has gets a new one, so the model with the largest `working_bytes` should be loaded first.
    """

    def __init__(self) -> None:
        self.turn = threading.RLock()
        """Held from a pass's upload until the GPU has finished it."""
        self._blocks: list[_Block] = []

    def require_room(self, device: Device, build: Build, context_bytes: int) -> None:
        """Refuse a model that cannot fit, before it takes the memory that the loaded ones still use."""
        with self.turn:
            shared = min(working_bytes(build), max((block.size for block in self._blocks), default=0))
            needed, free = build.device_bytes + context_bytes - shared, device.free_bytes()
        if needed > free:
            beside = " beside the models that are loaded" if shared else ""
            raise UnavailableError(
                f"{device.name} has {free / 1e9:.2f} GB free, but the engines need {needed / 1e9:.2f} GB"
                f"{beside}. Stop other programs that use the GPU, or build with a smaller --max-tokens."
            )

    @contextlib.contextmanager
    def block(self, device: Device, size: int, purpose: str) -> Iterator[int]:
        """Yield the address of at least `size` bytes. The device of their last user frees them."""
        with self.turn:
            fitting = (block for block in self._blocks if block.size >= size)
            if (block := min(fitting, key=lambda block: block.size, default=None)) is None:
                self._blocks.append(block := _Block(device.allocate(size, purpose), size))
                device.disown(block.address)
            block.users += 1
        try:
            yield block.address
        finally:
            with self.turn:
                block.users -= 1
                if not block.users:
                    self._blocks.remove(block)
                    device.adopt(block.address)


_GPUS: dict[int, SharedGpu] = {}


def shared_gpu(ordinal: int) -> SharedGpu:
    return _GPUS.setdefault(ordinal, SharedGpu())


def working_bytes(build: Build) -> int:
    """The GPU memory that a build needs besides its engines' weights."""
    return build.device_bytes - sum(engine.weight_bytes for engine in build.engines.values())
