"""Holds a loaded classifier to transformers' pipelines, which are the family's oracle."""

import warnings

import pytest

TOLERANCE = 1e-4
_TASKS = {"tokens": "token-classification", "nli": "zero-shot-classification"}


def assert_as_pipeline(model, checkpoint, texts):
    """Long texts are cut on both sides, but for a tagger's, which must fit."""
    import transformers

    task = model.planner.config.task
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    pipeline = transformers.pipeline(
        _TASKS.get(task, "text-classification"), str(checkpoint), tokenizer=tokenizer
    )
    found = [
        {"tokens": _entities, "nli": _zero_shot}.get(task, _labels)(model, pipeline, text) for text in texts
    ]
    assert any(found)


def _ask(model, text, **question):
    return model.system_one(text, {"q": {"overflow": "truncate", **question}})


def _probabilities(response):
    return (response.get("sets") or response["answers"])["q"]["probabilities"]


def _labels(model, pipeline, text):
    expected = {each["label"]: each["score"] for each in pipeline(text, top_k=None, truncation=True)}
    assert _probabilities(_ask(model, text, preset="labels")) == pytest.approx(expected, abs=TOLERANCE)
    label = next(iter(expected))
    assert _ask(model, text, preset=label)["answers"]["q"]["noul"] == pytest.approx(
        expected[label], abs=TOLERANCE
    )
    return expected


def _zero_shot(model, pipeline, text):
    def expected(names, template, **options):
        result = pipeline(text, names, hypothesis_template=template, **options)
        return pytest.approx(dict(zip(result["labels"], result["scores"], strict=True)), abs=TOLERANCE)

    names, about = ["billing", "a late parcel", "x"], "This text is about {}."
    assert _probabilities(_ask(model, text, type="choice", criteria=names)) == expected(names, about)
    answered = _ask(model, text, type="set", criteria=names, x_hypothesis="It is {}!")
    assert _probabilities(answered) == expected(names, "It is {}!", multi_label=True)
    levels = _probabilities(_ask(model, text, type="score", criteria=names))
    assert dict(zip(names, levels.values(), strict=True)) == expected(names, "{}")
    noul = _ask(model, text, type="noul", instructions="Money is owed.")["answers"]["q"]["noul"]
    assert {"Money is owed.": noul} == expected(["Money is owed."], "{}")
    return levels


def _entities(model, pipeline, text):
    with warnings.catch_warnings(action="ignore"):  # that it finds words by their spaces
        entities = pipeline(text, aggregation_strategy="first")
    expected = [
        (
            each["entity_group"],
            text.index(word, each["start"]),
            word,
            pytest.approx(each["score"], abs=TOLERANCE),
        )
        for each in entities
        if (word := text[each["start"] : each["end"]].strip())
    ]
    spans = _ask(model, text, preset="labels")["spans"]["q"]
    assert [(span["label"], span["start"], span["text"], span["probability"]) for span in spans] == expected
    return spans
