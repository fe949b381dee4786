"""The family that docs/architecture.md writes out is served with the plain System One API."""

import json
import re
from dataclasses import replace
from pathlib import Path

import jsonschema
import pytest

import s1rt
from s1rt.runtime.backends.ort.cpu import CpuBackend
from s1rt.runtime.execution.scheduler import Scheduler
from s1rt.runtime.families import registry
from tests.support.servers import serving

ROUTE = "/v1/systemone"
BODY = {"state": "Late.", "questions": {"q": {"type": "choice", "criteria": {"post": None, "shop": None}}}}


@pytest.fixture(scope="module")
def model(cua_text_bundle):
    page, names = (Path(__file__).parents[3] / "docs/architecture.md").read_text("utf-8"), {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    family = names["QUIZ"]
    planner = family.open_planner(cua_text_bundle.folder / "model", ["letters"])
    manifest = replace(cua_text_bundle.manifest, family=family.name)
    with (
        pytest.MonkeyPatch.context() as patch,
        family.make_model(planner, Scheduler(CpuBackend(cua_text_bundle), manifest)) as model,
    ):
        patch.setattr(registry, "FAMILIES", (*registry.FAMILIES, family))
        yield model


@pytest.fixture(scope="module")
def client(model):
    with serving(s1rt.create_app(model, name="served")) as client:
        yield client


@pytest.mark.parametrize("name", ["served", "jev-latest", None])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_it_gives_the_librarys_answer(client, model, name, encoding):
    reply = client.post(ROUTE, content=json.dumps(BODY | {"model": name}).encode(encoding))
    assert reply.json() == model.system_one_request(BODY) | {"model": "served"}


@pytest.mark.parametrize(
    ("raw", "status", "cause"),
    [
        (b"", 422, "required"),
        (b"{'a': 1}", 422, "JSON decode"),
        (b"\xff{}", 422, "JSON decode"),
        (b"[]", 422, "dictionary"),
        (b"[" * 100_000, 422, "nested"),
        (b'{"a": 1, "a": 2}', 422, "twice"),
        (b'{"state": NaN}', 422, "finite"),
        (b'{"state": "\\ud800"}', 422, "surrogate"),
        (b'{"model": "other"}', 422, "not served"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_body_is_refused_with_its_cause(client, raw, status, cause):
    reply = client.post(ROUTE, content=raw)
    assert reply.status_code == status and cause in reply.json()["detail"][0]["msg"]


def test_it_names_its_model_and_is_healthy(client):
    assert [card["name"] for card in client.get("/v1/models").json()["models"]] == ["served"]
    assert client.get("/health").json() == {"status": "ok"}


def test_its_example_and_its_replies_match_its_schemas(client):
    page = client.get("/openapi.json").json()
    body = page["paths"][ROUTE]["post"]["requestBody"]["content"]["application/json"]["example"]
    answer, refusal = client.post(ROUTE, json=body).json(), client.post(ROUTE).json()
    for name, value in (("Request", body), ("Response", answer), ("Error", refusal)):
        jsonschema.validate(value, {"$ref": f"#/components/schemas/{name}", "components": page["components"]})
