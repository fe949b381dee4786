"""Bundles of format 2 and an unfinished batch, as they were first written, keep working."""

import csv
import shutil
import sys
import tarfile

import pytest

import s1rt
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.store.qualification import read_qualification
from tests.support.bundles import FIXTURES
from tests.support.commands import run
from tests.support.stand_in import stand_in_device
from tests.support.vela_cases import assert_same, read

pytestmark = pytest.mark.slow

OPTIONS = {"vela": {"noul_calibration": False}, "decider": {"rounded": False}}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("format-2")
    with tarfile.open(FIXTURES / "format-2.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def assert_frozen_answers(folder, backend):
    cases = [read(path) for path in sorted(folder.glob("frozen/[0-9]*.json"))]
    assert cases
    with s1rt.load(folder, backend, **OPTIONS[folder.name]) as model:
        for case in cases:
            assert_same(model.system_one_request(case["request"]), case["response"], 1e-4)


@pytest.mark.parametrize("family", OPTIONS)
def test_it_opens_whole_and_gives_its_frozen_answers(stored, family):
    bundle = Bundle.open(stored / family)
    bundle.check(bundle.manifest.files)
    assert bundle.manifest.version == 2
    assert_frozen_answers(bundle.folder, "cpu")


def test_its_split_engines_and_kernels_give_the_frozen_answers(stored):
    bundle = Bundle.open(stored / "vela")
    assert bundle.manifest.build.kernels
    with stand_in_device(bundle) as gpu:
        sys.modules["tensorrt_rtx"].__version__ = bundle.manifest.build.tensorrt_version
        assert_frozen_answers(bundle.folder, "tensorrt")
        assert gpu.launches


def test_it_verifies_in_every_precision_and_its_gpu_record_stands(stored, capfd):
    outcome = run(capfd, "verify", stored / "vela", "--mode", "fast", "--require-gpu")
    assert outcome.status == 0 and "int8" in outcome.out + outcome.err, outcome.out + outcome.err


def test_a_half_finished_csv_batch_in_int8_resumes(stored, tmp_path, capfd, monkeypatch):
    monkeypatch.delenv("VELA2_NOUL_CALIBRATION", raising=False)
    folder = shutil.copytree(stored / "batch", tmp_path / "batch")
    monkeypatch.chdir(folder)
    kept = (folder / "answers.csv").read_bytes().rpartition(b"\n")[0]
    options = "--questions questions.json --format csv --keep text --precision int8 -o answers.csv"
    outcome = run(capfd, "batch", stored / "vela", "tickets.csv", *options.split())
    assert outcome.status == 0, outcome.err
    assert (folder / "answers.csv").read_bytes().startswith(kept)
    resumed, finished = (
        list(csv.DictReader((folder / name).read_text("utf-8-sig").splitlines()))
        for name in ("answers.csv", "finished.csv")
    )
    assert [row["text"] for row in resumed] == [row["text"] for row in finished]
    # Another CPU may round one activation the other way.
    assert float(resumed[-1]["refund"]) == pytest.approx(float(finished[-1]["refund"]), abs=0.02)


def test_its_gpu_record_names_what_it_did_not_cover(stored):
    bundle = Bundle.open(stored / "vela")
    gaps = read_qualification(bundle).gaps(bundle.manifest, "standard")
    assert "a sequence of the full length" in gaps and not any(
        gap.endswith(" tokens") and "with 1 to" in gap for gap in gaps
    )
