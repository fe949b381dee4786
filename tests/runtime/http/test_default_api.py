"""A family that gives only a planner and samples is served with the plain System One API."""

import json
from dataclasses import dataclass, replace

import jsonschema
import numpy as np
import pytest

import s1rt
from s1rt.runtime.backends.ort.cpu import CpuBackend
from s1rt.runtime.execution.scheduler import Scheduler
from s1rt.runtime.families import registry
from s1rt.runtime.families.contract import Family
from s1rt.runtime.families.letters import LetterReadout
from s1rt.runtime.families.schemas import example
from s1rt.runtime.plan import Block, ModelCard, Tree
from s1rt.scoring.cua import answer_of, probabilities_of
from tests.support.servers import serving

ROUTE = "/v1/systemone"
BODY = example("bytes")


@dataclass
class BytePlan:
    trees: list
    questions: dict
    truncated = False

    def respond(self, logits):
        answers = {
            name: answer_of(list(question["criteria"]), probabilities_of(values))
            for (name, question), values in zip(self.questions.items(), logits, strict=True)
        }
        usage = {"input_tokens": len(self.trees[0].prefix), "output_tokens": 0}
        return {"model": "bytes", "answers": answers, "usage": usage}


class BytePlanner:
    """Reads each byte of the state as a token, on Cua-S1's graphs."""

    name = "bytes"
    card = ModelCard(name, "unknown", "Reads bytes.")

    @classmethod
    def open(cls, folder, graphs, legacy):
        return cls()

    def plan(self, body):
        if body.get("model") != self.name:
            raise s1rt.RequestError(422, "model must be bytes.")
        ids = np.array(list(body["state"].encode()), np.int32)
        blocks = tuple(
            Block(name, ids[:0], LetterReadout(len(ids) - 1, len(question["criteria"])))
            for name, question in body["questions"].items()
        )
        return BytePlan([Tree(ids, blocks, trim=True)], body["questions"])


@pytest.fixture(scope="module")
def model(cua_text_bundle):
    family = Family("bytes", BytePlanner, samples=lambda mode, planner: {"short": BODY})
    planner = family.open_planner(cua_text_bundle.folder, [])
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


@pytest.mark.parametrize("name", ["served", "jev-latest", "bytes"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_it_gives_the_librarys_answer(client, model, name, encoding):
    reply = client.post(ROUTE, content=json.dumps(BODY | {"model": name}).encode(encoding))
    assert reply.json() == model.system_one_request(BODY)


@pytest.mark.parametrize(
    ("raw", "status", "cause"),
    [
        (b"", 400, "empty"),
        (b"{'a': 1}", 400, "double quotes"),
        (b"\xff{}", 400, "UTF-8"),
        (b"[]", 400, "JSON object"),
        (b"[" * 100_000, 400, "nested"),
        (b'{"a": 1, "a": 2}', 400, "'a' twice"),
        (b'{"state": NaN}', 400, "finite"),
        (b'{"state": "\\ud800"}', 400, "surrogate"),
        (b'{"model": "other"}', 422, "model must be"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_body_is_refused_with_its_cause(client, raw, status, cause):
    reply = client.post(ROUTE, content=raw)
    assert reply.status_code == status and cause in reply.json()["detail"]


def test_it_names_its_model_and_is_healthy(client):
    assert [card["name"] for card in client.get("/v1/models").json()["models"]] == ["served"]
    assert client.get("/health").json() == {"status": "ok"}


def test_its_example_and_its_replies_match_its_schemas(client):
    page = client.get("/openapi.json").json()
    body = page["paths"][ROUTE]["post"]["requestBody"]["content"]["application/json"]["example"]
    answer, refusal = client.post(ROUTE, json=body).json(), client.post(ROUTE).json()
    for name, value in (("Request", body), ("Response", answer), ("Error", refusal)):
        jsonschema.validate(value, {"$ref": f"#/components/schemas/{name}", "components": page["components"]})
