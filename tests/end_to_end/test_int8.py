"""INT8 bundles: export, selection, slimming, the digest, and verification."""

import json
import logging

import numpy as np
import onnx
import pytest

import s1rt
from s1rt.engines.slim import slim
from s1rt.engines.verify import targets
from s1rt.engines.verify.verify import VerifyOptions, verify
from s1rt.export import int8_graphs
from s1rt.export.families.open import open_checkpoint
from s1rt.runtime.bundle.bundle import Bundle, model_digest
from s1rt.runtime.bundle.precision import Precision
from s1rt.store.frozen.read import read_frozen
from tests.support import bundles, commands
from tests.support.labelled import found
from tests.support.tampering import copy_of, edit_graph, reseal
from tests.support.traffic import CHOICE, request_for, samples_for

pytestmark = pytest.mark.slow

FORMAT_1 = bundles.FIXTURES / "format-1"
DOWN = "layers.1.mlp.down_proj.weight[0:96]"


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    """Its widths, 96 and 160, are not multiples of the rotation's block."""
    return bundles.exported(bundles.VELA, tmp_path_factory.mktemp("int8"), precision="int8")


@pytest.fixture
def int8_only(monkeypatch):
    """Verify no other whole model."""
    every = targets.backends_for
    monkeypatch.setattr(
        targets, "backends_for", lambda *a: [b for b in every(*a) if b.target == targets.INT8]
    )


def answer(folder, *backend, **options):
    with s1rt.load(folder, *backend, **options) as model:
        return model.precision, model.digest, model.system_one_request(request_for(model))


def failures(verification):
    return [check.place for check in verification.checks if not check.passed]


def test_fp32_stays_the_default_and_int8_is_near_it(bundle, s1rt_log):
    precision, digest, response = answer(bundle.folder, precision="int8")
    assert precision == "int8" and not [r for r in s1rt_log.records if r.levelno >= logging.WARNING]
    default, other_digest, exact = answer(bundle.folder, "cpu")
    assert default == "fp32" and digest != other_digest
    moved = [each["answers"]["team"]["probabilities"]["billing"] for each in (response, exact)]
    assert 0 < abs(moved[0] - moved[1]) < 0.1


def test_cua_with_its_adapter_and_an_image_verifies_and_slims(cua_image_bundle, int8_only, tmp_path):
    """`cua_image_bundle` fills the cache."""
    adapter = bundles.CUA_ADAPTERS / "multimodal"
    full = bundles.exported(bundles.CUA_BASE, tmp_path / "full", adapter=adapter, precision="int8")
    verification = verify(full.folder, VerifyOptions(mode="fast"))
    assert verification.passed and "stage1 products" in {check.place for check in verification.checks}
    small = slim(full, tmp_path / "s", "cpu", "int8")
    with s1rt.load(small.folder) as slimmed, s1rt.load(full.folder, precision="int8") as whole:
        request = samples_for(whole)[0]
        assert slimmed.system_one_request(request) == whole.system_one_request(request)


def test_a_bundle_slimmed_to_int8_runs_int8_with_the_same_digest(bundle, tmp_path, capfd):
    assert commands.run(capfd, "slim", bundle.folder, "-o", tmp_path / "s", "--precision", "int8").status == 0
    assert answer(tmp_path / "s") == answer(tmp_path / "s", "cpu") == answer(bundle.folder, precision="int8")
    backbone = [path.name for path in (tmp_path / "s/graphs").iterdir() if path.name.startswith(("in", "st"))]
    assert len(backbone) == 4 and all(".int8." in name for name in backbone)
    with pytest.raises(s1rt.BackendError, match=r"in fp32\..*slimmed for another backend or precision"):
        s1rt.load(tmp_path / "s", "cpu", precision="fp32")
    assert answer(slim(bundle, tmp_path / "fp32", "cpu").folder, "cpu")[0] == "fp32"


@pytest.mark.parametrize(
    ("backend", "precision", "message"),
    [
        ("auto", "int4", "no precision 'int4'. Choose from fp32, bf16, int8"),
        ("cpu", "INT8", "no precision 'INT8'"),
        ("auto", "int8", "has no INT8 graphs. Compile or export it with `--precision int8`"),
        ("cpu", "bf16", "computes in fp32 or int8, not bf16.* the tensorrt backend"),
        ("tensorrt", "int8", "computes in bf16, not int8.* the cpu backend"),
    ],
)
def test_a_precision_that_cannot_run_is_refused_with_the_remedy(backend, precision, message):
    with pytest.raises(s1rt.S1rtError, match=message):
        s1rt.load(FORMAT_1, backend, precision=precision)


def test_options_that_would_do_nothing_are_reported(tmp_path, s1rt_log):
    answer(FORMAT_1, "cpu", device=1)
    assert "device 1 has no effect" in s1rt_log.text
    with pytest.raises(s1rt.BackendError, match="no INT8 graphs"):
        slim(Bundle.open(FORMAT_1), tmp_path / "out", "cpu", "int8")
    with pytest.raises(s1rt.BackendError, match="no INT8 graphs"):
        verify(FORMAT_1, VerifyOptions(tighten_int8=0.5))
    with pytest.raises(s1rt.S1rtError, match="Only INT8 graphs are smoothed"):
        s1rt.compile("no/checkpoint", tmp_path / "out", smoothing=tmp_path)
    with pytest.raises(s1rt.S1rtError, match="must be fp32 or int8"):
        s1rt.compile("no/checkpoint", tmp_path / "out", precision="bf16")


def test_smoothing_with_a_users_lines_changes_the_int8_digest_alone(bundle, tmp_path, capfd):
    lines = [{"id": n, "state": f"Parcel {n} is late.", "questions": {"team": CHOICE}} for n in range(3)]
    (tmp_path / "own.jsonl").write_text("\r\n\r\n".join(map(json.dumps, lines)), "utf-8-sig")
    options = "--precision", "int8", "--smoothing", tmp_path / "own.jsonl"
    outcome = commands.run(capfd, "export", bundles.VELA, "-o", tmp_path / "own", *options)
    assert outcome.status == 0 and "3 of 3 requests" in outcome.err
    both = bundle.manifest, Bundle.open(tmp_path / "own").manifest
    assert [len({model_digest(m, precision) for m in both}) for precision in Precision] == [1, 1, 2]


def test_smoothing_draws_only_as_many_requests_as_it_needs(monkeypatch):
    monkeypatch.setattr(int8_graphs, "ENOUGH_TOKENS", 500)
    requests = {f"line {n}": {"state": "Late.", "questions": {"team": CHOICE}} for n in range(100)}
    chosen = int8_graphs.choose_requests(open_checkpoint(bundles.VELA), requests)
    assert 1 < len(chosen) < 10 and list(chosen) != list(requests)[: len(chosen)]


def test_sharing_a_pass_moves_no_logit(bundle):
    with s1rt.load(bundle.folder, precision="int8") as model:
        plans = [model.planner.plan(body) for body in samples_for(model)]
        alone = [logits for plan in plans for logits in model.submit(plan).result()]
        before = model.counters.passes
        together = model.submit(*plans).result()
        assert model.counters.passes - before < len(plans)
    assert max(np.abs(a - b).max() for a, b in zip(alone, together, strict=True)) < 1e-4


def test_verify_passes_lists_changed_answers_and_points_to_compare(bundle, int8_only):
    verification = verify(bundle.folder, VerifyOptions("cpu"))
    places = {check.place for check in verification.checks if check.target == "int8"}
    assert verification.passed and {"stage0 products", "stage0 budget", "stage0", "outcomes"} <= places
    assert {(change.target, change.allowed) for change in verification.changes} == {("int8", True)}
    assert any("s1rt compare" in note for note in verification.notes)


def test_a_slim_bundle_is_verified_without_its_products_and_says_so(bundle, tmp_path):
    small = slim(bundle, tmp_path / "slim", "cpu", "int8")
    verification = verify(small.folder, VerifyOptions("cpu", "fast", frozen=bundle.folder / "frozen"))
    assert verification.passed and any("no FP32 weights" in note for note in verification.notes)


def test_tightening_int8_fails_its_budgets_and_nothing_else(bundle, int8_only):
    failed = failures(verify(bundle.folder, VerifyOptions("cpu", "fast", tighten_int8=0.05)))
    assert {"stage0 budget", "input", "stage0"} <= set(failed) and "stage0 products" not in failed


def stored(bundle, name):
    model = onnx.load(bundle.folder / "graphs/stage0.int8.onnx", load_external_data=False)
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    place, dtype = onnx.external_data_helper.ExternalDataInfo(tensor), tensor.data_type
    path, dtype = bundle.folder / "graphs" / place.location, onnx.helper.tensor_dtype_to_np_dtype(dtype)
    return np.memmap(path, dtype, "r+", place.offset or 0, tuple(tensor.dims))


def scale_by_a_thousandth(bundle):
    stored(bundle, f"{DOWN}.scales")[5] *= 1.001


def change_one_code(bundle):
    stored(bundle, f"{DOWN}.codes")[3, 4] ^= 1


def share_one_scale_among_tokens(bundle):
    def change(graph):
        index, node = next((i, node) for i, node in enumerate(graph.node) if node.op_type == "Quantise")
        codes, shared = node.output
        node.output[:] = "own_codes", "own_scales"
        recoding = [
            onnx.helper.make_node(
                "Constant", [], ["zero"], value=onnx.numpy_helper.from_array(np.uint8(128))
            ),
            onnx.helper.make_node("Constant", [], ["one"], value_float=1.0),
            onnx.helper.make_node("DequantizeLinear", ["own_codes", "one", "zero"], ["signed"]),
            onnx.helper.make_node("Mul", ["signed", "own_scales"], ["values"]),
            onnx.helper.make_node("ReduceMax", ["own_scales"], [shared]),
            onnx.helper.make_node("Div", ["values", shared], ["rescaled"]),
            onnx.helper.make_node("QuantizeLinear", ["rescaled", "one", "zero"], [codes]),
        ]
        for added in reversed(recoding):
            graph.node.insert(index + 1, added)

    edit_graph(bundle, "stage0", change, ["int8"])


@pytest.mark.parametrize("fault", [scale_by_a_thousandth, change_one_code, share_one_scale_among_tokens])
def test_a_fault_that_the_answers_hide_fails_its_product(bundle, tmp_path, int8_only, fault):
    fault(copy_of(bundle, tmp_path / "copy"))
    verification = verify(reseal(tmp_path / "copy").folder, VerifyOptions("cpu", "fast"))
    assert failures(verification) == ["stage0 products"]
    assert (DOWN in verification.first_failure.detail) == (fault is not share_one_scale_among_tokens)


def test_one_wrong_row_of_the_table_fails_although_no_case_looks_it_up(bundle, tmp_path, int8_only):
    copy = copy_of(bundle, tmp_path / "bundle")
    used = np.concatenate([case.token_ids for case in read_frozen(copy.folder / "frozen").cases])
    token = np.setdiff1d(np.arange(copy.manifest.backbone.vocab_size), used)[-1]
    model = onnx.load(copy.folder / "graphs/input.int8.onnx", load_external_data=False)
    codes = next(tensor for tensor in model.graph.initializer if tensor.name.endswith(".codes"))
    place = onnx.external_data_helper.ExternalDataInfo(codes)
    table = np.memmap(
        copy.folder / "graphs" / place.location, np.int8, "r+", place.offset or 0, tuple(codes.dims)
    )
    table[token] = np.roll(table[token], 1)
    table.flush()
    verification = verify(reseal(copy.folder).folder, VerifyOptions("cpu", "fast"))
    assert (
        failures(verification) == ["embedding tables"]
        and f"row {token} of" in verification.first_failure.detail
    )


def test_the_known_answer_refuses_wrong_int8_weights(bundle, tmp_path):
    stored(copy_of(bundle, tmp_path / "copy"), f"{DOWN}.scales")[:] *= -30
    with pytest.raises(s1rt.BackendError, match="known-answer check"):
        s1rt.load(reseal(tmp_path / "copy").folder, precision="int8")


def test_bench_takes_batch_lines_and_counts_the_computed_tokens(bundle, tmp_path, capfd):
    guard = json.loads((bundles.FIXTURES.parent / "benchmarks/workloads/guard.json").read_bytes())
    del guard["model"]
    (tmp_path / "line.jsonl").write_text(json.dumps({"id": 1, **guard}))
    options = "--precision", "int8", "--threads", 1, "--runs", 1, "--clients", 1
    result = found(capfd, "bench", bundle.folder, tmp_path / "line.jsonl", *options)
    assert result["precision"] == "int8" and result["hardware"].endswith("1 threads")
    assert result["timings"][0]["tokens"] == 885  # of 929, since the last ones of each block are never read


def test_int8_changes_at_most_one_in_a_hundred_of_the_toys_decisions(tmp_path, capfd):
    toy = bundles.exported(bundles.TOY, tmp_path / "toy", precision="int8").folder
    traffic, lines = tmp_path / "traffic.jsonl", (bundles.FIXTURES / "demo/test.jsonl").read_bytes()
    traffic.write_bytes(b"\n".join(lines.splitlines()[:150]))  # 450 decisions
    result = found(capfd, "compare", toy, toy, traffic, "--old-precision", "fp32", "--new-precision", "int8")
    assert result["changed_fraction"] <= 0.01
