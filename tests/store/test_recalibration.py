import shutil
import tarfile

import pytest

import s1rt
from s1rt.engines.verify.calibration import frozen_planner
from s1rt.engines.verify.results import Check
from s1rt.engines.verify.verify import VerifyOptions, verify
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.families.contract import FittedSettings
from s1rt.runtime.families.vela import settings as vela_settings
from s1rt.runtime.files.digests import records_of
from s1rt.store.frozen.read import read_frozen
from s1rt.store.qualification import GpuRun, qualification_of, read_qualification, write_qualification
from s1rt.store.recalibration import read_recalibration, write_recalibrated
from tests.support.bundles import FIXTURES
from tests.support.tampering import edited_json, reseal

pytestmark = pytest.mark.slow

VELA = Bundle.open(FIXTURES / "format-1")
COLDER = FittedSettings({"choice": 0.1, "set": 0.3, "span": 0.2, "broad": 0.3}, {"pii": 0.4, "set:new": 0.6})


def failures(bundle):
    findings = frozen_planner(bundle, read_frozen(bundle.folder / "frozen"))
    return [each.detail for each in findings if isinstance(each, Check) and not each.passed]


@pytest.mark.parametrize(
    ("name", "settings"), [("format-1", COLDER), ("format-1-cua", FittedSettings({"choice": 0.1}))]
)
def test_it_verifies_on_the_frozen_tensors_and_gates_of_its_source(tmp_path, name, settings):
    once = write_recalibrated(Bundle.open(FIXTURES / name), settings, tmp_path / "once")
    twice = write_recalibrated(once, FittedSettings({"choice": 0.2}), tmp_path / "twice")
    assert records_of(twice.folder / "frozen") == records_of(FIXTURES / name / "frozen")
    assert read_recalibration(twice).originals == read_recalibration(once).originals
    verification = verify(twice.folder, VerifyOptions("cpu", "fast"))
    assert verification.passed, verification.first_failure
    assert "new calibration" in [check.place for check in verification.checks]


def test_an_edit_after_calibrating_fails(tmp_path):
    folder = write_recalibrated(VELA, COLDER, tmp_path / "out").folder
    with edited_json(folder / "model/calibration.json") as calibration:
        calibration["thresholds"]["span:toxic"] = 0.9
    assert "span:toxic is 0.9" in failures(reseal(folder))[0]


def test_calibrating_does_not_hide_an_earlier_edit(tmp_path):
    source = shutil.copytree(VELA.folder, tmp_path / "source")
    with edited_json(source / "model/calibration.json") as calibration:
        calibration["temperature"]["choice"] = 3.0
    written = write_recalibrated(reseal(source), COLDER, tmp_path / "out")
    assert verify(written.folder, VerifyOptions("cpu", "fast")).first_failure.place == "responses"


def test_a_family_that_writes_a_setting_to_no_effect_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(vela_settings, "CALIBRATION", "config.json")
    written = write_recalibrated(VELA, FittedSettings({"choice": 0.1}), tmp_path / "out")
    assert "not answered at the recorded temperature" in failures(written)[0]


def test_engines_and_their_qualification_carry_over_and_share_no_file(tmp_path):
    with tarfile.open(FIXTURES / "format-1-tensorrt.tar.xz") as archive:
        archive.extractall(tmp_path / "source", filter="data")
    source = Bundle.open(next((tmp_path / "source").glob("**/gpu-qualification.json")).parent)
    write_qualification(source, qualification_of(source, [GpuRun("a GPU", "standard", "2026-01-01")]))
    before = records_of(source.folder)
    written = Bundle.open(write_recalibrated(source, COLDER, tmp_path / "out").folder)
    written.check(written.manifest.files)
    assert written.manifest.build == source.manifest.build
    assert read_qualification(written).runs == read_qualification(source).runs
    for name in written.manifest.files:
        (written.folder / name).write_bytes(b"edited")
    assert records_of(source.folder) == before


def test_a_new_temperature_leaves_what_other_questions_select(tmp_path):
    questions = {
        "tags": {"type": "set", "criteria": dict.fromkeys("abcdefghijkl")},
        "quote": {"type": "span", "criteria": dict.fromkeys("ab"), "head": "router"},
        "things": {"type": "span", "criteria": dict.fromkeys("ab")},
    }
    selected = []
    for bundle in (VELA, write_recalibrated(VELA, FittedSettings(COLDER.temperatures), tmp_path / "out")):
        with s1rt.load(bundle.folder, "cpu") as model:
            response = model.system_one(
                "Nora Lind wrote from Oslo on a cold day in May, and then left.", questions
            )
        spans = [[(s["start"], s["end"], s["label"]) for s in own] for own in response["spans"].values()]
        selected.append((response["sets"]["tags"]["selected"], spans, response["thresholds"]["tags"]))
    assert selected[0][:2] == selected[1][:2]
    assert selected[0][2] == 0.3 > selected[1][2]
