"""The published runtime's recorded answers on the tiny Vela checkpoint, and ways to replay them."""

import json
import math
import shutil
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from s1rt.runtime.families.registry import VELA
from s1rt.runtime.families.vela.readouts import OptionReadout

FIXTURES = Path(__file__).parents[2] / "fixtures" / "vela"
TINY = FIXTURES / "tiny"


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


CASES = sorted(path.stem for path in (FIXTURES / "cases").glob("*.safetensors"))
ERRORS = read(FIXTURES / "cases" / "errors.json")["errors"]
METHOD_CALLS = read(FIXTURES / "cases" / "methods.json")["calls"]


@dataclass(frozen=True)
class Case:
    name: str
    overrides: dict
    request: dict
    response: dict
    """As recorded, with the `x_` fields that the recorded rows and request imply. So is `predict`."""
    predict_request: dict
    predict: dict
    rows: list
    tensors: dict


def load_case(name):
    case = read(FIXTURES / "cases" / f"{name}.json")
    if truncated := _recorded_truncation(case):
        case["response"]["x_truncated"] = case["predict"]["meta"]["x_truncated"] = truncated
    if inputs := _recorded_span_inputs(case):
        case["response"]["x_span_inputs"] = inputs
    keys = ("name", "overrides", "request", "response", "predict_request", "predict", "rows")
    return Case(*(case[key] for key in keys), load_file(FIXTURES / "cases" / f"{name}.safetensors"))


def _recorded_span_inputs(case):
    """A span question reads the key that it names, or else the keys of its recorded part."""
    state, inputs = case["request"]["state"], {}
    parts = {part["type"]: part["text"] for part in case["predict_request"]["parts"]}
    if isinstance(state, str) and list(parts.values()) == [state]:
        return inputs
    values = json.loads(state) if isinstance(state, str) else state
    values = values if isinstance(values, dict) else {"request": values}
    known = {"request": "user", "user": "user", "prompt": "user", "answer": "answer", "response": "answer"}
    roles = {key: known.get(key.lower(), "context") for key in values}
    keys = [key for role in parts for key in values if roles[key] == role]
    for answer in case["predict"]["answers"]:
        if part := answer.get("target_part"):
            over = case["request"]["questions"][answer["id"]].get("over")
            read = [over] if over in keys else [key for key in keys if roles[key] == part]
            left = [key for key in keys if key not in read]
            inputs[answer["id"]] = {
                "part": part,
                "read": read,
                "left": left,
                "parsed": isinstance(state, str),
            }
    return inputs


def _recorded_truncation(case):
    totals = case["predict"]["meta"]["tokens"]
    targets = {answer["id"]: answer.get("target_part") for answer in case["predict"]["answers"]}
    losses = []
    for row in case["rows"]:
        if any(block.get("used", True) for block in row["blocks"]):
            losses.append({role: totals[role] - kept for role, kept in row["kept_tokens"].items()})
        target = targets[row["blocks"][-1]["question"]]
        offered, seen = set(), set()
        for window in row["windows"]:
            (start, end), kept = window["token_range"], window["kept_tokens"]
            offered.update(range(start, end))
            seen.update(range(start, start + kept[target]))
            losses.append({role: totals[role] - kept[role] for role in kept if role != target})
        losses.append({target: len(offered - seen)})
    worst = {role: max(loss.get(role, 0) for loss in losses) for role in totals}
    return {role: lost for role, lost in worst.items() if lost}


def write_model_files(folder, overrides):
    """Write the tiny checkpoint's config, calibration and tokenizer, with a case's overrides."""
    config, calibration = read(TINY / "config.json"), read(TINY / "calibration.json")
    config["max_length"] = overrides.get("max_length", config["max_length"])
    for key in overrides.get("calibration_without", ()):
        del calibration[key]
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "calibration.json").write_text(json.dumps(calibration))
    shutil.copyfile(TINY / "tokenizer.json", folder / "tokenizer.json")


def planner_for(overrides=None, **options):
    """The tiny checkpoint's planner, with a case's overrides and `VelaPlanner.open`'s options."""
    return _planner(json.dumps(overrides or {}), **options)


@cache
def _planner(overrides, **options):
    overrides = json.loads(overrides)
    graphs = ["candidate", "span_router", *["span_broad"] * overrides.get("broad_head", True)]
    options.setdefault("noul_calibration", overrides.get("noul_calibration", False))
    with tempfile.TemporaryDirectory() as folder:
        write_model_files(Path(folder), overrides)
        return VELA.open_planner(Path(folder), graphs, options.pop("legacy", False), **options)


def blocks_of(trees):
    return [block for tree in trees for block in tree.blocks]


def recorded_logits(case, plan):
    """One array per block of the plan."""
    return replay(case, plan.trees)


def replay(case, trees):
    def key(name):
        question, _, number = name.removesuffix(")").partition(" (window ")
        return f"window_logits/{int(number) - 1}/{question}" if number else f"logits/{name}"

    return [case.tensors[key(block.name)] for block in blocks_of(trees)]


def logit_shape(block):
    readout = block.readout
    if isinstance(readout, OptionReadout):
        return (len(readout.entries),)
    return len(readout.words), len(readout.label_ranges)


def random_logits(trees, seed=0):
    generator = np.random.default_rng(seed)
    return [generator.normal(-1, 2, logit_shape(block)).astype(np.float32) for block in blocks_of(trees)]


def assert_same(actual, expected, tolerance, path="$"):
    """Equal structure, key order and discrete values; floats within `tolerance`, and never NaN."""
    assert type(actual) is type(expected), f"{path}: {actual!r} is not of the type of {expected!r}"
    if isinstance(expected, dict):
        assert list(actual) == list(expected), f"{path}: keys {list(actual)} are not {list(expected)}"
        for key, value in expected.items():
            assert_same(actual[key], value, tolerance, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), f"{path}: {len(actual)} items, not {len(expected)}"
        for index, value in enumerate(expected):
            assert_same(actual[index], value, tolerance, f"{path}[{index}]")
    elif isinstance(expected, float):
        assert math.isfinite(actual) and abs(actual - expected) <= tolerance, (
            f"{path}: {actual} is not {expected}"
        )
    else:
        assert actual == expected, f"{path}: {actual!r} is not {expected!r}"
