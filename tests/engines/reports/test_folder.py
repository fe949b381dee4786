import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from s1rt.engines.reports.verification import as_json, prepare_report_folder, write_verification
from s1rt.engines.verify.results import ComparedArrays
from s1rt.runtime.errors import S1rtError
from tests.support.verifications import failing, passing

FILES = ["junit.xml", "report.html", "report.json", "summary.md"]
BUNDLE = Path("build/vela")


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def report(verification, folder):
    prepare_report_folder(folder, BUNDLE)
    compared = ComparedArrays("fp32", "stage0", np.zeros(1), np.zeros(1), 0.5)
    write_verification(replace(verification, compared=(compared,)), folder)


def test_a_report_is_four_files_in_a_folder_that_it_makes(tmp_path):
    folder = tmp_path / "new" / "report"
    prepare_report_folder(folder, BUNDLE)
    write_verification(passing(), folder)
    assert names_in(folder) == FILES


def test_the_json_has_the_verdict_and_every_check(tmp_path):
    report(failing(), tmp_path)
    written = json.loads((tmp_path / "report.json").read_text())
    assert written == json.loads(json.dumps(as_json(failing())))
    assert written["passed"] is False
    assert written["first_failure"]["place"] == "stage1"
    assert written["first_failure"]["worst"] == {"error": 0.9, "limit": 0.08, "drift": 0.02}
    assert len(written["checks"]) == 7
    assert written["changes"][0]["lost"] == [{"start": 5, "end": 8, "label": "PERSON"}]
    assert (as_json(passing())["passed"], as_json(passing())["first_failure"]) == (True, None)


def test_an_earlier_report_is_gone_before_the_run_and_other_files_stay(tmp_path):
    (tmp_path / "build.log").write_text("kept")
    report(passing(), tmp_path)
    prepare_report_folder(tmp_path, BUNDLE)
    assert names_in(tmp_path) == ["build.log", "polygraphy"]
    assert names_in(tmp_path / "polygraphy") == ["README.txt"]
    assert (tmp_path / "build.log").read_text() == "kept"


def test_the_polygraphy_commands_lie_beside_their_files(tmp_path):
    report(passing(), tmp_path)
    assert (tmp_path / "polygraphy" / "README.txt").read_text().splitlines()[-1] == (
        "polygraphy run --load-outputs polygraphy/fp32.json polygraphy/fp32.frozen.json "
        "--check-error-stat max --rtol 0 --atol stage0:0.5"
    )


def test_what_a_crashed_run_left_is_cleared(tmp_path):
    prepare_report_folder(tmp_path, BUNDLE)
    (tmp_path / "polygraphy" / "half.json").write_text("{")
    report(passing(), tmp_path)
    assert names_in(tmp_path / "polygraphy") == ["README.txt", "fp32.frozen.json", "fp32.json"]


@pytest.mark.parametrize("name", [*FILES, "polygraphy", "polygraphy/mine.json", "report.html/mine"])
def test_another_tools_file_is_refused_and_kept(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(S1rtError, match=f"would overwrite {Path(name).parts[0]} in"):
        prepare_report_folder(tmp_path, BUNDLE)
    assert (tmp_path / name).read_text() == "mine"


def test_a_refusal_still_clears_the_earlier_verdict(tmp_path):
    report(passing(), tmp_path)
    (tmp_path / "junit.xml").write_text('<testsuites name="pytest"/>')
    with pytest.raises(S1rtError, match=r"junit\.xml"):
        prepare_report_folder(tmp_path, BUNDLE)
    assert names_in(tmp_path) == ["junit.xml"]


@pytest.mark.parametrize("inside", ["", "report"])
def test_a_file_in_the_folders_place_is_refused(tmp_path, inside):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(S1rtError, match=r"Cannot write the report to .*(not a folder|Not a directory)"):
        prepare_report_folder(tmp_path / "file" / inside, BUNDLE)


@pytest.mark.skipif(os.geteuid() == 0, reason="root writes anywhere")
def test_a_read_only_folder_is_refused(tmp_path):
    tmp_path.chmod(0o555)
    with pytest.raises(S1rtError, match="Permission denied"):
        prepare_report_folder(tmp_path, BUNDLE)


def test_a_path_that_is_not_utf8_is_written(tmp_path):
    bundle = os.fsdecode(b"caf\xe9")
    report(passing(bundle=bundle), tmp_path)
    assert json.loads((tmp_path / "report.json").read_text())["bundle"] == bundle
    assert r"caf\udce9" in (tmp_path / "report.html").read_text()
