import base64
import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image
from scipy.special import logit

import s1rt
from s1rt.engines.slim import slim
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.files.digests import records_of
from tests.support.bundles import FIXTURES
from tests.support.commands import run
from tests.support.labelled import found, write_lines

VELA, CUA = FIXTURES / "format-1", FIXTURES / "format-1-cua"


def test_a_slim_bundle_answers_with_what_was_fitted(capfd, answered, labelled, tmp_path):
    source = slim(Bundle.open(VELA), tmp_path / "slim", "cpu").folder
    result = found(
        capfd, "calibrate", source, labelled, "-o", tmp_path / "out", "--report", tmp_path / "report"
    )
    choice, span = result["temperatures"]["choice"], result["temperatures"]["span"]
    assert (choice["questions"], choice["rows"]) == (["team", "urgent"], 2 * result["fitting_rows"])
    assert result["held_out"]["team"]["rows"] == result["held_out_rows"] == 64 - result["fitting_rows"]
    assert result["thresholds"]["pii"]["status"] == "fitted"
    assert result["thresholds"]["caller:urgent"]["status"] != "fitted"

    line, before = answered[0]
    with s1rt.load(tmp_path / "out", "cpu") as model:
        after = model.system_one(line["state"], line["questions"])
        assert model.digest == result["digest"] != result["run"]["digest"]
    old, new = (logit(response["answers"]["pii"]["noul"]) for response in (before, after))
    assert new == pytest.approx(old * span["old"] / span["new"], abs=1e-5) != old
    assert after["thresholds"]["pii"] == pytest.approx(result["thresholds"]["pii"]["new"])


def test_cua_s1_gains_a_temperature(capfd, tmp_path):
    request = json.loads((CUA / "frozen/0.json").read_text())["request"]
    question = request["questions"]["next"]
    lines = [
        request | {"state": {"image": image}, "expected": {"next": "cancel" if number % 4 else "save"}}
        for number, image in enumerate(screenshots(56))
    ]
    result = found(capfd, "calibrate", CUA, write_lines(tmp_path / "l.jsonl", lines), "-o", tmp_path / "out")
    fit = result["temperatures"]["choice"]
    assert (fit["old"], fit["status"], result["thresholds"]) == (1, "fitted", {})
    odds = []
    for folder in (CUA, tmp_path / "out"):
        with s1rt.load(folder, "cpu") as model:
            save, cancel = model.system_one(request["state"], {"next": question})["answers"]["next"][
                "probabilities"
            ].values()
        odds.append(np.log(save / cancel))
    assert odds[0] / odds[1] == pytest.approx(fit["new"], rel=1e-4)


def screenshots(count):
    """The frozen screenshot, with a different pixel each time."""
    url = json.loads((CUA / "frozen/0.json").read_text())["request"]["state"]["image"]
    header, data = url.split(",")
    for number in range(count):
        image = Image.open(io.BytesIO(base64.b64decode(data)))
        image.putpixel((number, 0), (1, 2, 3))
        image.save(saved := io.BytesIO(), "PNG")
        yield f"{header},{base64.b64encode(saved.getvalue()).decode()}"


def test_too_few_rows_give_no_bundle(capfd, answered, tmp_path):
    path = write_lines(tmp_path / "l.jsonl", [line for line, _ in answered[:8]])
    result = run(capfd, "calibrate", VELA, path, "-o", tmp_path / "out", "--backend", "cpu")
    assert result.status == 1
    assert "The choice temperature is declined. Too few answers" in result.out
    assert not (tmp_path / "out").exists()


def test_one_row_many_times_over_cannot_both_fit_and_judge(capfd, answered, tmp_path):
    line = answered[0][0] | {"questions": {"team": answered[0][0]["questions"]["team"]}}
    path = write_lines(tmp_path / "l.jsonl", [line | {"expected": {"team": name}} for name in "aaabc" * 8])
    result = found(capfd, "calibrate", VELA, path, "-o", tmp_path / "out", status=1)
    assert {result["fitting_rows"], result["held_out_rows"]} == {0, 40}


@pytest.mark.parametrize(
    ("output", "cause"), [("source", "bundle itself"), ("source/in", "bundle itself"), ("", "exists")]
)
def test_the_output_replaces_nothing_of_value(capfd, labelled, tmp_path, output, cause):
    shutil.copytree(VELA, tmp_path / "source")
    before = records_of(tmp_path)
    result = run(capfd, "calibrate", tmp_path / "source", labelled, "-o", tmp_path / output)
    assert result.status == 2
    assert cause in result.err and "Rows" not in result.err
    assert records_of(tmp_path) == before
