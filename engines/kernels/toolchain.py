"""Drives Triton and its ptxas, with no GPU. `compile.py` imports this only when its cache misses."""

import re
import subprocess
import tempfile
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas, sm_arch_from_capability
from triton.compiler import ASTSource

from s1rt.engines.kernels.launches import TRITON_LOCK, Interface, Launch, Resources
from s1rt.runtime.errors import BuildError

_WARP = 32


def generate_ptx(launch: Launch, target: int) -> tuple[str, Interface]:
    """Compile a launch's Triton source to PTX."""
    function, pointers = launch.source(), dict(launch.pointers)
    signature = {
        name: f"*{pointers[name]}" if name in pointers else "constexpr" for name in function.arg_names
    }
    aligned = {(function.arg_names.index(name),): [["tt.divisibility", 16]] for name in pointers}
    options = {
        "num_warps": launch.warps,
        "num_stages": launch.stages,
        "enable_fp_fusion": True,
        "sanitize_overflow": False,  # its checks are dropped outside debugging, but take time to generate
    }
    knobs = triton.knobs
    with TRITON_LOCK, tempfile.TemporaryDirectory() as folder, knobs.cache.scope(), knobs.compilation.scope():
        knobs.cache.dir = folder  # by default it is in the home folder, which a container may lack
        knobs.compilation.disable_line_info = True  # it would put this machine's paths into a bundle
        source = ASTSource(function, signature, dict(launch.constants), aligned)
        compiled = triton.compile(source, GPUTarget("cuda", target, _WARP), options)
        text, metadata = compiled.asm["ptx"], compiled.metadata
    if metadata.global_scratch_size or metadata.profile_scratch_size:
        raise BuildError(
            f"Triton {triton.__version__} gave the kernel {launch.label} scratch memory, which s1rt "
            "does not provide. Unset any TRITON_* variables, or install another version of Triton."
        )
    count = text.partition(".entry")[2].partition(")")[0].count(".param")
    names = tuple(name for name in function.arg_names if name in pointers)
    parameters = names + ("",) * (count - len(names))
    return text, Interface(metadata.name, metadata.num_warps * _WARP, metadata.shared, parameters)


def assemble(ptx: Path, target: int, cubin: Path) -> Resources:
    """Write the cubin for a target."""
    # Triton 3.9 passes the same allocator level, to avoid a fault in ptxas 13.
    options = ["-v", "--regAllocOptLevel=2", f"--gpu-name={sm_arch_from_capability(target)}"]
    run = subprocess.run([_ptxas(ptx, target), *options, ptx, "-o", cubin], capture_output=True, text=True)
    usage = re.search(r"(\d+) bytes spill stores.*?Used (\d+) registers", run.stderr, re.DOTALL)
    if run.returncode or not usage:
        raise BuildError(f"ptxas could not compile a kernel for SM{target}: {run.stderr.strip()}")
    return Resources(registers=int(usage[2]), spilled_bytes=int(usage[1]))


def _ptxas(ptx: Path, target: int) -> str:
    """Return the path of one of Triton's two assemblers.

    On SM80's PTX, version 13.4 spills where 12.9 does not, so the older serves if it knows every target.
    """
    older = get_ptxas(80)
    portable = ".target sm_80" in ptx.read_text(encoding="utf-8")
    knows_all = tuple(map(int, older.version.split("."))) >= (12, 9)
    return str((older if portable and knows_all else get_ptxas(target)).path)
