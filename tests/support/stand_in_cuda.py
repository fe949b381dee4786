"""The state of the stand-in GPU: its memory, its streams, and all that a test may set, read and break.

"Device" addresses cannot be dereferenced. Queued work runs only at a synchronise, and fresh memory is
poisoned, so code that reads too early or relies on zeros gets NaN and wild indices.
"""

import contextlib
import math
import threading
from collections import Counter
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

POISON = 0x7FFF7FFF  # NaN as float32 and as BF16, and a huge int32
STICKY = {700, 702, 710, 719}
DTYPES = {"float32": np.float32, "int32": np.int32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


class Violation(BaseException):
    """A rule was broken that a real GPU punishes with wrong numbers, if at all. No handler may swallow it."""


@dataclass
class Counts:
    allocations: int = 0
    uploads: int = 0
    downloads: int = 0
    synchronises: int = 0
    enqueues: int = 0
    """Of engines, kernels and whole CUDA graphs."""


@dataclass
class Stream:
    device: int
    queued: list = field(default_factory=list)
    captured: list | None = None
    """The work recorded so far, during a capture."""
    invalidated: bool = False
    thread: int | None = None
    """The one that has queued work or begun a capture, until it is done."""
    computing: bool = False


class Gpu:
    def __init__(self):
        self.name, self.capability = "Stand-in RTX 4090", (8, 9)
        self.driver, self.count, self.memory_bytes = 13_010, 1, 24_564 << 20
        self.multiprocessors = 128
        self.capabilities = {}
        """Those of any devices that differ from `capability`, by ordinal."""
        self.zero_outputs = False
        """Engines run without complaint and put out zeros, as one did on an unsupported card."""
        self.computes = True
        """If not, every call is checked, but engines and kernels write only zeros."""
        self.rounds = False
        """Whether BF16 tensors lose their low bits. By default the next reader gets them back."""
        self.interprets = False
        """Whether a kernel runs its own source, in Triton's interpreter. That is slow, and it rounds."""
        self.refuses_capture = False
        self.on_call = lambda function: None
        """Runs at the start of each call, on its thread, and may hold it up."""
        self.counts = Counts()
        self.calls = Counter()
        """Every call into CUDA and TensorRT since `reset_counts`, by name."""
        self.launches = []
        """The graph, profile and {tensor: (address, shape)} of every engine that was enqueued or replayed."""
        self.kernel_launches = []
        """The symbol, grid and pointers of every kernel that was."""
        self.compilations = 0
        """Contexts whose kernels the JIT cache did not hold."""
        self.error = 0
        """The sticky error, once there is one."""
        self.violations = []
        self.blocks, self.pinned, self.streams, self.graphs, self.modules = {}, {}, {}, {}, {}
        self.contexts = set()
        """A serial number for each living execution context."""
        self._ever, self._failures, self._faults, self._shadows = Counter(), {}, {}, {}
        self._next_address = 0x7000_0000_0000_0000
        self._counting, self._thread = threading.Lock(), threading.local()

    def fail(self, function, *, on_call=1, code=700):
        """Make the n-th call from now of a CUDA function or a TensorRT method fail."""
        self._failures[function, self._ever[function] + on_call] = code

    def plant(self, name, *, inputs=None, outputs=None):
        """Plant a fault in the engine of a graph, or in the kernels of a `Mixer.name`. No fault removes it.

        Each function changes in place a dict of arrays by name: what is about to be read, or was computed.
        """
        self._faults[name] = inputs, outputs

    def reset_counts(self):
        self.counts, self.calls = Counts(), Counter()

    @property
    def allocated_bytes(self):
        return sum(block.size for block in list(self.blocks.values()))

    @property
    def current(self):
        """The calling thread's stack of devices."""
        return vars(self._thread).setdefault("devices", [])

    @property
    def device(self):
        return self.current[-1] if self.current else None

    def capability_of(self, device):
        return self.capabilities.get(device, self.capability)

    @property
    def target(self):
        major, minor = self.capability_of(self.device)
        return 10 * major + minor

    def require(self, condition, rule):
        if not condition:
            self.violations.append(rule)
            raise Violation(rule)

    def own_streams(self):
        """Those that the calling thread is using."""
        return [stream for stream in list(self.streams.values()) if stream.thread == threading.get_ident()]

    def require_no_capture(self, function):
        self.require(all(s.captured is None for s in self.own_streams()), f"{function} during a capture")

    @contextlib.contextmanager
    def call(self, function, *, needs_device=True):
        """Guards and counts every call, and yields the error code that it must fail with, or 0."""
        self.require(
            self.current or not needs_device or self.error, f"{function} came with no device current"
        )
        self.on_call(function)
        with self._counting:
            self._ever[function] += 1
            self.calls[function] += 1
            code = self._failures.pop((function, self._ever[function]), 0)
        if code in STICKY:
            self.error = code
        yield self.error or code

    def allocate(self, size):
        with self._counting:
            address = self._next_address
            self._next_address += (size // 512 + 2) * 512  # never reused, so a stale address is caught
        self.blocks[address] = poisoned(size)
        return address

    def memory(self, address, size, blocks=None):
        """The bytes at an address, which must lie inside one live allocation."""
        for start, block in list((self.blocks if blocks is None else blocks).items()):
            if start <= address and address + size <= start + block.size:
                return block[address - start : address - start + size]
        kind = "device" if blocks is None else "pinned"
        return self.require(False, f"{size} bytes at {address:#x} are not inside a {kind} allocation")

    def tensor(self, address, dtype, shape):
        size = math.prod(shape) * np.dtype(DTYPES[dtype]).itemsize
        return self.memory(address, size).view(DTYPES[dtype]).reshape(shape)

    def compute(self, name, function, inputs, outputs):
        """Run `function` from one dict of tensors in GPU memory into another, with any planted fault."""
        before, after = self._faults.get(name, (None, None))
        feed = {key: self._read(tensor) for key, tensor in inputs.items()}
        if before:
            before(feed)
        results = function(feed)
        if after:
            after(results)
        for key, tensor in outputs.items():
            tensor[...] = values = np.reshape(results[key], tensor.shape)
            if tensor.dtype == ml_dtypes.bfloat16:
                self._shadows[tensor.ctypes.data] = tensor.view(np.uint16).ravel().copy(), values.ravel()

    def stream(self, handle):
        self.require(int(handle) in self.streams, "the default stream was used, or a destroyed one")
        self.require(self.streams[int(handle)].device == self.device, "the stream is another device's")
        stream = self.streams[int(handle)]
        self.require(
            stream.thread in (None, threading.get_ident()), "a stream was used by two threads at once"
        )
        return stream

    def queue(self, handle, work, *, log=None):
        """Add work to a stream, or to its capture. `log` is called each time that it is really queued."""
        stream = self.stream(handle)
        stream.thread = threading.get_ident()
        if stream.captured is not None:
            stream.captured.append((work, log))
            return
        stream.queued.append(work)
        if log:
            others = (each for each in list(self.streams.values()) if each is not stream)
            self.require(not any(each.computing for each in others), "two models computed at once")
            stream.computing = True
            log()

    def leaks(self):
        held = {
            "device blocks": self.blocks,
            "pinned blocks": self.pinned,
            "streams": self.streams,
            "CUDA graphs": self.graphs,
            "modules": self.modules,
        }
        return [f"{len(items)} {kind} leaked" for kind, items in held.items() if items]

    def _read(self, tensor):
        """Copy a tensor. A BF16 value that is still as it was written gets its FP32 shadow's precision."""
        if tensor.dtype != ml_dtypes.bfloat16:
            return tensor.copy()
        values = tensor.astype(np.float32).ravel()
        if not self.rounds and (shadow := self._shadows.get(tensor.ctypes.data)):
            bits, exact = (part[: values.size] for part in shadow)
            np.copyto(values[: bits.size], exact, where=tensor.view(np.uint16).ravel()[: bits.size] == bits)
        return values.reshape(tensor.shape)


def poisoned(size):
    return np.full(-(-size // 4), POISON, np.uint32).view(np.uint8)[:size]


def scribble(memory):
    """Spoil the start of some scratch memory, as any user of it may."""
    memory[: 1 << 16] = poisoned(min(memory.size, 1 << 16))
