"""The published files of all three sizes, and recordings of the real 0.8B model."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from benchmarks.qwen_vocabulary import with_real_vocabulary
from benchmarks.random_checkpoint import vela_tensors
from s1rt.runtime.families.registry import VELA
from s1rt.runtime.families.vela.config import read_calibration, read_config
from s1rt.runtime.families.vela.predict import write_result
from s1rt.runtime.families.vela.samples import samples
from tests.support.vela_cases import TINY, assert_same, blocks_of, read

EXTRA = Path(os.environ.get("S1RT_EXTRA_FIXTURES", "absent")) / "vela"
RELEASE, PUBLISHED = EXTRA / "release", EXTRA / "published"
SIZES = ["0.8b", "4b", "9b"]
INPUT_TOKENS = {
    "Vela-2.0-0.8B-example-request-score": 228,
    "Vela-2.0-0.8B-example-request": 1041,
    "example-request-cjk": 597,
    "example-request-set-threshold": 133,
}

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not EXTRA.is_dir(), reason="needs S1RT_EXTRA_FIXTURES")]


@pytest.mark.parametrize("size", SIZES)
def test_the_config_is_read(size):
    config = read_config(RELEASE / size)
    assert config.model_name == f"vllm-sr/Vela-2.0-{size.upper()}"
    assert (config.head_dim, config.span_head.d, config.span_head.slots) == (256, 256, 64)
    assert config.max_length == 16384


@pytest.mark.parametrize("size", SIZES)
def test_the_index_lists_the_tensors_that_the_config_implies(size):
    index = read(RELEASE / size / "model.safetensors.index.json")
    tensors = vela_tensors(read(RELEASE / size / "config.json"))
    assert tensors.keys() == index["weight_map"].keys()
    assert sum(tensor.nbytes for tensor in tensors.values()) == index["metadata"]["total_size"]


@pytest.mark.parametrize(
    ("size", "spans", "value", "rule"),
    [
        ("0.8b", 0, 0.2914, "pii:length"),
        ("4b", 2, 0.5, "pii:length+sparse"),
        ("4b", 3, 0.1491, "pii:length"),
        ("9b", 6, 0.5, "pii:length+sparse"),
        ("9b", 7, 0.3354, "pii:length"),
    ],
)
def test_the_calibration_gives_its_pii_threshold(size, spans, value, rule):
    threshold = read_calibration(RELEASE / size).router_threshold("pii", ["PERSON"], 100)
    settled = threshold.after_sparse_rule(lambda probe: spans)
    assert (settled.value, settled.rule) == (pytest.approx(value), rule)


@pytest.mark.parametrize(
    ("size", "expected"),
    [("0.8b", (0.2, 0.35, 0.35)), ("4b", (0.35, 0.45, 0.55)), ("9b", (0.4, 0.45, 0.5))],
)
def test_the_calibration_gives_its_set_hallucination_and_broad_thresholds(size, expected):
    calibration = read_calibration(RELEASE / size)
    halu = calibration.router_threshold("halu", ["unsupported"], 100)
    assert (calibration.set_threshold("any"), halu.value, calibration.broad_head.threshold) == expected


@pytest.fixture(scope="module")
def planner(tmp_path_factory):
    """The 0.8B model's planner, with its whole calibration and the real vocabulary."""
    folder = tmp_path_factory.mktemp("published")
    for name in ("config.json", "calibration.json"):
        shutil.copyfile(RELEASE / "0.8b" / name, folder / name)
    (folder / "tokenizer.json").write_text(json.dumps(with_real_vocabulary(read(TINY / "tokenizer.json"))))
    return VELA.open_planner(folder, ["candidate", "span_router", "span_broad"], noul_calibration=False)


def test_the_chunk_edge_samples_reach_the_edges_with_the_real_vocabulary(planner):
    audit = samples("audit", planner)
    for length in (63, 64, 65):
        (tree,) = planner.plan(audit[f"chunk_edge_{length}"]).trees
        assert len(tree.prefix) % 64 == len(tree.blocks[0].ids) % 64 == length % 64


def logits_of(recording, plan):
    """One array per block. Recorded lines are padded to the longest, and lack the weight `set_bias`."""
    set_bias = read(PUBLISHED / "calibration-0.8b.partial.json")["_set_bias"]
    calls = recording["head_calls"]
    options = iter(line for call in calls if call["kind"] == "q" for line in call["logits"])
    spans = iter(call["logits"] for call in calls if call["kind"] == "span")
    for block in blocks_of(plan.trees):
        if hasattr(block.readout, "entries"):
            bias = np.float32(set_bias * block.readout.in_set)
            yield np.array(next(options)[: len(block.readout.entries)], np.float32) + bias
        else:
            logits = np.array(next(spans), np.float32)
            assert len(logits) == len(block.readout.words)
            yield logits


@pytest.mark.parametrize(("name", "tokens"), INPUT_TOKENS.items())
def test_a_request_counts_the_real_models_tokens(planner, name, tokens):
    recording = read(PUBLISHED / f"head-input-{name}.json")
    plan = planner.plan(recording["request"])
    usage = plan.respond(list(logits_of(recording, plan)))["usage"]
    assert usage["input_tokens"] == sum(row["n_tokens"] for row in recording["rows"]) == tokens


@pytest.mark.parametrize("name", INPUT_TOKENS)
def test_the_real_models_logits_give_its_answers(planner, name):
    recording = read(PUBLISHED / f"head-input-{name}.json")
    plan = planner.plan(recording["request"])
    assert_same(write_result(plan.layout, list(logits_of(recording, plan))), recording["predict"], 2e-6)
