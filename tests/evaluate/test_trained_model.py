"""The three commands on trained weights: the toy, with its temperature tripled."""

import json

import pytest

from s1rt.runtime.families.contract import FittedSettings
from s1rt.store.recalibration import write_recalibrated
from tests.support import toy
from tests.support.bundles import TOY
from tests.support.labelled import found, write_lines

pytestmark = pytest.mark.slow


def without_spans(path, count, folder):
    """Write the first lines of a file without the span question, which has most of the tokens."""
    lines = toy.lines(path)[:count]
    for line in lines:
        del line["questions"]["pii"], line["expected"]["pii"]
    return write_lines(folder / path.name, lines)


def test_a_tripled_temperature_shows_and_is_undone(capfd, toy_bundle, tmp_path):
    fitted = json.loads((TOY / "calibration.json").read_text())["temperature"]["choice"]
    hot = write_recalibrated(toy_bundle, FittedSettings({"choice": 3 * fitted}), tmp_path / "hot").folder
    test = without_spans(toy.TEST, 60, tmp_path)

    error = found(capfd, "eval", hot, test, "--max", "team.calibration_error=0.15", status=1)
    team = found(capfd, "compare", toy_bundle.folder, hot, test)["questions"]["team"]
    assert team["changed"] == 0 and team["movement"]["mean"] > 0.2
    assert team["labelled"]["old"]["calibration_error"] < 0.15
    assert team["labelled"]["new"]["calibration_error"] == error["questions"]["team"]["calibration_error"]

    result = found(
        capfd, "calibrate", hot, without_spans(toy.VALIDATION, 800, tmp_path), "-o", tmp_path / "out"
    )
    assert result["temperatures"]["choice"]["new"] == pytest.approx(fitted, rel=0.1)
    assert result["held_out"]["team"]["difference"]["intervals"]["log_loss"][1] < 0
