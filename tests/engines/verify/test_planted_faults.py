"""Each fault must fail the gate at the right place, although every hash has been renewed."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from s1rt.engines.reports.verification import write_verification
from s1rt.engines.verify.verify import VerifyOptions, verify
from s1rt.export.families.open import open_checkpoint
from s1rt.export.reference.freeze import freeze
from s1rt.runtime.families.cua.planner import PlacedImage
from s1rt.runtime.families.vela import layout as vela_layout
from s1rt.store.bundles import write_manifest
from tests.support import bundles, checkpoints
from tests.support.stand_in import stand_in_device
from tests.support.tampering import (
    VARIANTS,
    copy_of,
    edit_graph,
    edit_weight,
    edited_arrays,
    edited_json,
    reseal,
    then,
)
from tests.support.vela_cases import load_case

pytestmark = pytest.mark.slow

FAST = VerifyOptions(mode="fast")


@pytest.fixture
def bundle(three_stages, tmp_path):
    return copy_of(three_stages, tmp_path / "bundle")


def failing(bundle, options=FAST):
    verification = verify(reseal(bundle.folder).folder, options)
    assert not verification.passed
    assert next(check for check in verification.checks if check.place == "hashes").passed
    return verification


def failures(verification):
    return [(check.target, check.place) for check in verification.checks if not check.passed]


def first(verification):
    return verification.first_failure.target, verification.first_failure.place


def test_the_copy_passes_before_any_fault_is_planted(bundle):
    assert verify(bundle.folder, VerifyOptions()).passed


def test_a_perturbed_weight_in_a_middle_stage(bundle, tmp_path):
    def one_row_a_little_larger(weight):
        weight[5] *= 1.05
        return weight

    edit_weight(bundle, "stage1", "layers.1.mlp.down_proj.weight", one_row_a_little_larger)
    verification = failing(bundle)
    write_verification(verification, tmp_path / "report")
    assert first(verification) == ("cpu", "stage1")
    assert ("fp32", "stage1") in failures(verification)
    assert all(place != "stage0" for _, place in failures(verification))
    assert json.loads((tmp_path / "report/report.json").read_bytes())["first_failure"]["place"] == "stage1"


def test_a_fault_in_the_bf16_graph_alone(bundle):
    edit_graph(bundle, "split8", then("Mul", np.float32(1.1)), variants=["bf16"])
    verification = failing(bundle)
    assert first(verification) == ("bf16", "stage1")
    assert {target for target, _ in failures(verification)} == {"bundle", "bf16"}


def test_a_rounded_weight_that_is_off_by_less_than_any_gate(bundle):
    def one_value_off(weight):
        weight[7, 7] *= 1.02
        return weight

    edit_weight(bundle, "input", "embed_tokens.weight", one_value_off, variants=["bf16"])
    verification = failing(bundle)
    assert failures(verification) == [("bundle", "twins")]
    assert "embed_tokens.weight" in verification.first_failure.detail


def test_swapped_heads(bundle):
    router, broad = (bundle.folder / f"graphs/span_{head}.bin" for head in ("router", "broad"))
    router_bytes = router.read_bytes()
    router.write_bytes(broad.read_bytes())
    broad.write_bytes(router_bytes)
    verification = failing(bundle, VerifyOptions())
    assert first(verification) == ("heads", "span_router")
    assert ("heads", "span_broad") in failures(verification)
    assert ("heads", "candidate") not in failures(verification)


@pytest.mark.parametrize(
    ("graph", "factor"), [("stage1", np.nan), ("stage2", 0), ("candidate", 0), ("candidate", np.nan)]
)
def test_all_zeros_and_nan(bundle, graph, factor):
    edit_graph(bundle, graph, then("Mul", np.float32(factor)))
    for split in (each.name for each in bundle.manifest.split_graphs if each.stage == graph):
        edit_graph(bundle, split, then("Mul", np.float32(factor)), variants=["fp32", "bf16"])
    verification = failing(bundle)
    assert verification.first_failure.place == graph
    assert {(variant, graph) for variant in (*VARIANTS, "stages")} <= set(failures(verification))


@pytest.mark.parametrize("graph", ["stage1", "candidate"])
def test_a_short_output(bundle, graph):
    edit_graph(bundle, graph, then("Slice", [0], [-1]))
    verification = failing(bundle)
    assert verification.first_failure.place == graph
    assert "shape" in verification.first_failure.detail


def test_an_output_dropped_from_the_frozen_tensors(bundle):
    with edited_arrays(bundle.folder / "frozen/0.safetensors") as arrays:
        del arrays["outputs/stage1"]
    verification = failing(bundle)
    assert failures(verification) == [("scoring", "recordings")]
    assert "stage1" in verification.first_failure.detail


def test_a_stage_dropped_from_the_bundle(bundle):
    graphs = tuple(graph for graph in bundle.manifest.graphs if graph.name != "stage1")
    write_manifest(bundle.folder, replace(bundle.manifest, graphs=graphs))
    verification = failing(bundle)
    assert {("scoring", "recordings"), ("cpu", "stage2")} <= set(failures(verification))


def test_a_graph_without_its_output(bundle):
    edit_graph(bundle, "stage1", lambda graph: graph.ClearField("output"))
    assert first(failing(bundle)) == ("cpu", "stage1")


def test_a_head_dropped_from_the_bundle(bundle):
    graphs = tuple(graph for graph in bundle.manifest.graphs if graph.name != "span_router")
    write_manifest(bundle.folder, replace(bundle.manifest, graphs=graphs))
    assert "span_router" in failing(bundle, VerifyOptions()).first_failure.detail


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_graph_without_a_hash_does_not_pass_for_a_slim_bundle(bundle, variant):
    with edited_json(bundle.folder / "manifest.json") as manifest:
        del manifest["files"][f"graphs/stage0.{variant}.onnx"]
    assert failures(verify(bundle.folder, FAST)) == [("bundle", "hashes")]


@pytest.mark.parametrize("change", [lambda logits: logits[:1], lambda logits: logits * np.nan])
def test_malformed_frozen_logits(bundle, change):
    with edited_arrays(bundle.folder / "frozen/0.safetensors") as arrays:
        arrays["logits/0"] = change(arrays["logits/0"])
    assert not failing(bundle).passed


def test_gates_that_were_edited_after_freezing(bundle, tmp_path):
    frozen = shutil.copytree(bundle.folder / "frozen", tmp_path / "frozen")
    with edited_json(frozen / "gates.json") as gates:
        gates["scoring"] = 1.0
    assert "gates.json" in verify(bundle.folder, VerifyOptions(frozen=frozen)).first_failure.detail


def test_no_cases(bundle):
    with edited_json(bundle.folder / "frozen/manifest.json") as manifest:
        manifest["cases"] = []
    verification = failing(bundle, VerifyOptions())
    assert "no case" in verification.first_failure.detail


def test_a_changed_temperature(bundle):
    with edited_json(bundle.folder / "model/calibration.json") as calibration:
        calibration["temperature"]["choice"] *= 1.001
    verification = failing(bundle)
    assert first(verification) == ("scoring", "responses")
    assert verification.first_failure.detail.startswith("The calibration has changed")
    assert [change.question for change in verification.changes if change.target == "scoring"] == ["team"]


@pytest.fixture(scope="module")
def windowed(cache, tmp_path_factory):
    folder = tmp_path_factory.mktemp("windowed")
    request = load_case("window_edge_2049").request
    freeze(open_checkpoint(str(bundles.VELA)), folder, requests={"windows": request})
    return VerifyOptions(frozen=folder)


def test_dropped_windows(vela_bundle, windowed, monkeypatch):
    intact = verify(vela_bundle.folder, windowed)
    assert intact.passed and not any("window" in note for note in intact.notes)

    all_windows = vela_layout.plan_windows
    monkeypatch.setattr(vela_layout, "plan_windows", lambda *arguments: all_windows(*arguments)[:-1])
    verification = verify(vela_bundle.folder, windowed)
    assert first(verification) == ("scoring", "tokens")
    assert "would lose 250" in verification.first_failure.detail


def test_1d_positions_in_place_of_3d(cua_image_bundle, monkeypatch):
    monkeypatch.setattr(PlacedImage, "positions", lambda _, length: np.tile(np.arange(length), (3, 1)))
    verification = verify(cua_image_bundle.folder, FAST)
    assert first(verification) == ("cpu", "rotary")
    assert ("cpu", "stage0") in failures(verification)


def test_a_skipped_adapter(cua_text_bundle, tmp_path):
    bundle = copy_of(cua_text_bundle, tmp_path / "bundle")
    base = checkpoints.all_tensors(bundles.CUA_BASE)
    for matrix in ("gate_proj", "up_proj", "down_proj"):
        unmerged = base[f"model.language_model.layers.3.mlp.{matrix}.weight"].float().numpy()
        edit_weight(bundle, "stage1", f"layers.0.mlp.{matrix}.weight", lambda _, weight=unmerged: weight)
    assert first(failing(bundle)) == ("cpu", "stage1")


def test_an_engine_from_another_graph(vela_bundle, tmp_path):
    bundle = copy_of(vela_bundle, tmp_path / "bundle", engines=True)
    shutil.copyfile(bundle.folder / "engines/span_broad.engine", bundle.folder / "engines/span_router.engine")
    verification = failing(bundle)
    assert failures(verification) == [("bundle", "engines")]
    assert "span_router" in verification.first_failure.detail


def test_an_engine_that_computes_another_graph(vela_bundle, tmp_path):
    """Even with every tie in order, the numbers catch it once there is a device."""
    bundle = copy_of(vela_bundle, tmp_path / "bundle", engines=True)
    other = copy_of(vela_bundle, tmp_path / "other", engines=True)
    edit_weight(other, "stage0", "layers.2.mlp.down_proj.weight", np.negative)
    with stand_in_device(other):
        verification = verify(bundle.folder, replace(FAST, backend="tensorrt"))
    assert first(verification) == ("tensorrt", "split3 alone")
    assert verification.qualification is None


def test_frozen_tensors_from_another_checkpoint(vela_bundle, tmp_path):
    other = checkpoints.copy_of(bundles.VELA, tmp_path / "other")
    with checkpoints.edited_tensors(other / checkpoints.VELA_SHARD) as tensors:
        tensors["backbone.layers.1.linear_attn.dt_bias"] += 0.1
    freeze(open_checkpoint(str(other)), tmp_path / "frozen", mode="fast")
    verification = verify(vela_bundle.folder, VerifyOptions(frozen=tmp_path / "frozen"))
    assert first(verification) == ("bundle", "frozen tensors")
    assert ("cpu", "stage0") in failures(verification)


@pytest.mark.parametrize("restored", [False, True])
def test_a_file_changed_during_the_run(bundle, restored):
    path = bundle.folder / "graphs/stage0.bin"
    intact = path.read_bytes()

    def tamper(check):
        if (check.target, check.place) == ("stages", "stage1"):  # so nothing reads the file again
            path.write_bytes(bytes(len(intact)))
            if restored:
                path.write_bytes(intact)

    verification = verify(bundle.folder, FAST, listener=tamper)
    assert failures(verification) == [("bundle", "unchanged")]
    assert "stage0.bin" in verification.first_failure.detail


def test_a_file_changed_during_the_run_does_not_reach_the_cache(bundle, monkeypatch, tmp_path):
    monkeypatch.setenv("S1RT_CACHE", str(tmp_path / "cache"))
    path = bundle.folder / "graphs/stage1.bin"
    intact = path.read_bytes()
    tamper = lambda check: check.place == "input" and path.write_bytes(bytes(len(intact)))  # noqa: E731
    assert not verify(bundle.folder, FAST, listener=tamper).passed
    path.write_bytes(intact)
    assert verify(bundle.folder, FAST).passed


def test_a_damaged_file_stops_the_run_before_anything_is_computed(bundle):
    (bundle.folder / "graphs/candidate.bin").write_bytes(b"")
    verification = verify(bundle.folder, FAST)
    assert [(check.place, check.passed) for check in verification.checks] == [("hashes", False)]
