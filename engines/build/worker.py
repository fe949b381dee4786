"""Runs TensorRT's builder in a child process, as it can crash and does not return the memory that it used.

The parent writes one `BuildJob` a line to the child's stdin, and reads one `_Reply` a line from its stdout.
`multiprocessing` would import the caller's main module again, and so repeat a script that compiles.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING

import msgspec

from s1rt.engines.build.log import Log
from s1rt.runtime.backends.tensorrt.library import Library, library_for
from s1rt.runtime.bundle.manifest import TensorRtFlavour
from s1rt.runtime.errors import BuildError, S1rtError
from s1rt.runtime.files.text import encode_json

if TYPE_CHECKING:
    import tensorrt_rtx as trt

_RETIRE_AFTER_BYTES = 256 << 20
"""A child that has built this much is replaced, which returns its memory. Small engines share one."""
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class ShapeRange:
    smallest: tuple[int, ...]
    usual: tuple[int, ...]
    largest: tuple[int, ...]


@dataclass(frozen=True)
class BuilderOptions:
    flavour: TensorRtFlavour
    targets: tuple[int, ...]
    profiles: tuple[dict[str, ShapeRange], ...]
    """Each by input name."""


@dataclass(frozen=True)
class BuildJob:
    graph_path: bytes
    """As the file system has it. TensorRT would take a string for UTF-8, whatever the locale."""
    engine_path: bytes
    label: str
    """Becomes the engine's name, which stands in its file as plain text."""
    options: BuilderOptions


@dataclass(frozen=True)
class Footprint:
    """The GPU memory of one engine, as the builder reports it."""

    weight_bytes: int
    activation_bytes: tuple[int, ...]
    """By profile."""


@dataclass(frozen=True)
class _Reply:
    footprint: Footprint | None = None
    failure: str = ""


class BuilderProcess:
    """Starts a child when there is something to build. `close` ends it, whatever it is doing."""

    def __init__(self) -> None:
        self._child: _Child | None = None
        self._built_bytes = 0

    def build(self, name: str, job: BuildJob) -> Footprint:
        self._child = self._child or _Child()
        reply = self._child.ask(job)
        if reply.footprint is None:
            self.close()
            raise BuildError(f"Cannot build the engine {name}: {reply.failure}")
        self._built_bytes += Path(os.fsdecode(job.engine_path)).stat().st_size
        if self._built_bytes > _RETIRE_AFTER_BYTES:
            self.close()
        return reply.footprint

    def close(self) -> None:
        if self._child:
            self._child.end()
        self._child, self._built_bytes = None, 0


class _Child:
    def __init__(self) -> None:
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115 (`end` closes it)
        # -P keeps the working folder off the import path; a new session keeps Ctrl-C to the parent.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            start_new_session=True,
            # This variable would be baked into the engine, which may then load only where it is set alike.
            env={name: value for name, value in os.environ.items() if name != "NVIDIA_TF32_OVERRIDE"},
        )

    def ask(self, job: BuildJob) -> _Reply:
        jobs, replies = self._process.stdin, self._process.stdout
        assert jobs and replies
        with contextlib.suppress(BrokenPipeError):
            _send(jobs, job)
        line = replies.readline()
        return msgspec.json.decode(line, type=_Reply) if line.endswith(b"\n") else _Reply(None, self._death())

    def end(self) -> None:
        with contextlib.suppress(BrokenPipeError), self._stderr, self._process:
            self._process.kill()

    def _death(self) -> str:
        status = self._process.wait()
        if status == -signal.SIGKILL:
            return (
                "the builder was killed, most likely for lack of memory. "
                "It needs about 3.3 times a graph's weights in RAM."
            )
        self._stderr.seek(0)
        last_words = self._stderr.read()[-500:].decode(errors="replace").strip()
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return f"the builder crashed ({cause}). {last_words}".strip()


def _send(pipe: IO[bytes], message: BuildJob | _Reply) -> None:
    pipe.write(encode_json(message) + b"\n")
    pipe.flush()


def _serve(parent: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # it died before the line above
        return
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what native code prints must not pass for a reply
    logs: dict[TensorRtFlavour, Log] = {}  # TensorRT keeps using the first logger that it is given
    for line in sys.stdin.buffer:
        job = msgspec.json.decode(line, type=BuildJob)
        try:
            library = library_for(job.options.flavour, BuildError)
            log = logs.setdefault(job.options.flavour, Log(library, "VERBOSE"))
            reply = _Reply(_build(library, log, job))
        except (S1rtError, OSError) as error:
            reply = _Reply(None, str(error))
        _send(replies, reply)


def _build(library: Library, log: Log, job: BuildJob) -> Footprint:
    api = library.api
    builder = api.Builder(log.logger)
    # Where the flag is gone, every network is strongly typed.
    strongly_typed = getattr(api.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
    network = builder.create_network(0 if strongly_typed is None else 1 << int(strongly_typed))
    parser = api.OnnxParser(network, log.logger)
    if not parser.parse_from_file(job.graph_path):
        errors = "; ".join(str(parser.get_error(index)) for index in range(min(parser.num_errors, 3)))
        raise BuildError(f"{library.title} cannot parse its graph: {errors}")
    network.name = job.label
    config = _config(library, log, builder, job.options)
    engine = builder.build_serialized_network(network, config)
    if engine is None:
        raise BuildError(log.explained(f"{library.title} refused its graph"))
    footprint = _read_log("\n".join(log.drain()), len(job.options.profiles))
    try:
        Path(os.fsdecode(job.engine_path)).write_bytes(engine)
    except OSError as error:
        raise BuildError(
            f"the cache cannot take it ({error.strerror}). S1RT_CACHE names its folder."
        ) from error
    return footprint


def _config(library: Library, log: Log, builder: trt.Builder, options: BuilderOptions) -> trt.IBuilderConfig:
    config = builder.create_builder_config()
    config.clear_flag(library.api.BuilderFlag.TF32)  # it would round the FP32 products to 10 bits
    config.max_aux_streams = 0  # concurrent branches could not share their buffers
    if options.flavour == "rtx":  # classic TensorRT builds for the GPU that is present
        _set_targets(library, config, options.targets)
    for ranges in options.profiles:
        profile = builder.create_optimization_profile()
        for name, shapes in ranges.items():
            profile.set_shape(name, shapes.smallest, shapes.usual, shapes.largest)
        if config.add_optimization_profile(profile) < 0:
            raise BuildError(log.explained(f"{library.title} refused its profile"))
    return config


def _set_targets(library: Library, config: trt.IBuilderConfig, targets: tuple[int, ...]) -> None:
    # Otherwise an engine may allocate as it runs, which the logged activation memory leaves out.
    config.set_flag(library.api.BuilderFlag.REQUIRE_USER_ALLOCATION)
    config.num_compute_capabilities = len(targets)
    for index, target in enumerate(targets):
        capability = getattr(library.api.ComputeCapability, f"SM{target}", None)
        if capability is None or not config.set_compute_capability(capability, index):
            raise BuildError(f"{library.title} {library.version} cannot target SM{target}.")


def _read_log(text: str, profiles: int) -> Footprint:
    """Without a GPU an engine cannot be loaded and asked, so the log is the only witness."""
    # The parser drops operator inputs that it does not implement, and this warning is the only sign.
    if unused := re.findall(r"Unused Input: (.+)", text):
        raise BuildError(f"TensorRT ignores the input {unused[0]}, so the engine would not follow its graph.")
    weights = re.findall(r"Total Weights Memory: (\d+)", text)
    activations = re.findall(r"Total Activation Memory: (\d+)", text)
    if not weights or len(activations) != profiles:
        raise BuildError("this version of TensorRT does not report an engine's memory as s1rt expects.")
    return Footprint(int(weights[-1]), tuple(map(int, activations)))


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
