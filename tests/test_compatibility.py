"""What the manual promises and no other test touches: import paths, JSON's keys, routes and variables.

tests/runtime/bundle/test_format_1.py does the same for the files that the release wrote.
"""

import json
import operator
import pkgutil
import shutil
import subprocess
import sys

import pytest

import s1rt
from s1rt.runtime.bundle.bundle import Bundle
from tests.support import bundles
from tests.support.commands import run
from tests.support.servers import serving
from tests.support.stand_in import stand_in_device

FORMAT_1 = bundles.FIXTURES / "format-1"
REQUEST = {"state": "The parcel is late.", "questions": {"late": {"type": "noul", "instructions": "Late?"}}}


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in ("S1RT_API_KEY", "VELA2_API_KEY", "VELA2_MODEL_NAME", "VELA2_NOUL_CALIBRATION"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="module")
def model():
    with s1rt.load(FORMAT_1, "cpu", noul_calibration=False, overflow="error") as loaded:
        yield loaded


PROPERTIES = "name family backend hardware healthy queued max_queue counters.passes counters.tokens"


def test_the_properties(model):
    assert not any(callable(value) for value in operator.attrgetter(*PROPERTIES.split())(model))


def test_the_import_path_of_the_installed_command():
    assert callable(pkgutil.resolve_name("s1rt.cli:main"))


def test_the_import_path_for_ray_serve_and_its_arguments():
    pytest.importorskip("ray.serve")
    with pytest.raises(s1rt.S1rtError) as refusal:  # which lists the arguments, and starts no cluster
        pkgutil.resolve_name("s1rt.runtime.cluster.serve:build")({})
    names = ("bundle", "backend", "replicas", "threads", "max_queue", "name", "overflow")
    assert all(name in str(refusal.value) for name in names)


def test_the_version_option(capfd):
    outcome = run(capfd, "--version")
    assert outcome.status == 0 and any(character.isdigit() for character in outcome.out)


# --json: the keys of each object. A list stands for all its items, and ANY for all keys of a mapping

ANY = object()


def keys(names, **nested):
    return dict.fromkeys(names.split()) | nested


_SOURCE = keys("checkpoint revision adapter digest")
_MEASURE = keys("error limit drift")
_SPANS = keys("start end label")
_QUALIFICATION = keys("gpu mode date files")
BUILD_KEYS = keys(
    "gpu flavour tensorrt_version device_bytes",
    profiles=keys("activation_bytes", limits=keys("tokens")),
    engines={ANY: keys("path graph_digest weight_bytes")},
)
VERIFY_KEYS = keys(
    "format version passed first_failure bundle model frozen mode cases date notes "
    "first_result_seconds seconds",
    source=_SOURCE,
    build=BUILD_KEYS,
    tools=keys("s1rt polygraphy onnxruntime"),
    targets=keys("name title evidence skipped"),
    checks=keys("target subject place passed detail cached", worst=_MEASURE, mean=_MEASURE),
    changes=keys("target case question allowed description text", lost=_SPANS, gained=_SPANS),
    qualification=_QUALIFICATION,
    activities=keys("name start seconds cached note"),
)
INSPECT_KEYS = keys(
    "model version family tools graphs bytes",
    source=_SOURCE,
    backbone=keys("hidden_size vocab_size max_tokens conv_width matrix_weights image_token_id"),
    build=BUILD_KEYS,
    gpu_qualification=_QUALIFICATION,
)
BENCH_KEYS = keys(
    "model backend hardware load_seconds peak_host_bytes device_bytes floor_gflops median_gflops",
    timings=keys("name tokens runs p50 p95 tokens_per_second peak_host_bytes floor_ratio host graphs"),
    throughput=keys("request clients requests_per_second tokens_per_second requests_per_pass"),
)


def assert_keys(values, released, path="$"):
    """Hold all the objects that an output has at one path to their keys. There must be at least one."""
    items = (item for value in values for item in (value if isinstance(value, list) else [value]))
    objects = [item for item in items if item is not None]
    assert objects, f"{path} has no object to check"
    for key, nested in released.items():
        if key is ANY:
            assert_keys([value for each in objects for value in each.values()], nested, f"{path}.*")
            continue
        assert all(key in each for each in objects), f"{path}.{key} is missing"
        if nested:
            assert_keys([each[key] for each in objects], nested, f"{path}.{key}")


def printed(capfd, *arguments):
    outcome = run(capfd, *arguments, "--json")
    assert outcome.status == 0, outcome.err
    return json.loads(outcome.out)


@pytest.fixture(scope="module")
def built(cache, tmp_path_factory):
    """A bundle with engines, and what `python -m s1rt build --json` printed."""
    folder = shutil.copytree(FORMAT_1, tmp_path_factory.mktemp("built") / "bundle")
    command = [sys.executable, "-m", "s1rt", "build", folder, "--json"]
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return Bundle.open(folder), json.loads(output)


@pytest.mark.slow
def test_the_json_of_build_verify_and_inspect(built, capfd):
    bundle, build = built
    assert_keys([build], BUILD_KEYS)
    with stand_in_device(bundle):
        assert_keys([printed(capfd, "verify", bundle.folder, "--backend", "tensorrt")], VERIFY_KEYS)
    assert_keys([printed(capfd, "inspect", bundle.folder)], INSPECT_KEYS)


@pytest.mark.slow
def test_the_json_of_bench(tmp_path, capfd):
    (tmp_path / "one.json").write_text(json.dumps({"model": "vela"} | REQUEST))
    options = ("--backend", "cpu", "--runs", 1, "--clients", 1)
    assert_keys([printed(capfd, "bench", FORMAT_1, tmp_path / "one.json", *options)], BENCH_KEYS)


# HTTP


def test_the_routes(model):
    with serving(s1rt.create_app(model)) as client:
        for path in ("/health", "/ready", "/metrics", "/v1/models", "/docs", "/openapi.json"):
            assert client.get(path).status_code == 200, path
        assert client.post("/v1/systemone", json={"model": model.name} | REQUEST).status_code == 200


# Environment variables


@pytest.mark.parametrize("variable", ["S1RT_API_KEY", "VELA2_API_KEY"])
def test_the_variables_for_the_key(model, variable, monkeypatch):
    monkeypatch.setenv(variable, "secret")
    with serving(s1rt.create_app(model)) as client:
        assert client.get("/v1/models").status_code == 401
        assert client.get("/v1/models", headers={"Authorization": "Bearer secret"}).status_code == 200


def test_the_variable_for_the_served_name(model, monkeypatch):
    monkeypatch.setenv("VELA2_MODEL_NAME", "my-guard")
    with serving(s1rt.create_app(model)) as client:
        assert '"my-guard"' in client.get("/v1/models").text


def test_the_variable_for_noul_calibration(monkeypatch):
    def answers(**options):
        with s1rt.load(FORMAT_1, "cpu", **options) as model:
            return model.system_one(**REQUEST)["answers"]

    expected = {"1": answers(noul_calibration=True), "0": answers(noul_calibration=False)}
    assert expected["1"] != expected["0"]
    for value in expected:
        monkeypatch.setenv("VELA2_NOUL_CALIBRATION", value)
        assert answers() == expected[value]


def test_the_variable_for_threads(monkeypatch):
    monkeypatch.setenv("S1RT_THREADS", "3")
    with s1rt.load(FORMAT_1, "cpu") as model:
        assert "3 threads" in model.hardware


@pytest.mark.slow
@pytest.mark.parametrize(("variable", "inside"), [("S1RT_CACHE", "jit"), ("XDG_CACHE_HOME", "s1rt/jit")])
def test_the_variables_for_the_cache(built, variable, inside, tmp_path, monkeypatch):
    bundle, _ = built
    monkeypatch.delenv("S1RT_CACHE")
    monkeypatch.setenv(variable, str(tmp_path))
    with stand_in_device(bundle):
        s1rt.load(bundle.folder, "tensorrt").close()
    assert any((tmp_path / inside).iterdir())
