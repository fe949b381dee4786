"""The kernels' own source, in Triton's interpreter, against the f64 reference."""

import dataclasses
import importlib.util
import inspect
import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from benchmarks.interpreted import interpret_kernel
from s1rt.engines.kernels.compile import compile_kernels
from s1rt.engines.kernels.forests import bf16, random_inputs
from s1rt.engines.kernels.interpret import FP32_LIMIT, SAMPLE, check_mixer, interpret_mixer
from s1rt.engines.kernels.launches import Launch
from s1rt.engines.kernels.reference import emulate, error_limit, reference, relative_error
from s1rt.runtime.bundle.manifest import Mixer
from s1rt.runtime.errors import BundleError
from tests.engines.kernels.mixers import PUBLISHED, TINY_ATTENTION

pytestmark = pytest.mark.slow

DELTA_RULE = Mixer("delta_rule", 1, 1, 16, 16, 4)
ATTENTION = Mixer("attention", 1, 1, 16, 16)
WINDOWED = Mixer("segment_attention", 2, 2, 12, 12, window=20)
RELATIVE = Mixer("segment_attention", 2, 2, 16, 16, table_length=200)
both = pytest.mark.parametrize("mixer", [DELTA_RULE, ATTENTION], ids=lambda mixer: mixer.name)


def assert_right(mixer, forest, inputs, rounded=False):
    expected = reference(mixer, forest, inputs)
    actual = interpret_mixer(mixer, inputs, rounded=rounded)
    limit = error_limit(emulate(mixer, forest, inputs), expected) if rounded else FP32_LIMIT
    assert relative_error(actual[: len(expected)], expected) <= limit < 0.05
    padding = actual[len(expected) :]
    assert padding.size and np.isnan(padding).all()


@both
@pytest.mark.parametrize(
    "forest",
    [
        pytest.param([(1, [0]), (63, [0]), (64, [0]), (65, [0])], id="prefixes at the edges"),
        pytest.param([(65, [1, 63, 64, 65])], id="blocks at the edges"),
        pytest.param([(5, [0, 3, 0, 2, 0]), (4, [0, 0]), (2, [0, 70])], id="empty blocks"),
        pytest.param([(1, [1, 1])] * 3, id="as many states as there is room for"),
    ],
)
def test_forests(mixer, forest):
    assert_right(mixer, forest, random_inputs(mixer, forest))


@both
@pytest.mark.parametrize("seed", range(3))
def test_random_forests(mixer, seed):
    rng = np.random.default_rng(seed)
    forest = [(int(rng.integers(1, 150)), rng.integers(0, 90, rng.integers(1, 4)).tolist()) for _ in range(2)]
    assert_right(mixer, forest, random_inputs(mixer, forest, seed), rounded=seed == 0)


def test_the_card_changes_how_the_states_are_sliced_but_not_the_result():
    mixer, forest = Mixer("delta_rule", 2, 1, 16, 32, 4), [(3, [2, 1]), (70, [0]), (1, [65, 1])]
    inputs = random_inputs(mixer, forest)
    expected = reference(mixer, forest, inputs)
    for large_card in (False, True):
        actual = interpret_mixer(mixer, inputs, rounded=False, large_card=large_card)
        assert relative_error(actual[: len(expected)], expected) <= FP32_LIMIT


@pytest.mark.parametrize(
    "mixer",
    [
        Mixer("delta_rule", 6, 2, 5, 12, 2),
        Mixer("delta_rule", 1, 1, 40, 24, 1, fp32_input=True),
        Mixer("delta_rule", 2, 2, 8, 40, 6),
        Mixer("attention", 6, 2, 6, 6),
        Mixer("attention", 2, 2, 24, 80),
    ],
    ids=repr,
)
def test_any_sizes_and_grouping(mixer):
    forest = [(66, [2, 3])]
    assert_right(mixer, forest, random_inputs(mixer, forest))


@pytest.mark.parametrize("mixer", [dataclasses.replace(WINDOWED, window=0), WINDOWED, RELATIVE], ids=repr)
def test_an_encoders_texts_of_any_length(mixer):
    forest = [(length, [0]) for length in (1, 63, 64, 200, 65)]
    assert_right(mixer, forest, random_inputs(mixer, forest))


@pytest.mark.parametrize("mixer", [*PUBLISHED["0.8B"][1:], *PUBLISHED["9B"][::2]], ids=repr)
def test_published_sizes(mixer):
    checks = check_mixer(mixer)
    assert [check.precision for check in checks] == ["fp32", "bf16"]
    assert all(check.passed and check.limit < 0.03 for check in checks), checks


@both
@pytest.mark.parametrize("rounded", [False, True])
def test_300_equal_tokens(mixer, rounded):
    forest = [(300, [0])]
    inputs = random_inputs(mixer, forest)
    for name in inputs.keys() & {"qkv", "query", "key", "value", "gate"}:
        inputs[name][:] = inputs[name][0]
    if mixer is DELTA_RULE:  # the worst case for the inverse
        inputs["beta"][:], inputs["log_decay"][:] = 0.999, 0
    assert_right(mixer, forest, inputs, rounded)


@pytest.mark.parametrize("rounded", [False, True])
@pytest.mark.parametrize("decays", [[-1e-7], [-80.0], [-np.inf], [-1e4, -1e-3, -1e-3, -1e-3]], ids=str)
def test_very_weak_and_very_strong_decay(decays, rounded):
    forest = [(70, [3, 4])]
    inputs = random_inputs(DELTA_RULE, forest)
    inputs["log_decay"] = np.resize(np.float32(decays), inputs["beta"].shape)
    assert_right(DELTA_RULE, forest, inputs, rounded)


def test_values_beyond_the_range_of_fp16():
    inputs = random_inputs(DELTA_RULE, SAMPLE)
    inputs["qkv"] *= 2**20
    assert_right(DELTA_RULE, SAMPLE, inputs, rounded=True)


def test_very_large_attention_scores():
    inputs = random_inputs(ATTENTION, SAMPLE)
    inputs["query"] *= 64
    assert_right(ATTENTION, SAMPLE, inputs)


@both
@pytest.mark.filterwarnings("ignore:All-NaN slice")
def test_nan_stays_in_its_tree(mixer):
    forest = [(3, [2, 2])] * 3
    inputs = random_inputs(mixer, forest)
    expected = reference(mixer, forest, inputs)
    for name in inputs.keys() - {"taps", "previous", "chunk_table"}:
        inputs[name][7:14] = np.nan
    actual, others = interpret_mixer(mixer, inputs, rounded=False), [*range(7), *range(14, 21)]
    assert relative_error(actual[others], expected[others]) <= FP32_LIMIT
    assert np.isnan(actual[7:14]).all()


def test_the_emulation_rounds_where_the_source_does():
    inputs = random_inputs(DELTA_RULE, SAMPLE)
    emulated = emulate(DELTA_RULE, SAMPLE, inputs)
    assert np.mean(interpret_mixer(DELTA_RULE, inputs)[: len(emulated)] == emulated) > 0.9


FAULTS = {
    "state not forked": (DELTA_RULE, "    if FORKED:", "    if False:"),
    "another tree's state": (DELTA_RULE, "(tl.load(row + LOAD_SLOT) - 1) * STATE", "0 * STATE"),
    "convolution tail dropped": (DELTA_RULE, "source >= 0", "source >= tl.min(tokens)"),
    "state not decayed": (DELTA_RULE, "state * keep", "state"),
    "a sibling block visible": (ATTENTION, "row + SEGMENT_START", "row + PAST_STOP"),
    "a later token visible": (ATTENTION, "<= tokens[:, None]", "<= tokens[:, None] + 1"),
    "padding read": (ATTENTION, "tl.minimum(seen, stop - 1)", "tl.minimum(seen, stop)"),
    "a window one too wide": (WINDOWED, "<= WINDOW)", "<= WINDOW + 1)"),
    "earlier chunks unseen": (WINDOWED, "start - WINDOW", "start"),
    "later chunks unseen": (
        RELATIVE,
        "(tl.load(first_row + SEGMENT_CHUNKS) - 1)",
        "(start - first) // CHUNK",
    ),
    "the keys' offsets reversed": (RELATIVE, "start - begin,", "begin - start,"),
}


@pytest.fixture
def plant(tmp_path, monkeypatch):
    def plant(mixer, right, wrong):
        source = inspect.getsource(importlib.import_module(f"s1rt.engines.kernels.{mixer.kind}"))
        assert source.count(right) == 1
        (tmp_path / "faulty.py").write_text(source.replace(right, wrong))
        spec = importlib.util.spec_from_file_location("faulty", tmp_path / "faulty.py")
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        monkeypatch.setattr(Launch, "source", lambda launch: getattr(module, launch.function))

    return plant


@both
def test_the_sample_passes_without_a_fault(mixer):
    assert [check.passed for check in check_mixer(mixer)] == [True, True]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails_both_checks(fault, plant):
    mixer, right, wrong = FAULTS[fault]
    plant(mixer, right, wrong)
    assert [check.passed for check in check_mixer(mixer)] == [False, False]


def test_a_read_outside_a_buffer_is_caught(plant):
    plant(DELTA_RULE, "tl.minimum(step + 1, chunks - 1)", "step + 9")
    with pytest.raises(IndexError, match="outside its buffers"):
        check_mixer(DELTA_RULE)


@pytest.mark.parametrize("by_address", [False, True])
def test_a_kernel_record_runs_on_raw_buffers(by_address):
    forest = [(3, [2, 1])]
    inputs = random_inputs(TINY_ATTENTION, forest)
    buffers = {n: a if n == "chunk_table" else a.astype(ml_dtypes.bfloat16) for n, a in inputs.items()}
    buffers["output"] = np.full_like(buffers["gate"], np.nan)
    (kernel,), _ = compile_kernels([TINY_ATTENTION], [89])
    given = {name: array.ctypes.data if by_address else array for name, array in buffers.items()}
    arguments = [given[name] if name else 0 for name in kernel.parameters]
    interpret_kernel(TINY_ATTENTION, kernel, (3, *kernel.grid), arguments)
    assert np.array_equal(bf16(buffers["output"]), interpret_mixer(TINY_ATTENTION, inputs)[:6])
    with pytest.raises(BundleError, match="Build the bundle again"):
        interpret_kernel(
            TINY_ATTENTION, dataclasses.replace(kernel, path="kernels/other"), (3, 1, 1), arguments
        )


def test_compiling_and_interpreting_take_turns_without_torch_or_a_home(tmp_path):
    script = """if True:
        import os, sys
        from s1rt.engines.kernels.compile import compile_kernels
        from s1rt.engines.kernels.interpret import check_mixer
        from s1rt.runtime.bundle.manifest import Mixer
        mixer, before = Mixer("attention", 1, 1, 16, 16), dict(os.environ)
        first = check_mixer(mixer)
        assert compile_kernels([mixer], [80])[0]
        assert check_mixer(mixer) == first and first[0].passed
        assert os.environ == before and "torch" not in sys.modules
    """
    (tmp_path / "home").mkdir()
    variables = {"HOME": str(tmp_path / "home"), "S1RT_CACHE": str(tmp_path / "cache")}
    subprocess.run([sys.executable, "-c", script], env=os.environ | variables, check=True)
    assert not list((tmp_path / "home").iterdir())
