"""Runs compiled kernels on torch tensors: on a GPU through the runtime's launcher, or else interpreted."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from benchmarks.interpreted import interpret_kernel
from s1rt.engines.kernels.compile import KERNEL_TARGETS, CompiledKernel, compile_mixer
from s1rt.engines.kernels.launches import buffers_of
from s1rt.runtime.backends.tensorrt.device import Device
from s1rt.runtime.backends.tensorrt.mixers import CHUNK_TABLE, SEGMENT_TABLE, Mixers, scratch_offsets
from s1rt.runtime.bundle.manifest import Kernel, Mixer
from s1rt.runtime.errors import BackendError
from s1rt.runtime.execution.tables import segment_table_of
from s1rt.scoring.arrays import Array

Work = Callable[[], object]

SM89 = 89
_MULTIPROCESSORS = 128  # of an RTX 4090
_DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32, "i32": torch.int32}
_POISON = 0xFF
"""A byte that makes NaN in every floating type."""


class Runner(ABC):
    """Runs one form of the kernels, such as the cubins of one target."""

    name: str
    device: str

    def tensors(self, mixer: Mixer, inputs: Mapping[str, Array], spare: int = 0) -> dict[str, Tensor]:
        """Put a mixer's inputs on the device, with an output of NaN, and `spare` more tokens and chunks."""
        table = np.pad(inputs[CHUNK_TABLE.name], ((0, spare), (0, 0)))
        tensors = {CHUNK_TABLE.name: torch.tensor(table, dtype=torch.int32)}
        tensors[SEGMENT_TABLE.name] = torch.tensor(segment_table_of(table))
        tensors |= {name: torch.tensor(inputs[name], dtype=torch.float32) for name in mixer.weights}
        buffers = {name: buffer for name, buffer in buffers_of(mixer).items() if not buffer.scratch}
        tokens = len(inputs[next(iter(buffers))])
        for name, buffer in buffers.items():
            poison = torch.iinfo(torch.int32).max if buffer.element == "i32" else torch.nan
            tensors[name] = torch.full((tokens + spare, buffer.size), poison, dtype=_DTYPES[buffer.element])
            if name != "output":
                tensors[name][:tokens] = torch.tensor(inputs[name]).reshape(tokens, -1)
        return {name: tensor.contiguous().to(self.device) for name, tensor in tensors.items()}

    def scratch(self, mixer: Mixer, chunks: int) -> Tensor:
        _, size = scratch_offsets(self.kernels(mixer), chunks)
        return torch.full((max(size, 1),), _POISON, dtype=torch.uint8, device=self.device)

    def prepare(self, mixer: Mixer, tensors: Mapping[str, Tensor], scratch: Tensor) -> Callable[[], Any]:
        """Return a call that launches a mixer's kernels. The caller keeps the tensors alive."""
        addresses = {name: tensor.data_ptr() for name, tensor in tensors.items()}
        launches = self._launches(mixer, addresses, len(tensors[CHUNK_TABLE.name]), scratch.data_ptr())
        return lambda: [launch() for launch in launches]

    @abstractmethod
    def kernels(self, mixer: Mixer) -> Sequence[Kernel]: ...

    @abstractmethod
    def _launches(
        self, mixer: Mixer, addresses: Mapping[str, int], chunks: int, scratch: int
    ) -> Sequence[Work]: ...


class Interpreter(Runner):
    """Runs the source of the SM89 cubins, with their parameters and grids."""

    name, device = "interpreted", "cpu"

    def kernels(self, mixer: Mixer) -> list[Kernel]:
        return [each.kernel for each in compile_mixer(mixer, [SM89])]

    def _launches(self, mixer: Mixer, addresses: Mapping[str, int], chunks: int, scratch: int) -> list[Work]:
        kernels = self.kernels(mixer)
        offsets, _ = scratch_offsets(kernels, chunks)
        pointers = {"": 0, **addresses} | {name: scratch + offset for name, offset in offsets.items()}
        return [
            partial(
                interpret_kernel,
                mixer,
                k,
                k.grid_for(chunks, _MULTIPROCESSORS),
                [pointers[name] for name in k.parameters],
            )
            for k in kernels
        ]


class Card(Runner):
    """Runs a target's cubins or, if that is not the card's own, has the driver compile the target's PTX."""

    device = "cuda"

    def __init__(self, gpu: Device, target: int) -> None:
        self.gpu, self._target = gpu, target
        self.name = f"SM{target} {'cubins' if target == gpu.capability else 'PTX'}"
        self._kernels: dict[Mixer, list[Kernel]] = {}
        self._loaded: dict[Mixer, Mixers] = {}

    def kernels(self, mixer: Mixer) -> list[Kernel]:
        if mixer not in self._kernels:
            own = self._target == self.gpu.capability
            self._kernels[mixer] = [
                replace(
                    each.kernel, target=self.gpu.capability, path=str(_cubin_of(each) if own else each.ptx)
                )
                for each in compile_mixer(mixer, [self._target])
            ]
        return self._kernels[mixer]

    def _launches(self, mixer: Mixer, addresses: Mapping[str, int], chunks: int, scratch: int) -> list[Work]:
        if mixer not in self._loaded:
            self._loaded[mixer] = Mixers(self.gpu, Path(), self.kernels(mixer))
        return [*self._loaded[mixer].launches(mixer.name, addresses, chunks, scratch)]


def _cubin_of(compiled: CompiledKernel) -> Path:
    return next(compiled.cubin.folder.glob("*.cubin"))


def open_runners() -> list[Runner]:
    """Return the card's own cubins, and SM89's PTX if those differ much from it; or else the interpreter."""
    if not torch.cuda.is_available():
        return [Interpreter()]
    gpu = Device()
    torch.cuda.set_device(0)
    torch.cuda.synchronize()  # which makes the GPU current on this thread, for the launcher too
    # With torch on the launcher's stream, their work is in order, and one CUDA graph can hold both.
    torch.cuda.set_stream(torch.cuda.ExternalStream(gpu.stream))  # type: ignore[no-untyped-call]
    targets = [gpu.capability] if gpu.capability in KERNEL_TARGETS else []
    if 90 <= gpu.capability < 120 or (gpu.capability > SM89 and not targets):
        targets.append(SM89)
    if not targets:
        raise BackendError(f"{gpu.name} is SM{gpu.capability}, and the kernels are for {KERNEL_TARGETS}.")
    return [Card(gpu, target) for target in targets]


def kernel_seconds(work: Work, runs: int) -> dict[str, float]:
    """Time each kernel of some warm work on the GPU, which leaves out the host's time between launches."""
    work()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        for _ in range(runs):
            work()
        torch.cuda.synchronize()
    events = [event for event in profiler.key_averages() if event.device_type.name == "CUDA"]
    if not events:
        raise BackendError("PyTorch's profiler saw no kernel. Stop any other profiler that uses the GPU.")
    return {event.key: event.self_device_time_total / 1e6 / runs for event in events}
