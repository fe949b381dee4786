"""Upstream's recordings, against bundles of the tiny checkpoint with each adapter."""

import base64
import io
import os
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from safetensors.numpy import load_file

import s1rt
from s1rt.engines.kernels.launches import launches_of
from s1rt.runtime.backends.contract import Program, Step
from s1rt.runtime.families.letters import LetterReadout
from s1rt.runtime.plan import Block, Tree
from s1rt.store.frozen.read import read_frozen
from tests.support import bundles
from tests.support.cua_cases import (
    CASES,
    COMBINING_MARKS,
    FIXTURES,
    IMAGE_CASES,
    UNSAFE,
    load_case,
    planner_for,
    recorded_response,
)
from tests.support.runners import BF16_FORMS, STAND_INS, rebuilt, running
from tests.support.stand_in import stand_in_device
from tests.support.stand_in_cuda import Counts
from tests.support.trees import ints
from tests.support.vela_cases import assert_same

pytestmark = pytest.mark.slow

TOLERANCE = 1e-4
TWO_SPANS = load_file(FIXTURES / "cases/language/two-spans.safetensors")
BOUNDARY = Path(os.environ.get("S1RT_EXTRA_FIXTURES", "absent")) / "cua/boundary/tensors"


@pytest.fixture(scope="module")
def bundle_for(cua_text_bundle, cua_image_bundle):
    return {"text": cua_text_bundle, "multimodal": cua_image_bundle}


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=TOLERANCE, equal_nan=False, strict=True)


def answered(runner, name):
    """A case, its plan, and the logits for the ids that were recorded."""
    case = load_case(name)
    plan = planner_for(case["adapter"], legacy=name in UNSAFE).plan(case["request"])
    if name != COMBINING_MARKS:
        return case, plan, runner.run(plan.trees)
    (recorded,) = case["questions"].values()
    ids = ints(recorded["token_ids"])
    readout = LetterReadout(len(ids) - 1, len(recorded["letter_logits"]))
    return case, plan, runner.run([Tree(ids, (Block("q", ids[:0], readout),))])


def features_of(runner, request):
    call = planner_for("multimodal").plan(request).trees[0].image.features
    return runner.backend.run(Program((Step(call.graph, call.inputs, "features"),), ("features",)))[
        "features"
    ]


def two_spans_through(model):
    return model.hidden_states(*(TWO_SPANS[key] for key in ("input_ids", "image_features", "position_ids")))


@pytest.mark.parametrize("form", ["cpu", *STAND_INS])
@pytest.mark.parametrize("mode", CASES)
def test_every_case_gives_the_recorded_logits_and_answers(bundle_for, mode, form, subtests):
    with running(bundle_for[mode], form) as runner:
        for name in CASES[mode]:
            with subtests.test(name):
                case, plan, logits = answered(runner, name)
                assert_same(plan.respond(logits)["answers"], case["response"]["answers"], TOLERANCE)
                if "questions" in case:
                    for actual, recorded in zip(logits, case["questions"].values(), strict=True):
                        assert_close(actual, np.float32(recorded["letter_logits"]))


@pytest.mark.parametrize("form", BF16_FORMS)
@pytest.mark.parametrize("mode", CASES)
def test_bf16_passes_upstreams_gate_on_every_case(bundle_for, mode, form):
    drift = max(load_case(name)["bf16"]["max_probability_difference"] for name in CASES[mode])
    errors = []
    with running(bundle_for[mode], form) as runner:
        for name in CASES[mode]:
            case, plan, logits = answered(runner, name)
            answers = plan.respond(logits)["answers"]
            for question, recorded in case["response"]["answers"].items():
                expected, actual = recorded["probabilities"], answers[question]["probabilities"]
                errors += [abs(actual[option] - expected[option]) for option in expected]
                best, second, *_ = sorted([*expected.values(), 0], reverse=True)
                assert best - second < 0.05 or answers[question]["choice"] == recorded["choice"], name
    assert TOLERANCE < np.max(errors) <= 2 * drift + 0.01


@pytest.mark.parametrize("form", ["cpu", "stand-in"])
def test_the_vision_tower_gives_the_features_of_stock_transformers(cua_image_bundle, form):
    cases = read_frozen(cua_image_bundle.folder / "frozen").cases
    with running(cua_image_bundle, form) as runner:
        for case in cases:
            assert_close(features_of(runner, case.request), case.recordings["vision"].values)


@pytest.mark.skipif(not BOUNDARY.is_dir(), reason="needs S1RT_EXTRA_FIXTURES")
@pytest.mark.parametrize("form", ["cpu", "stand-in"])
def test_the_vision_tower_gives_upstreams_features(cua_image_bundle, form):
    with running(cua_image_bundle, form) as runner:
        for name in IMAGE_CASES:
            recorded = load_file(BOUNDARY / f"{name.removeprefix('image-')}-0.safetensors")
            assert_close(features_of(runner, load_case(name)["request"]), recorded["image_features"])


def test_loaded_models_give_whole_responses_and_the_states_of_two_image_spans(bundle_for):
    for name in ("text-goals", "image-two-questions"):
        case = load_case(name)
        bundle = bundle_for[case["adapter"]]
        with s1rt.load(bundle.folder, "cpu") as model:
            assert_same(model.system_one_request(case["request"]), recorded_response(case, bundle), TOLERANCE)
            if case["adapter"] == "multimodal":
                assert_close(two_spans_through(model), TWO_SPANS["all_hidden_states"][0])


def test_hidden_states_refuses_what_a_gpu_would_read_out_of_bounds_before_any_pass(cua_image_bundle):
    ids, features, positions = (TWO_SPANS[key] for key in ("input_ids", "image_features", "position_ids"))
    backbone = cua_image_bundle.manifest.backbone
    refusals = [
        (422, ids, features[1:], positions),
        (422, ids, features[:, 1:], positions),
        (422, ids, features, positions[..., 1:]),
        (422, [backbone.vocab_size]),
        (413, [0] * (backbone.max_tokens + 1)),
    ]
    with s1rt.load(cua_image_bundle.folder, "cpu") as model:
        before = model.counters
        for status, *arguments in refusals:
            with pytest.raises(s1rt.RequestError) as refusal:
                model.hidden_states(*arguments)
            assert refusal.value.status == status
        assert model.counters == before


def test_tensorrt_answers_image_text_image_with_nothing_stale_and_one_transfer_each_way(cua_image_bundle):
    large, small = load_case("image-wide"), load_case("image-two-questions")
    text = np.arange(cua_image_bundle.manifest.backbone.max_tokens) % 1000  # the longest profile, in full
    with s1rt.load(cua_image_bundle.folder, "cpu") as model:
        text_states = model.hidden_states(text)
    with (
        stand_in_device(cua_image_bundle, settled=True) as gpu,
        s1rt.load(cua_image_bundle.folder, "tensorrt") as model,
    ):
        assert_same(
            model.system_one_request(large["request"]), recorded_response(large, cua_image_bundle), TOLERANCE
        )
        assert_close(model.hidden_states(text), text_states)
        assert_close(two_spans_through(model), TWO_SPANS["all_hidden_states"][0])
        for case in (small, large):
            gpu.reset_counts()
            assert_same(
                model.system_one_request(case["request"]),
                recorded_response(case, cua_image_bundle),
                TOLERANCE,
            )
            build = cua_image_bundle.manifest.build
            mixers = [graph.mixer for graph in cua_image_bundle.manifest.split_graphs if graph.mixer]
            enqueues = len(build.engines) + sum(len(launches_of(mixer)) for mixer in mixers)
            assert gpu.counts == Counts(
                allocations=0, uploads=1, downloads=1, synchronises=1, enqueues=enqueues
            )


def test_an_800_token_image_fits_engines_that_were_built_for_1000_tokens(cua_image_bundle, tmp_path):
    side = planner_for("multimodal").config.vision.token_side
    pixels = np.random.default_rng(0).integers(0, 256, (25 * side, 32 * side, 3), np.uint8)
    PIL.Image.fromarray(pixels).save(png := io.BytesIO(), "PNG")
    request = load_case("image-small")["request"]
    request["state"] = {"image": "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()}
    bundle = rebuilt(cua_image_bundle, tmp_path, max_tokens=1000)
    with s1rt.load(bundle.folder, "cpu") as model:
        assert len(model.planner.plan(request).trees[0].image.tokens) == 800
        expected = model.system_one_request(request)
    with stand_in_device(bundle), s1rt.load(bundle.folder, "tensorrt") as model:
        assert_same(model.system_one_request(request), expected, TOLERANCE)


@pytest.mark.parametrize("form", ["cpu", "twin"])
@pytest.mark.parametrize("passes", [1, 2])
def test_questions_share_their_prefix_and_one_run_of_the_tower(cua_image_bundle, form, passes, monkeypatch):
    case = load_case("image-two-questions")
    plan = planner_for("multimodal").plan(case["request"])
    lengths, shared = [len(prompt.ids) for prompt in plan.prompts], len(plan.trees[0].prefix)
    graphs = []
    with running(cua_image_bundle, form, max_tokens=max(lengths) if passes == 2 else None) as runner:
        run = runner.backend.run
        monkeypatch.setattr(
            runner.backend, "run", lambda p: graphs.extend(s.graph for s in p.steps) or run(p)
        )
        assert_same(plan.respond(runner.run(plan.trees)), case["response"], TOLERANCE)
    assert (graphs.count("vision"), runner.counters.passes) == (1, passes)
    assert runner.counters.tokens == sum(lengths) - shared * (2 - passes)


def test_max_pixels_admits_a_full_hd_screenshot_and_it_equals_stock_transformers(cua_image_bundle, tmp_path):
    from s1rt.engines.build.build import build
    from s1rt.export.exporter import export
    from s1rt.export.families.open import open_checkpoint
    from s1rt.export.reference.freeze import freeze

    patches = np.random.default_rng(0).integers(0, 256, (27, 48, 3), np.uint8)
    PIL.Image.fromarray(patches.repeat(40, 0).repeat(40, 1)).save(png := io.BytesIO(), "PNG")
    request = load_case("image-small")["request"]
    request["state"] = {"image": "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()}
    with s1rt.load(cua_image_bundle.folder, "cpu") as model, pytest.raises(s1rt.RequestError, match="pixels"):
        model.system_one_request(request)

    adapter = str(bundles.CUA_ADAPTERS / "multimodal")
    checkpoint = open_checkpoint(
        str(bundles.CUA_BASE), family="cua-s1", adapter=adapter, max_pixels=1920 * 1080
    )
    freeze(checkpoint, tmp_path / "frozen", requests={"full HD": request})
    (frozen,) = read_frozen(tmp_path / "frozen").cases
    bundle = build(export(checkpoint, tmp_path / "bundle"))
    assert bundle.manifest.build.profiles[-1].limits["image_tokens"] >= 60 * 34
    with s1rt.load(bundle.folder, "cpu") as model:
        assert_same(model.system_one_request(request), frozen.response, TOLERANCE)
