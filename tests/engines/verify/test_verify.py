import json
import os
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from s1rt.engines.reports.verification import write_verification
from s1rt.engines.verify.emulation import Bf16Emulation, TwinBackend
from s1rt.engines.verify.results import Evidence
from s1rt.engines.verify.verify import VerifyOptions, verify
from s1rt.export.families.open import open_checkpoint
from s1rt.export.reference.freeze import freeze
from s1rt.runtime.backends.contract import Program, Step
from s1rt.runtime.errors import BackendError, S1rtError
from s1rt.runtime.execution.packing import Size, split
from s1rt.runtime.execution.passes import Pass
from s1rt.runtime.families.vela.samples import samples
from s1rt.runtime.loading import open_planner
from s1rt.store.coverage import Coverage
from s1rt.store.frozen.format import token_ids_of
from s1rt.store.frozen.gates import Gates
from s1rt.store.frozen.read import read_frozen
from s1rt.store.qualification import GpuRun, qualification_of
from tests.support import bundles, checkpoints
from tests.support.stand_in import stand_in_device
from tests.support.tampering import copy_of, edit_weight, edited_json, reseal

pytestmark = pytest.mark.slow

FAST = VerifyOptions(mode="fast")
ON_GPU = replace(FAST, backend="tensorrt")
HOSTILE = "<script>alert(1)</script> & <img src=x onerror=alert(2)>"


def test_fast_checks_one_case_and_says_what_that_leaves_out(vela_bundle):
    verification = verify(vela_bundle.folder, FAST)
    assert verification.passed and verification.cases == ("choice",)
    assert any("span_router" in note for note in verification.notes)


def test_standard_checks_every_kind_and_streams_the_cheapest_first(vela_bundle):
    heard = []
    verification = verify(vela_bundle.folder, VerifyOptions(), listener=heard.append)
    assert tuple(heard) == verification.checks
    kinds = {check.place for check in heard if check.target == "bf16" and check.subject == "answers"}
    assert kinds >= {f"{kind} questions" for kind in ("noul", "choice", "score", "set", "span")}
    assert list(dict.fromkeys(c.target for c in heard)) == [
        "bundle",
        "scoring",
        "heads",
        "kernels",
        "cpu",
        "plain",
        "fp32",
        "bf16",
        "stages",
    ]
    assert heard[-1].place == "unchanged"
    assert 0 < verification.first_result_seconds < verification.seconds
    assert not any("No case has a positive span" in note for note in verification.notes)


@pytest.fixture(scope="module")
def small_window(cache, tmp_path_factory):
    """Its window holds a windowed request, and is long enough for attention to be emulated in parts."""
    checkpoint = checkpoints.copy_of(bundles.VELA, tmp_path_factory.mktemp("small") / "checkpoint")
    with edited_json(checkpoint / "config.json") as config:
        config["max_length"] = 4600
    return checkpoint


def test_an_audit_has_the_long_cases_and_both_kernel_strategies(small_window, tmp_path):
    bundle = bundles.compiled(small_window, tmp_path / "bundle", mode="audit")
    with stand_in_device(bundle):
        verification = verify(bundle.folder, VerifyOptions(mode="audit"))
    assert verification.passed and verification.notes == ()
    assert {"chunk_edge_64", "windows", "full_window"} <= set(verification.cases)
    packed = {check.target for check in verification.checks if "packed against alone" in check.place}
    assert packed == {"cpu", "plain", "fp32", "bf16", "stages", "tensorrt", "tensorrt-none", "tensorrt-eager"}


def test_an_audit_of_cases_that_are_not_frozen_says_so_and_still_finds_faults(small_window, tmp_path):
    bundle = copy_of(bundles.exported(small_window, tmp_path / "exported"), tmp_path / "bundle")
    planner = open_planner(bundle)
    usual, audit = (
        np.concatenate([token_ids_of(planner.plan(body).trees) for body in samples(mode, planner).values()])
        for mode in ("standard", "audit")
    )
    unseen = np.setdiff1d(audit, usual)  # tokens that only the audit's prose has

    def negated(weight):
        weight[unseen] *= -1
        return weight

    edit_weight(bundle, "input", "embed_tokens.weight", negated, variants=["bf16"])
    verification = verify(reseal(bundle.folder).folder, VerifyOptions(mode="audit"))
    assert (verification.first_failure.target, verification.first_failure.place) == ("bf16", "input")
    assert any("not frozen" in note and "full_window" in note for note in verification.notes)
    assert all(check.passed for check in verification.checks if check.target == "fp32")


def test_after_a_change_only_what_depends_on_it_is_computed_again(three_stages, cache, tmp_path, monkeypatch):
    (tmp_path / "cache").mkdir()
    (cache / "interpreted").mkdir(exist_ok=True)
    (tmp_path / "cache/interpreted").symlink_to(cache / "interpreted")  # the kernels are not in question
    monkeypatch.setenv("S1RT_CACHE", str(tmp_path / "cache"))
    bundle = copy_of(three_stages, tmp_path / "bundle")

    def computed():
        checks = verify(reseal(bundle.folder).folder, FAST).checks
        return {c.place for c in checks if c.worst and c.subject != "answers" and not c.cached}

    assert computed() == {"input", "rotary", "stage0", "stage1", "stage2", "candidate"}
    assert computed() == set()
    edit_weight(bundle, "candidate", "key.weight", np.negative)
    assert computed() == {"candidate"}
    edit_weight(bundle, "stage1", "layers.0.mlp.up_proj.weight", np.negative)
    # The split graph that ends stage0 also starts the next layer, so it reads stage1's file.
    assert computed() == {"stage0", "stage1", "stage2", "candidate"}


def test_gates_can_be_tightened_but_not_loosened(vela_bundle):
    assert not verify(vela_bundle.folder, replace(FAST, tighten=1e-3)).passed
    for factor in (1.01, 0, -1, float("nan")):
        with pytest.raises(S1rtError, match="only be tightened"):
            verify(vela_bundle.folder, replace(FAST, tighten=factor))


def test_without_a_gpu_nothing_claims_one(vela_bundle):
    verification = verify(vela_bundle.folder, replace(FAST, backend="cpu", require_gpu=True))
    assert all(target.skipped for target in verification.targets if target.evidence is Evidence.GPU)
    assert [check.place for check in verification.checks if not check.passed] == ["GPU qualification"]


def test_a_named_backend_that_cannot_run_is_an_error(three_stages):
    with pytest.raises(BackendError, match="no engines"):
        verify(three_stages.folder, ON_GPU)


def test_a_quick_pass_does_not_replace_a_thorough_one(vela_bundle):
    part = Coverage({"candidate": {"entries": [64]}}, each_alone=True)
    runs = [GpuRun("A", "standard", "1", part), GpuRun("A", "fast", "2", part)]
    assert qualification_of(vela_bundle, runs).runs == (runs[0],)


def test_a_setting_of_the_serving_host_does_not_reach_the_verdict(vela_bundle, monkeypatch):
    monkeypatch.setenv("VELA2_NOUL_CALIBRATION", "on")
    assert verify(vela_bundle.folder, VerifyOptions()).passed


def test_many_requests_are_frozen_in_groups_with_the_same_result(vela_bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("S1RT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("s1rt.export.reference.record._GROUP_VALUES", 1)
    freeze(open_checkpoint(str(bundles.VELA)), tmp_path / "frozen")
    assert read_frozen(tmp_path / "frozen").files == read_frozen(vela_bundle.folder / "frozen").files
    assert not (tmp_path / "cache/reference").exists()


def test_own_requests_are_gated_and_their_text_stays_text(vela_bundle, tmp_path):
    question = {"type": "span", "criteria": {HOSTILE: None}, "threshold": 1}
    request = {"model": "m", "state": f"Mail {HOSTILE}", "questions": {HOSTILE: question}}
    freeze(open_checkpoint(str(bundles.VELA)), tmp_path / "frozen", requests={HOSTILE: request})
    options = VerifyOptions(frozen=tmp_path / "frozen", tighten=1e-6)
    verification = verify(vela_bundle.folder, options)
    write_verification(verification, tmp_path / "report")
    assert HOSTILE in verification.first_failure.detail
    assert any("No case has a positive span" in note for note in verification.notes)
    built_in, own = (read_frozen(folder / "frozen").gates for folder in (vela_bundle.folder, tmp_path))
    assert Gates.combined([built_in, own], max) == replace(own, cases={})
    for name in ("report.html", "junit.xml"):
        assert "<script>" not in (tmp_path / "report" / name).read_text("utf-8")


def run_in(folder, command):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.run(
        shlex.split(command), cwd=folder, env=os.environ | {"PATH": path}, capture_output=True
    )


@pytest.mark.parametrize("intact", [True, False])
def test_the_reports_polygraphy_commands_repeat_the_verdict(three_stages, tmp_path, intact):
    bundle, report = copy_of(three_stages, tmp_path / "bundle"), tmp_path / "report"
    if not intact:
        edit_weight(bundle, "stage1", "layers.0.mlp.down_proj.weight", np.negative)
    verification = verify(reseal(bundle.folder).folder, FAST)
    assert verification.passed == intact
    write_verification(verification, report)
    lines = (report / "polygraphy/README.txt").read_text("utf-8").splitlines()
    commands = [line for line in lines if line.startswith("polygraphy ")]
    assert len(commands) == 5
    for command in commands[-2:]:
        assert (run_in(report, command).returncode == 0) == intact
    assert json.loads((report / "report.json").read_bytes())["passed"] == intact


def test_polygraphy_runs_a_twin_on_the_reports_inputs(vela_bundle, tmp_path):
    write_verification(verify(vela_bundle.folder, FAST), tmp_path)
    twin = shlex.quote(str(vela_bundle.folder / "graphs/stage0.fp32.onnx"))
    run = run_in(tmp_path, f"polygraphy run {twin} --onnxrt --load-inputs polygraphy/stage0.inputs.json")
    assert run.returncode == 0, run.stdout


def test_the_emulation_rounds_as_the_bf16_graph_itself_does(vela_bundle):
    """onnx.reference runs the engine graph unchanged, but only at this size."""
    bundle = vela_bundle
    rounding, twin = Bf16Emulation(bundle), TwinBackend(bundle)
    body = {"model": "m", "state": "The parcel never came.", "questions": {"q": {"type": "noul"}}}
    pieces = split(open_planner(bundle).plan(body).trees, Size.capacity(twin.limits))
    embed, stage = Pass(pieces, bundle.manifest, twin.graphs).program.steps[:2]
    feed = stage.feed(twin.run(embed.alone({})))
    program = Program((Step("stage0", feed, "out"),), ("out",))

    (literal,) = ReferenceEvaluator(onnx.load(bundle.folder / "graphs/stage0.bf16.onnx")).run(None, feed)
    exact, emulated = (backend.run(program)["out"] for backend in (twin, rounding))
    assert 0.5 < np.abs(emulated - exact).mean() / np.abs(literal - exact).mean() < 2
