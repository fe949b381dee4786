import os
import subprocess
import sys

import pytest

from s1rt.engines.kernels import compile as compiler
from s1rt.engines.kernels import toolchain
from s1rt.engines.kernels.compile import KERNEL_TARGETS, compile_kernels, compile_mixer
from s1rt.engines.kernels.launches import buffers_of, launches_of, require_32_bit_indices
from s1rt.runtime.errors import BuildError
from tests.engines.kernels.mixers import PUBLISHED, TINY_ATTENTION

pytestmark = pytest.mark.slow


def test_each_target_gets_a_cubin_and_a_record():
    kernels, files = compile_kernels([TINY_ATTENTION, TINY_ATTENTION])
    assert [kernel.target for kernel in kernels] == [80, 86, 89, 90, 120, 121]
    cubins = [(entry.folder / name).read_bytes() for entry, name in files.values()]
    assert len(set(cubins)) == len(kernels)
    for kernel, path, cubin in zip(kernels, files, cubins, strict=True):
        assert kernel.path == path == f"kernels/attention.attend.sm{kernel.target}.cubin"
        assert kernel.parameters == ("query", "key", "value", "gate", "chunk_table", "output", "", "")
        assert cubin.startswith(b"\x7fELF") and f".text.{kernel.name}\0".encode() in cubin
        assert kernel.target in cubin[48:50]  # the ELF flags; which byte depends on the version of ptxas
        assert b"attention.py" not in cubin


def test_a_cache_hit_does_not_import_triton():
    compile_kernels([TINY_ATTENTION], [89])
    script = f"""if True:
        import sys
        from s1rt.engines.kernels.compile import Mixer, Timeline, compile_kernels
        timeline = Timeline()
        compile_kernels([{TINY_ATTENTION!r}], [89], timeline)
        assert timeline.activities[0].cached and "triton" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], env=os.environ, check=True)


def test_too_much_shared_memory_fails_the_build(monkeypatch):
    monkeypatch.setitem(compiler.SHARED_MEMORY, 86, 1024)
    with pytest.raises(BuildError, match=r"shared memory, but SM86 has 1,024\. Use --engines staged"):
        compile_kernels([TINY_ATTENTION], [80, 86])


def test_an_unknown_target_is_refused():
    with pytest.raises(BuildError, match="no target SM75"):
        compile_kernels([TINY_ATTENTION], [75])


def test_a_spill_warns(monkeypatch, tmp_path, s1rt_log):
    def starved(ptx, target, cubin, assemble=toolchain.assemble):
        limited = tmp_path / "limited.ptx"
        limited.write_text(ptx.read_text().replace(".reqntid", ".maxnreg 32\n.reqntid"))
        return assemble(limited, target, cubin)

    monkeypatch.setenv("S1RT_CACHE", str(tmp_path))
    monkeypatch.setattr(toolchain, "assemble", starved)
    for _ in range(2):  # also from the cache
        s1rt_log.clear()
        compile_kernels([TINY_ATTENTION], [89])
        assert "bytes of registers on SM89" in s1rt_log.text


@pytest.mark.parametrize("model", PUBLISHED)
def test_nothing_spills_at_the_published_sizes(model):
    compiled = [each for mixer in PUBLISHED[model] for each in compile_mixer(mixer, KERNEL_TARGETS)]
    assert len(compiled) == 7 * len(KERNEL_TARGETS)
    assert {each.kernel.path: each.usage for each in compiled if each.usage.spilled_bytes} == {}


def test_traffic_and_scratch_of_the_smallest_model():
    def moved(mixer, tokens=1024, chunks=16):
        buffers = buffers_of(mixer)
        touched = [buffers[n] for launch in launches_of(mixer) for n, _ in launch.pointers if n in buffers]
        return sum(buffer.bytes * (chunks if buffer.scratch else tokens) for buffer in touched)

    first, delta_rule, attention = PUBLISHED["0.8B"]
    assert moved(first) + 17 * moved(delta_rule) + 6 * moved(attention) <= 1.5e9
    assert 320 * sum(buffer.bytes for buffer in buffers_of(delta_rule).values() if buffer.scratch) <= 500e6


@pytest.mark.parametrize("mixer", PUBLISHED["9B"], ids=lambda mixer: mixer.name)
def test_indices_fit_32_bits_at_the_full_window_but_not_far_beyond(mixer):
    require_32_bit_indices(mixer, 16_384, 320)
    with pytest.raises(BuildError, match=r"32-bit indices\. Lower --max-tokens"):
        require_32_bit_indices(mixer, 2**19, 2**13)
