"""Faults in the engines alone, which no check on the CPU can see. Each must fail at the right graph."""

import functools
import json
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import s1rt
from s1rt.engines.build.build import build
from s1rt.engines.reports.verification import write_verification
from s1rt.engines.slim import slim
from s1rt.engines.verify.verify import VerifyOptions, verify
from s1rt.runtime.backends.tensorrt.failures import read_failures
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.errors import BackendError
from s1rt.runtime.execution.tables import ChunkColumn
from s1rt.store.qualification import read_qualification, write_failures
from tests.engines.verify import shape_faults
from tests.support.stand_in import stand_in_device
from tests.support.tampering import copy_of, edited_json, with_max_tokens

pytestmark = pytest.mark.slow

STANDARD = VerifyOptions(backend="tensorrt")
FAST = replace(STANDARD, mode="fast")
RELEASE = VerifyOptions(backend="cpu", require_gpu=True)
RECORD = "gpu-qualification.json"


@pytest.fixture(scope="module")
def short(vela_bundle, tmp_path_factory):
    """Its long profile ends just above the short one, so that every bucket is quick to run."""
    return with_max_tokens(vela_bundle, tmp_path_factory.mktemp("short") / "bundle", 2050)


@pytest.fixture(scope="module")
def qualification(short, tmp_path_factory):
    folder = shutil.copytree(short.folder, tmp_path_factory.mktemp("qualified") / "bundle")
    with stand_in_device(short) as gpu:
        gpu.rounds = True
        return verify(folder, replace(STANDARD, require_gpu=True))


@pytest.fixture
def qualified(qualification, tmp_path):
    return Bundle.open(shutil.copytree(qualification.bundle, tmp_path / "bundle"))


def scaled(name, factor):
    return lambda tensors: tensors.update({name: tensors[name] * np.float32(factor)})


def changed(name, change, when=lambda tensors: True):
    def fault(tensors):
        if when(tensors):
            tensors[name] = tensors[name].copy()
            change(tensors[name], tensors)

    return fault


def roots(table):
    return np.flatnonzero((table[:, ChunkColumn.SEGMENT_CHUNKS] > 0) & (table[:, ChunkColumn.LOAD_SLOT] == 0))


def nan(values, _):
    values[:] = np.nan


def zero_six_tokens(values, _):
    values[40:46] = 0


def lift_the_lowest_logit(values, _):
    values[values.argmin()] += 7.9


def spoil_the_last_segments_first_token(gate, tensors):
    gate[tensors["chunk_table"][:, ChunkColumn.SEGMENT_START].max()] += 0.5


def continue_the_neighbours_state(table, _):
    first, *later = roots(table)
    table[first, ChunkColumn.SAVE_SLOT] = table[later, ChunkColumn.LOAD_SLOT] = 1


def see_only_the_states_first_chunk(table, _):
    stops = table[:, ChunkColumn.PAST_STOP]
    stops[:] = np.minimum(stops, table[:, ChunkColumn.PAST_START] + 64)


def find_nothing_in_many(logits, _):
    logits[:] = -30 if len(logits) > 64 else logits


def shares_a_pass(tensors):
    return len(roots(tensors["chunk_table"])) > 1


def in_bucket(*tokens):
    return lambda tensors: len(tensors["output"]) in tokens


FAULTS = {
    "a state's first chunk": (
        "attention",
        "inputs",
        changed("chunk_table", see_only_the_states_first_chunk),
        "mixer3",
    ),
    "many pairs": ("span_router", "outputs", changed("logits", find_nothing_in_many), "span_router"),
    "many entries": ("candidate", "outputs", changed("logits", find_nothing_in_many), "candidate"),
    "positions wrap": ("input", "inputs", changed("positions", lambda each, _: each.__imod__(2048)), "input"),
    "NaN in a shared pass": ("delta_rule", "inputs", changed("qkv", nan, shares_a_pass), "mixer1"),
    "NaN in the long profile": ("split0", "outputs", changed("qkv", nan, in_bucket(2050)), "split0"),
    "NaN over 1,024 tokens": ("input", "outputs", changed("output", nan, in_bucket(1536, 2048)), "input"),
    "six tokens zeroed": ("split1", "outputs", changed("output", zero_six_tokens), "split1"),
    "one word's logit": ("span_router", "outputs", changed("logits", lift_the_lowest_logit), "span_router"),
    "attention's output matrix": ("split4", "inputs", scaled("mixed", 1.02), "split4"),
    "candidate logits": ("candidate", "outputs", scaled("logits", 1.001), "candidate"),
    "a segment's first token": (
        "attention",
        "inputs",
        changed("gate", spoil_the_last_segments_first_token),
        "mixer3",
    ),
    "one bucket": (
        "split1",
        "outputs",
        changed("z", lambda z, _: z.__imul__(1.02), in_bucket(768)),
        "split1",
    ),
    "one kernel": ("delta_rule_fp32", "outputs", scaled("output", 1.02), "mixer0"),
    "a neighbour's state": (
        "delta_rule_fp32",
        "inputs",
        changed("chunk_table", continue_the_neighbours_state, shares_a_pass),
        "mixer0",
    ),
}


class Failed(Exception):
    pass


def stop_at_a_failure(check):
    if not check.passed:
        raise Failed(check)


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_fails_at_its_graph(short, name):
    engine, side, fault, graph = FAULTS[name]
    with stand_in_device(short) as gpu, pytest.raises(Failed) as failure:
        gpu.plant(engine, **{side: fault})
        verify(short.folder, STANDARD, listener=stop_at_a_failure)
    (check,) = failure.value.args
    assert (check.target, check.place) == ("tensorrt", f"{graph} alone")


@pytest.fixture(scope="module")
def bundle_of(vela_bundle, tiny_encoder, tmp_path_factory):
    @functools.cache
    def bundle_of(model):
        folder = tmp_path_factory.mktemp(model) / "bundle"
        if model == "vela":
            return with_max_tokens(vela_bundle, folder, 4200)
        return build(copy_of(tiny_encoder(model)[1], folder))

    return bundle_of


@pytest.mark.parametrize("name", shape_faults.FAULTS)
def test_a_fault_that_shows_only_at_some_shapes_fails(bundle_of, name):
    model, engine, side, fault = shape_faults.FAULTS[name]
    with stand_in_device(bundle := bundle_of(model)) as gpu, pytest.raises(Failed) as failure:
        gpu.plant(engine, **{side: fault})
        verify(bundle.folder, STANDARD, listener=stop_at_a_failure)
    (check,) = failure.value.args
    assert check.target == "tensorrt" and check.is_numeric


def test_a_pass_is_recorded_with_all_that_ran(qualification):
    assert [check for check in qualification.checks if not check.passed] == []
    (run,) = qualification.qualification.runs
    assert qualification.qualified and run.coverage.each_alone
    largest = {
        graph: {axis: ran[-1] for axis, ran in own.items()} for graph, own in run.coverage.sizes.items()
    }
    span = {"reads": 2050, "words": 2048, "label_tokens": 2050, "labels": 2048, "pairs": 65536}
    assert largest == {
        "the backbone": {"tokens": 2050, "reads": 2050, "chunks": 97, "features": 1},
        "candidate": {"reads": 2050, "entries": 2050},
        "span_router": span,
        "span_broad": span,
    }
    kernels = {check.place for check in qualification.checks if check.target == "kernels"}
    assert {"attention in bf16", "delta_rule in fp32"} <= kernels


def test_fast_mode_reaches_the_span_heads_and_wrong_numbers_withdraw_the_record(qualified):
    with stand_in_device(qualified) as gpu:
        for head in ("span_router", "span_broad"):
            gpu.plant(head, outputs=changed("logits", nan))
        verification = verify(qualified.folder, FAST)
    assert verification.first_failure.place == "span_router alone"
    assert read_qualification(qualified) is None


def test_engines_that_were_wrong_do_not_load_on_that_gpu_until_they_pass_as_strict_a_mode(
    qualified, tmp_path
):
    with stand_in_device(qualified) as gpu:
        gpu.plant("split1", outputs=scaled("z", 1.02))
        assert not verify(qualified.folder, FAST).passed
        gpu.plant("split1")
        for folder in (qualified.folder, slim(qualified, tmp_path / "slim", "tensorrt").folder):
            with pytest.raises(BackendError, match=r"wrong numbers on the Stand-in RTX 4090.*--mode fast"):
                s1rt.load(folder)
        s1rt.load(qualified.folder, "cpu").close()
        gpu.name = "Stand-in L4"
        s1rt.load(qualified.folder, "tensorrt").close()
        write_failures(qualified, read_failures(qualified) | {gpu.name: "standard"})
        for gpu.name in ("Stand-in L4", "Stand-in RTX 4090"):
            assert verify(qualified.folder, FAST).passed
        s1rt.load(qualified.folder, "tensorrt").close()
    assert read_failures(qualified) == {"Stand-in L4": "standard"}


def test_a_slim_bundle_is_checked_with_a_gap_and_each_kind_of_gpu_has_its_run(qualified, tmp_path):
    release = slim(qualified, tmp_path / "slim", "tensorrt")
    with stand_in_device(qualified) as gpu:
        gpu.name = "Stand-in L4"
        assert verify(release.folder, FAST).passed
        runs = read_qualification(release).by_gpu
        assert runs["Stand-in L4"].gaps(release.manifest, "fast") == [
            "each engine and kernel alone, which needs the full bundle"
        ]
        assert not runs["Stand-in L4"].coverage.each_alone and runs["Stand-in RTX 4090"].mode == "standard"

        gpu.plant("delta_rule", inputs=changed("qkv", nan, shares_a_pass))
        assert verify(release.folder, FAST).first_failure.place.endswith("in whole passes")
    assert list(read_qualification(release).by_gpu) == ["Stand-in RTX 4090"]


def test_the_encoder_is_covered_and_compared_alone(cua_image_bundle, tmp_path):
    bundle = with_max_tokens(cua_image_bundle, tmp_path / "bundle", 2050)
    with stand_in_device(bundle) as gpu:
        assert verify(bundle.folder, replace(STANDARD, require_gpu=True)).passed
        gpu.plant("vision", outputs=lambda tensors: scaled(next(iter(tensors)), 1.02)(tensors))
        with pytest.raises(Failed, match="vision alone"):
            verify(bundle.folder, FAST, listener=stop_at_a_failure)


def test_require_gpu_checks_a_slim_release_with_no_gpu_and_fails_on_a_gap(qualified, tmp_path):
    release = slim(qualified, tmp_path / "slim", "tensorrt")
    assert verify(release.folder, RELEASE).passed
    with edited_json(release.folder / RECORD) as record:
        coverage = record["runs"][0]["coverage"]
        sizes = coverage["sizes"]
        sizes["the backbone"]["tokens"] = [n for n in sizes["the backbone"]["tokens"] if not 512 < n <= 768]
        sizes["span_router"]["pairs"].remove(65536)
        coverage["branches"].remove("a sequence of the full length")
    assert verify(release.folder, RELEASE).first_failure.detail.startswith(
        "This has not run on a GPU: the backbone with 513 to 768 tokens; "
        "span_router with 32,769 to 65,536, 65,536 pairs; a sequence of the full length."
    )
    assert verify(release.folder, replace(RELEASE, mode="fast")).passed
    with edited_json(release.folder / RECORD) as record:
        sizes = {"the backbone": {"tokens": [64]}, "candidate": {}}
        record["runs"][0]["coverage"] |= {"sizes": sizes, "branches": []}
    detail = verify(release.folder, replace(RELEASE, mode="fast")).first_failure.detail
    assert "2,049 to 2,050 tokens; span_router; span_broad; a shared pass" in detail


def test_a_record_with_no_coverage_covers_nothing(qualified, tmp_path):
    with edited_json(qualified.folder / RECORD) as record:
        del record["runs"]
    verification = verify(slim(qualified, tmp_path / "slim", "tensorrt").folder, RELEASE)
    assert not verification.passed and "the record lists none" in verification.first_failure.detail


def test_the_record_lapses_when_a_kernel_changes(qualified):
    with edited_json(qualified.folder / "manifest.json") as manifest:
        manifest["files"][qualified.manifest.build.kernels[0].path]["sha256"] = "0" * 64
    assert read_qualification(Bundle.open(qualified.folder)) is None


@pytest.mark.parametrize("obstacle", ["another GPU", "a busy GPU", "another TensorRT"])
def test_engines_that_cannot_run_here_neither_fail_nor_lose_their_record(qualified, obstacle):
    before = (qualified.folder / RECORD).read_bytes()
    with stand_in_device(qualified) as gpu:
        if obstacle == "another GPU":
            gpu.capability = (7, 5)
        elif obstacle == "a busy GPU":
            gpu.fail("cudaMalloc", code=2)
        else:
            sys.modules["tensorrt_rtx"].__version__ = "0.1"
        verification = verify(qualified.folder, VerifyOptions(mode="fast", require_gpu=True))
        if obstacle != "a busy GPU":
            with pytest.raises(BackendError):
                verify(qualified.folder, FAST)
    assert verification.passed and verification.targets[-1].skipped
    assert (qualified.folder / RECORD).read_bytes() == before


@pytest.mark.parametrize(("call", "code"), [("cudaStreamSynchronize", 700), ("create_execution_context", 1)])
def test_engines_that_break_on_loading_fail_but_keep_their_record(qualified, call, code):
    before = (qualified.folder / RECORD).read_bytes()
    with stand_in_device(qualified) as gpu:
        gpu.fail(call, code=code)
        failure = verify(qualified.folder, VerifyOptions(mode="fast")).first_failure
    assert (failure.target, failure.place) == ("tensorrt", "loading")
    assert (qualified.folder / RECORD).read_bytes() == before


def test_polygraphy_has_inputs_and_a_command_for_every_engine(qualification, tmp_path):
    write_verification(qualification, tmp_path)
    lines = (tmp_path / "polygraphy/README.txt").read_text("utf-8").splitlines()
    commands = {name: [x for x in lines if f"/{name}.engine " in x] for name in qualification.build.engines}
    assert all(len(own) == 1 for own in commands.values())

    twin, _ = commands["split4"][0].split(" && ")
    inspect = f"polygraphy inspect model {qualification.bundle}/graphs/split1.bf16.onnx"
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for command in (twin, inspect):
        run = subprocess.run(shlex.split(command), cwd=tmp_path, env=environment, capture_output=True)
        assert run.returncode == 0, run.stdout + run.stderr
    assert json.loads((tmp_path / "report.json").read_bytes())["qualified"]
    assert "Passed, qualified on a GPU" in (tmp_path / "report.html").read_text("utf-8")
