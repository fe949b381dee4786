"""Random requests for Decider, what the publisher's package makes of them, and how ours is held to that.

A case is {"settings", "load", "method", "arguments", "keywords"}: changes to decider_config.json, the options
to load with, and a call. Its recording adds "prompts", the token ids of each, and "result".
"""

import json
import random
import shutil
import tempfile
import warnings
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from s1rt.runtime.families.decider.model import DeciderModel
from s1rt.runtime.families.decider.request import read_plain
from tests.support.bundles import FIXTURES

DECIDER = FIXTURES / "decider"
LAYOUTS = ("plain", "chat")

_WORDS = (
    *("card", "charged twice", "parcel", "refund", "Save", "the invoice", "42", "-7", "3.50", "it's", "(A)"),
    *(
        "Zoë",
        "灯坏了",
        "🙂",
        "x\u0301",
        "e\u0301",
        "\n",
        "\n\n",
        "\r\n",
        "  ",
        "\t",
        ".",
        "?",
        ":",
        '"',
        "\\",
    ),
    *("<|im_end|>", "<think>", "<|audio_pad|>", "Answer: (", "{}"),
)
_NONES = ("none", " N/A ", "None of the above, sorry", "none of these", "nonesuch")
_SETTINGS = (
    {},
    {"neutralize_none": True, "isolated_levels": False, "version": 12},
    {"neutralize_none": None, "isolated_levels": 1, "temperature": "0.7", "temperature_by_type": None},
    {"temperature_by_type": {"noul": 2.2, "score": 0.4}, "temperature_schema_first": 9},
    {"temperature_by_type": {}, "temperature_by_options": {"a": 2.5, "b": -0.6, "min": 0.5}},
    {"temperature_by_type": None, "temperature_by_options": {"a": 0.5, "b": 0.3}},
)
_LOADS = ({}, {}, {}, {"temperature": 1.7}, {"temperature": 2, "temperature_by_type": {"choice": 0.6}})


def random_cases(seed, count):
    rng = random.Random(seed)

    def text(most=6):
        return rng.choice(("", " ")).join(rng.choices(_WORDS, k=rng.randint(1, most)))

    def value(depth=2):
        match rng.randrange(6 if depth else 3):
            case 0 | 1:
                return text(3)
            case 2:
                return rng.choice((None, True, 0, 1.5, 1e30))
            case 3 | 4:
                return [value(depth - 1) for _ in range(rng.choice((0, 2, 7, 8) if depth == 2 else (1, 8)))]
        return {rng.choice((text(2), "_index", "value")): value(depth - 1) for _ in range(rng.randrange(4))}

    def content():
        return text() if rng.random() < 0.8 else value(1)

    def names(size):
        plain = [f"{text(1)}{number}" for number in range(size)]
        plain[rng.randrange(size)] = rng.choice(_NONES)
        return plain

    def question(kind, options):
        fields = {rng.choice(("instructions", "instructions", "question")): content()}
        if kind == "choice":
            described = {
                name: rng.choice((None, "", content())) if options < 30 else None for name in names(options)
            }
            criteria = rng.choice((described, described, [*list(described)[1:], 7]))
        elif kind == "score":
            levels = [rng.choice((content(), f" {n} : {text(2)}")) for n in range(rng.choice((2, 3, 10)))]
            criteria = rng.choice((levels, {str(12 - 2 * n): level for n, level in enumerate(levels)}))
            fields |= rng.choice(({}, {}, {"isolated": False}))
        else:
            criteria = rng.choice(
                (None, {}, {"true": text()}, {"false": text(), "true": content(), "other": 1})
            )
            if criteria and rng.random() < 0.5:
                fields = rng.choice(({}, {"instructions": None}, {"instructions": ""}))
        typed = {} if kind == "choice" and rng.random() < 0.2 else {"type": kind}
        return typed | fields | {rng.choice(("criteria", "criteria", "options")): criteria}

    def call(number):
        sizes = (2, 3, 10, 11, 28)
        if number % 4 == 3:
            asked = [
                {"question": text(), "options": names(rng.choice(sizes))} for _ in range(rng.randint(1, 3))
            ]
            return "decide", [text(20), asked], rng.choice(({}, {"max_ctx_tokens": 9}))
        kinds = rng.choices(("choice", "choice", "score", "score", "noul", "bool"), k=rng.randint(1, 3))
        asked = {f"q{n}": question(kind, rng.choice(sizes)) for n, kind in enumerate(kinds)}
        keywords = ({}, {}, {}, {"independent": False}, {"isolated": True}, {"max_state_tokens": 7})
        state = rng.choice((text(20), value(), {"ticket": value()}, ""))
        return (
            "system_one",
            [state, asked if number else {"q": question("choice", 255)}],
            rng.choice(keywords),
        )

    for number in range(count):
        method, arguments, keywords = call(number)
        load = rng.choice(_LOADS) | rng.choice(({}, {"abstain_below": 0.6}))
        settings = _SETTINGS[number % 7 % len(_SETTINGS)]
        yield {
            "settings": settings,
            "load": load,
            "method": method,
            "arguments": arguments,
            "keywords": keywords,
        }


def recorded_cases(layout):
    return [json.loads(line) for line in (DECIDER / f"cases/{layout}.jsonl").read_bytes().splitlines()]


def _settings_of(layout, case):
    return json.loads((DECIDER / layout / "decider_config.json").read_bytes()) | case["settings"]


@cache
def _package(layout, settings, load):
    """Load the package's model from a local folder, which keeps it from asking the Hub."""
    from decider.infer import Decider

    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(DECIDER / layout, Path(scratch) / layout, copy_function=shutil.copyfile)
        (folder / "decider_config.json").write_text(settings)
        return Decider(str(folder), device="cpu", **json.loads(load))


def record(layout, case):
    """Run a case on the publisher's package."""
    package = _package(layout, json.dumps(_settings_of(layout, case)), json.dumps(case["load"]))
    arguments, keywords = case["arguments"], case["keywords"]
    if case["method"] == "decide":
        items = package._decide_items([arguments], **keywords)[-1]
    else:
        items = package._system_one_items(*arguments, **keywords)[-1]
    prompts = [{"ids": item["ids"], "slots": item["slots"]} for item in items]
    return case | {"prompts": prompts, "result": getattr(package, case["method"])(*arguments, **keywords)}


def assert_as_recorded(model, layout, case):
    """Our model, with the case's settings, must have the package's token ids and its answers."""
    from s1rt.export.families.decider.settings import PublishedSettings
    from s1rt.runtime.files.text import convert_settings

    settings = convert_settings(_settings_of(layout, case), PublishedSettings, Path()).answering
    planner = replace(model.planner, config=replace(model.planner.config, settings=settings))
    planner = planner.with_options(**case["load"], overflow="truncate")
    (first, questions), keywords = case["arguments"], case["keywords"]
    if case["method"] == "decide":
        limited = planner.with_options(max_state_tokens=keywords.get("max_ctx_tokens", 1536))
        plan = limited.plan_request(read_plain(first, questions, limited.options))
    else:
        plan = planner.with_options(**keywords).plan({"state": first, "questions": questions})
    ours = [([*plan.trees[0].prefix, *block.ids], block.readout.last) for block in plan.trees[0].blocks]
    assert ours == [(prompt["ids"], slot) for prompt in case["prompts"] for slot in prompt["slots"]]

    with warnings.catch_warnings(record=True, action="always") as warned:
        result = getattr(DeciderModel(planner, model.scheduler), case["method"])(first, questions, **keywords)
    if case["method"] == "decide":
        assert [warning.filename for warning in warned] == [__file__] * plan.truncated
        _assert_same(result, case["result"], tolerance=lambda key: 2e-5)
    else:
        assert bool(result.pop("x_truncated", None)) == plan.truncated
        assert_rounds_to(planner.with_options(rounded=False), model, case, result)


def assert_rounds_to(exact_planner, model, case, response):
    """The package's numbers must be ours, rounded. 2e-5 is left for FP32, which may cross an edge."""
    exact = DeciderModel(exact_planner, model.scheduler).system_one(*case["arguments"], **case["keywords"])
    exact.pop("x_truncated", None)
    _assert_same(exact, case["result"], tolerance=lambda key: 2e-5 + (5e-3 if key == "score" else 5e-5))
    _assert_same(response, exact, tolerance=lambda key: 1e-9 + (5e-3 if key == "score" else 5e-5))
    for answer in response["answers"].values():
        for key, value in answer.items():
            assert not isinstance(value, float) or value == np.round(value, 2 if key == "score" else 4)


def _assert_same(ours, theirs, tolerance, key=None):
    assert type(ours) is type(theirs), (key, ours, theirs)
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs)
        for name in theirs:
            _assert_same(ours[name], theirs[name], tolerance, name)
    elif isinstance(theirs, list):
        for mine, other in zip(ours, theirs, strict=True):
            _assert_same(mine, other, tolerance, key)
    else:
        assert ours == (pytest.approx(theirs, abs=tolerance(key)) if isinstance(theirs, float) else theirs), (
            key
        )
