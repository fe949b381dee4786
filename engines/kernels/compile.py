"""Compiles a model's mixers to cubins ahead of time, with no GPU, and keeps them in the cache."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import s1rt.engines.kernels
from s1rt.engines.kernels.launches import KERNELS, Interface, Launch, Resources, buffers_of, launches_of
from s1rt.runtime.bundle.manifest import Kernel, Mixer
from s1rt.runtime.bundle.shapes import CHUNK
from s1rt.runtime.errors import BuildError, S1rtError
from s1rt.runtime.execution.tables import ChunkColumn, SegmentColumn
from s1rt.runtime.files.text import read_json, write_json
from s1rt.runtime.progress import Timeline
from s1rt.store.cache import CacheEntry, cached, source_digest

SHARED_MEMORY: Mapping[int, int] = {
    target: kib * 1024 for target, kib in {80: 163, 86: 99, 89: 99, 90: 227, 120: 99, 121: 99}.items()
}
"""The bytes that one program may have, by compute capability."""
KERNEL_TARGETS = tuple(SHARED_MEMORY)

__all__ = ["KERNELS", "KERNEL_TARGETS", "SHARED_MEMORY", "CompiledKernel", "compile_kernels", "compile_mixer"]

_log = logging.getLogger("s1rt")
_PTX, _CUBIN, _INTERFACE, _USAGE = "kernel.ptx", "kernel.cubin", "interface.json", "usage.json"


@dataclass(frozen=True)
class CompiledKernel:
    kernel: Kernel
    usage: Resources
    cubin: CacheEntry
    ptx: Path
    """What the cubin was made from. A driver can compile it for a newer card, unless it is SM90's."""


def compile_kernels(
    mixers: Iterable[Mixer], targets: Sequence[int] = KERNEL_TARGETS, timeline: Timeline | None = None
) -> tuple[tuple[Kernel, ...], dict[str, tuple[CacheEntry, str]]]:
    """Compile the mixers' kernels. Return their records, and where each path in a bundle is cached."""
    timeline = timeline or Timeline()
    compiled: list[CompiledKernel] = []
    for mixer in dict.fromkeys(mixers):
        with timeline.activity(f"compile {mixer.name} kernels") as activity:
            own = compile_mixer(mixer, targets)
            activity.cached = all(each.cubin.cached for each in own)
            activity.note = ", ".join(f"SM{target}" for target in targets)
        if spilling := [each for each in own if each.usage.spilled_bytes]:
            _log.warning(
                "At this model's head sizes, the %s kernels spill up to %d bytes of registers on %s. "
                "They give the same answers, but run slower.",
                mixer.name,
                max(each.usage.spilled_bytes for each in spilling),
                ", ".join(dict.fromkeys(f"SM{each.kernel.target}" for each in spilling)),
            )
        compiled += own
    return tuple(each.kernel for each in compiled), {e.kernel.path: (e.cubin, _CUBIN) for e in compiled}


def compile_mixer(mixer: Mixer, targets: Sequence[int]) -> list[CompiledKernel]:
    """Compile one mixer's launches, in their order, for each target in turn."""
    if unknown := [target for target in targets if target not in KERNEL_TARGETS]:
        raise BuildError(f"The kernels have no target SM{unknown[0]}. They compile for {KERNEL_TARGETS}.")
    launches = launches_of(mixer)
    # Each ptxas is a process, which runs while Triton generates the next PTX.
    with ThreadPoolExecutor(min(os.cpu_count() or 1, len(KERNEL_TARGETS))) as pool:
        bases = {target: _ptx_target(mixer, target) for target in targets}
        jobs = {}
        for launch in launches:
            generated = {base: _ptx(launch, base) for base in dict.fromkeys(bases.values())}
            for target in targets:
                jobs[target, launch] = pool.submit(_cubin, mixer, launch, target, generated[bases[target]])
        return [jobs[target, launch].result() for target in targets for launch in launches]


def _ptx_target(mixer: Mixer, target: int) -> int:
    """Return the target whose PTX serves, since Triton takes several times as long as ptxas.

    SM80's PTX is valid for every later card. Only SM90 has other instructions for BF16 products, and they
    are worth a second compilation only for wide heads.
    """
    return 90 if target == 90 and mixer.key_size > 64 else 80


def _ptx(launch: Launch, target: int) -> CacheEntry:
    def make(folder: Path) -> None:
        from s1rt.engines.kernels.toolchain import generate_ptx

        text, interface = generate_ptx(launch, target)
        (folder / _PTX).write_text(text, encoding="utf-8")
        write_json(folder / _INTERFACE, interface)

    return cached(KERNELS, (_code_key(), launch, target), make)


def _cubin(mixer: Mixer, launch: Launch, target: int, ptx: CacheEntry) -> CompiledKernel:
    def make(folder: Path) -> None:
        from s1rt.engines.kernels.toolchain import assemble

        write_json(folder / _USAGE, assemble(ptx.folder / _PTX, target, folder / _CUBIN))

    interface = read_json(ptx.folder / _INTERFACE, Interface)
    if interface.shared_bytes > SHARED_MEMORY[target]:
        raise BuildError(
            f"With heads of {mixer.key_size} and {mixer.value_size} channels, the {mixer.name} kernel "
            f"{launch.label} needs {interface.shared_bytes:,} bytes of shared memory, but SM{target} has "
            f"{SHARED_MEMORY[target]:,}. Use --engines staged."
        )
    cubin = cached(KERNELS, (_code_key(), ptx.files[_PTX], target), make)
    kernel = Kernel(
        mixer=mixer.name,
        name=interface.symbol,
        target=target,
        path=launch.path(mixer, target),
        grid=launch.grid,
        threads=interface.threads,
        shared_bytes=interface.shared_bytes,
        parameters=interface.parameters,
        scratch={
            name: buffer.bytes
            for name, buffer in buffers_of(mixer).items()
            if buffer.scratch and name in interface.parameters
        },
        persistent=launch.persistent,
    )
    return CompiledKernel(kernel, read_json(cubin.folder / _USAGE, Resources), cubin, ptx.folder / _PTX)


def _code_key() -> object:
    try:
        version = metadata.version("triton")
    except metadata.PackageNotFoundError as error:
        raise S1rtError(
            "Split engines need Triton, which runs on Linux. "
            "Install s1rt with its [build] extra, or use --engines staged."
        ) from error
    columns = {column.name: column.value for column in (*ChunkColumn, *SegmentColumn)}
    return version, source_digest(s1rt.engines.kernels), CHUNK, columns
