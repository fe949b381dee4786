"""What every later release must keep: the public names and arguments, and bundles of format version 1."""

import inspect
import shutil

import typer

import s1rt
from s1rt.cli import app
from s1rt.engines.build.build import build
from s1rt.engines.verify.verifier import Options, verify
from s1rt.export.frozen.read import read_frozen
from s1rt.runtime.bundle.bundle import Bundle
from tests.support import bundles
from tests.support.stand_in import stand_in_device
from tests.support.vela_cases import assert_same

FORMAT_1 = bundles.FIXTURES / "format-1"

NAMES = [
    "BackendError",
    "BuildError",
    "BundleError",
    "CheckpointError",
    "DeviceLostError",
    "Model",
    "RequestError",
    "S1rtError",
    "VelaModel",
    "create_app",
    "load",
]
SIGNATURES = {
    "load": "(bundle, backend='auto', *, max_queue=64, **options)",
    "create_app": "(model, backend='auto', *, name=None, api_key=None, body_timeout=30.0)",
    "RequestError": "(status, detail)",
    "Model.name": "property",
    "Model.family": "property",
    "Model.backend": "property",
    "Model.hardware": "property",
    "Model.healthy": "property",
    "Model.queued": "property",
    "Model.max_queue": "property",
    "Model.counters": "property",
    "Model.system_one_request": "(body)",
    "Model.system_one_request_async": "(body)",
    "Model.run_async": "(plan)",
    "Model.hidden_states": "(token_ids, image_features=None, position_ids=None)",
    "Model.close": "()",
    "Model.system_one": "(state, questions, model=None)",
    "VelaModel.predict": "(req)",
    "VelaModel.predict_generic": "(rows)",
    "VelaModel.classify_text": (
        "(text, labels, multi_label=False, threshold=None, include_confidence=False, question=None, "
        "abstain=True, context=None)"
    ),
    "VelaModel.extract_entities": (
        "(text, labels, threshold=None, include_confidence=False, include_spans=False, question=None, "
        "head=None)"
    ),
    "VelaModel.detect_hallucination": "(context, answer, question=None, threshold=None)",
    "VelaModel.score_relevance": "(query, document)",
    "VelaModel.score": "(text, question, levels, context=None, values=None, target_part='user')",
}
COMMANDS = {
    "compile": (
        "checkpoint --output -o --adapter --revision --max-pixels --gpu --max-tokens --tensorrt "
        "--backend --mode --report --json"
    ),
    "export": "checkpoint --output -o --adapter --revision --max-pixels --mode",
    "freeze": "checkpoint --output -o --adapter --revision --max-pixels --requests --mode --format",
    "build": "bundle --gpu --max-tokens --tensorrt --json",
    "verify": "bundle --backend --mode --frozen --report --require-gpu --tighten --json",
    "ask": "bundle file --backend",
    "batch": (
        "bundle input --output -o --questions --text --id --encoding --overwrite --backend --overflow "
        "--ray --actors"
    ),
    "serve": (
        "bundle --host --port --backend --name --api-key --max-queue --body-timeout --overflow "
        "--noul-calibration --no-noul-calibration"
    ),
    "slim": "bundle --output -o --backend",
    "inspect": "bundle --json",
    "bench": "bundle requests --backend --runs --clients --json",
}
ROUTES = ["/health", "/metrics", "/ready", "/v1/models", "/v1/systemone"]


def described(member):
    if isinstance(member, property):
        return "property"
    parameters = inspect.signature(member).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "self"]))


def signatures():
    found = {name: described(getattr(s1rt, name)) for name in ("load", "create_app", "RequestError")}
    for cls in (s1rt.Model, s1rt.VelaModel):
        found |= {f"{cls.__name__}.{n}": described(m) for n, m in vars(cls).items() if not n.startswith("_")}
    return found


def commands():
    return {
        name: " ".join(
            spelling
            for parameter in command.params
            for spelling in (*parameter.opts, *parameter.secondary_opts)
        )
        for name, command in typer.main.get_command(app).commands.items()
    }


def test_the_public_names():
    assert s1rt.__all__ == NAMES and all(hasattr(s1rt, name) for name in NAMES)


def test_the_signatures():
    assert signatures() == SIGNATURES


def test_the_commands_and_their_options():
    assert commands() == COMMANDS


def test_the_routes():
    with s1rt.load(FORMAT_1, "cpu") as model:
        assert sorted(s1rt.create_app(model).openapi()["paths"]) == ROUTES


def test_a_bundle_of_format_1_gives_its_frozen_answers():
    with s1rt.load(FORMAT_1, "cpu", noul_calibration=False) as model:
        for case in read_frozen(FORMAT_1 / "frozen").cases:
            assert_same(model.system_one_request(case.request), case.response, 1e-4)


def test_a_bundle_of_format_1_gets_new_engines_and_verifies(tmp_path):
    bundle = build(Bundle.open(shutil.copytree(FORMAT_1, tmp_path / "bundle")))
    with stand_in_device(bundle):
        assert verify(bundle.folder, Options(backend="tensorrt")).passed
