"""What the first release wrote keeps working: its bundles, its GPU records and its unfinished batches."""

import contextlib
import json
import shutil
import sys
import tarfile

import pytest

import s1rt
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.bundle.manifest import FORMAT_VERSION
from s1rt.runtime.bundle.precision import Precision
from tests.support.batches import read_lines
from tests.support.bundles import FIXTURES
from tests.support.commands import run
from tests.support.stand_in import stand_in_device
from tests.support.vela_cases import assert_same, read

pytestmark = pytest.mark.slow

VELA, CUA, BATCH = (FIXTURES / name for name in ("format-1", "format-1-cua", "format-1-batch"))
BUNDLES = pytest.mark.parametrize("stored", [VELA, CUA], ids=["vela", "cua"])
SOURCES = {VELA: ("random-vela", None), CUA: ("base", "multimodal")}
"""The checkpoint and the adapter without their folders."""


@pytest.fixture(autouse=True)
def settings_of_the_recordings(monkeypatch):
    monkeypatch.delenv("VELA2_NOUL_CALIBRATION", raising=False)


@pytest.fixture
def slim(tmp_path):
    """The slim TensorRT bundle that was made from `VELA`."""
    with tarfile.open(FIXTURES / "format-1-tensorrt.tar.xz") as archive:
        archive.extractall(tmp_path / "slim", filter="data")
    return tmp_path / "slim"


@contextlib.contextmanager
def gpu_for(slim):
    """A stand-in with the TensorRT version that built these engines. `VELA` has their FP32 twins."""
    manifest = Bundle.open(slim).manifest
    with stand_in_device(Bundle(VELA, manifest)) as gpu:
        sys.modules["tensorrt_rtx"].__version__ = manifest.build.tensorrt_version
        yield gpu


def succeed(capfd, *arguments):
    outcome = run(capfd, *arguments)
    assert outcome.status == 0, outcome.out + outcome.err
    return outcome.out


def inspected(capfd, folder):
    return json.loads(succeed(capfd, "inspect", folder, "--json"))


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder): (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def assert_frozen_answers(folder, backend, stored):
    cases = [read(path) for path in sorted(stored.glob("frozen/[0-9]*.json"))]
    assert cases
    options = {"noul_calibration": False} if stored == VELA else {}
    with s1rt.load(folder, backend, **options) as model:
        for case in cases:
            response = model.system_one_request(case["request"])
            response.pop("x_span_inputs", None)  # added since format 1
            assert_same(response, case["response"], 1e-4)


def assert_upgraded(folder, stored):
    manifest = read(folder / "manifest.json")
    source = manifest["source"]
    assert (manifest["version"], source["checkpoint"], source["adapter"]) == (
        FORMAT_VERSION,
        *SOURCES[stored],
    )
    assert source["digest"] == read(stored / "manifest.json")["source"]["digest"]
    assert not any(name in json.dumps(manifest) for name in ("checkpoints/", str(folder), str(stored)))


@BUNDLES
def test_it_gives_its_frozen_answers(stored):
    assert_frozen_answers(stored, "cpu", stored)


def test_cua_answers_under_the_published_name():
    request = read(CUA / "frozen/0.json")["request"] | {"model": "cua-s1-4b-0.2"}
    with s1rt.load(CUA, "cpu") as model:
        name = model.system_one_request(request)["model"]
    assert name == "cua-ai/cua-s1-4b-0.2@16818868b0cc7813808aae4e87b417657046ab79:multimodal"


@BUNDLES
def test_reading_it_changes_no_file(stored, tmp_path, capfd):
    folder = shutil.copytree(stored, tmp_path / "bundle")
    request = tmp_path / "request.json"
    request.write_text(json.dumps(read(stored / "frozen/0.json")["request"]))
    before = contents(folder)
    assert inspected(capfd, folder)["version"] == 1
    succeed(capfd, "ask", folder, request, "--backend", "cpu")
    succeed(capfd, "verify", folder, "--backend", "cpu", "--mode", "fast")
    succeed(capfd, "slim", folder, "-o", tmp_path / "slim", "--backend", "cpu")
    (folder / "verdict.json").unlink()  # which verify adds
    assert contents(folder) == before


@BUNDLES
def test_it_slims_to_the_current_format(stored, tmp_path, capfd):
    succeed(capfd, "slim", stored, "-o", tmp_path / "slim", "--backend", "cpu")
    assert_upgraded(tmp_path / "slim", stored)
    assert_frozen_answers(tmp_path / "slim", "cpu", stored)


@BUNDLES
def test_it_builds_to_the_current_format_and_verifies(stored, tmp_path, capfd):
    folder = shutil.copytree(stored, tmp_path / "bundle")
    succeed(capfd, "build", folder)
    assert_upgraded(folder, stored)
    with stand_in_device(Bundle.open(folder)):
        succeed(capfd, "verify", folder, "--backend", "tensorrt", "--require-gpu")
        assert_frozen_answers(folder, "tensorrt", stored)


def test_its_engines_give_the_frozen_answers(slim):
    before = contents(slim)
    with gpu_for(slim) as gpu:
        assert_frozen_answers(slim, "tensorrt", VELA)
        assert gpu.launches
    assert contents(slim) == before


def test_its_engines_verify_against_the_frozen_tensors_of_the_full_bundle(slim, capfd):
    with gpu_for(slim):
        report = succeed(
            capfd, "verify", slim, "--backend", "tensorrt", "--frozen", VELA / "frozen", "--json"
        )
    on_gpu = {t["name"] for t in json.loads(report)["targets"] if t["evidence"] == "run on a GPU"}
    assert any(check["target"] in on_gpu for check in json.loads(report)["checks"])


def test_its_gpu_record_stands_and_survives_slimming(slim, tmp_path, capfd):
    record = read(slim / "gpu-qualification.json")
    succeed(capfd, "slim", slim, "-o", tmp_path / "again", "--backend", "tensorrt")
    assert_upgraded(tmp_path / "again", VELA)
    for folder in (slim, tmp_path / "again"):
        assert inspected(capfd, folder)["gpu_qualification"].items() >= record.items()


def test_building_a_slim_bundle_asks_for_the_full_one(slim, capfd):
    before = contents(slim)
    outcome = run(capfd, "build", slim)
    assert outcome.status == 2 and "full bundle" in outcome.err
    assert contents(slim) == before


@pytest.mark.parametrize("upgraded", [False, True], ids=["format 1", "upgraded"])
def test_a_half_finished_batch_resumes(upgraded, tmp_path, capfd):
    folder, bundle = shutil.copytree(BATCH, tmp_path / "batch"), tmp_path / "bundle" if upgraded else VELA
    if upgraded:
        succeed(capfd, "slim", VELA, "-o", bundle, "--backend", "cpu")
    answers = folder / "answers.jsonl"
    whole_lines = answers.read_bytes().rpartition(b"\n")[0]
    outcome = run(capfd, "batch", bundle, folder / "requests.jsonl", "-o", answers, "--backend", "cpu")
    assert outcome.status == 1 and "5 answered, 1 bad" in outcome.err, outcome.err
    assert answers.read_bytes().startswith(whole_lines)
    assert_same(read_lines(answers), read_lines(BATCH / "finished.jsonl"), 1e-4)


def test_the_upgrade_adds_what_format_1_left_implicit(slim):
    manifest, stored = Bundle.open(slim).manifest, read(slim / "manifest.json")
    assert (manifest.version, manifest.build.targets, manifest.build.kernels) == (1, (89,), ())
    assert Bundle.open(VELA).manifest.build is None
    for graph, old in zip(manifest.graphs, stored["graphs"], strict=True):
        precisions = {name: file.precision for name, file in graph.variants.items()}
        assert precisions == {"cpu": Precision.FP32, "fp32": Precision.FP32, "bf16": Precision.BF16}
        for name, file in graph.variants.items():
            (output,) = file.outputs
            found = {"name": output.name, "dtype": output.dtype, "shape": list(output.shape)}
            assert found == old["variants"][name]["output"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda manifest: manifest.pop("graphs"), "not valid.*missing.*graphs"),
        (lambda manifest: manifest["graphs"][0].update(variants=[]), "not valid.*variants"),
        (lambda manifest: manifest["graphs"][0]["variants"]["cpu"].pop("output"), "not valid.*output"),
        (lambda manifest: manifest.update(build=1), "not valid.*build"),
        (lambda manifest: manifest.update(version=2), "damaged"),
    ],
)
def test_a_malformed_manifest_of_format_1_names_its_fault(damage, message, tmp_path):
    manifest = read(VELA / "manifest.json")
    damage(manifest)
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(s1rt.BundleError, match=f"{message}.*compile it again"):
        Bundle.open(tmp_path)
