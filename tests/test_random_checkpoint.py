import sys

import pytest

from benchmarks import random_checkpoint
from s1rt.export.families.open import open_checkpoint
from tests.support.checkpoints import INDEX, copy_of, edited_json
from tests.support.vela_cases import FIXTURES, TINY, read


def test_a_release_gives_its_calibration_and_its_shards(tmp_path):
    release, written = copy_of(TINY, tmp_path / "release"), tmp_path / "written"
    (release / "calibration.json").write_bytes((FIXTURES / "calibration-gate-off.json").read_bytes())
    with edited_json(release / INDEX) as index:
        index["weight_map"]["set_bias"] = "apart.safetensors"

    random_checkpoint.write_vela(written, read(release / "config.json"), release=release)

    for name in (INDEX, "config.json", "calibration.json"):
        assert read(written / name) == read(release / name)
    assert open_checkpoint(str(written)).planner.calibration.set_threshold("any") == 0.25


@pytest.mark.parametrize(
    ("model", "release", "cause"),
    [
        ("vela-0.8b", TINY, "does not hold the files of vela-0.8b"),
        ("vela-0.8b", FIXTURES, "Cannot read"),
        ("cua-4b", TINY, "are for Vela"),
    ],
)
def test_the_wrong_release_is_refused_before_anything_is_written(
    tmp_path, monkeypatch, capsys, model, release, cause
):
    monkeypatch.setattr(sys, "argv", ["random_checkpoint", model, str(tmp_path), "--release", str(release)])
    with pytest.raises(SystemExit, match="2"):
        random_checkpoint.main()
    assert cause in capsys.readouterr().err
    assert not any(tmp_path.iterdir())
