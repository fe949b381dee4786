"""Several models behind one route."""

import json

import jsonschema
import pytest

import s1rt
from tests.support.servers import metric, serving
from tests.support.traffic import request_for, samples_for

ROUTE, JSON = "/v1/systemone", {"content-type": "application/json"}


@pytest.fixture(scope="module")
def models(vela_model, text_model, multimodal_model, vela_bundle, cua_text_bundle, cua_image_bundle):
    return {"guard": vela_model, "text": text_model, "screen": multimodal_model}


@pytest.fixture(scope="module")
def client(models):
    with serving(s1rt.create_app(models)) as live:
        yield live


@pytest.mark.parametrize("name", ["guard", "text", "screen", "jev-latest"])
def test_a_request_gets_the_model_that_it_names_and_fits_the_schemas(client, models, name):
    model = models.get(name, models["guard"])
    body = samples_for(model)[0]
    reply = client.post(ROUTE, json=body | {"model": name})
    assert reply.json()["answers"] == model.system_one_request(body)["answers"]
    assert reply.headers["x-model-digest"] == model.digest
    page = client.get("/openapi.json").json()
    schema = page["paths"][ROUTE]["post"]["responses"]["200"]["content"]["application/json"]["schema"]
    assert jsonschema.Draft202012Validator(schema | {"components": page["components"]}).is_valid(reply.json())


def test_an_unknown_name_lists_those_served(client, models):
    reply = client.post(ROUTE, json=request_for(models["guard"]))
    assert reply.status_code == 422 and "guard, text, screen" in reply.json()["detail"][0]["msg"]
    cards = client.get("/v1/models").json()["models"]
    assert {card["name"]: card["x_digest"] for card in cards} == {n: m.digest for n, m in models.items()}
    assert metric(client, "s1rt_passes_total") == sum(model.counters.passes for model in models.values())


def test_each_model_keeps_its_own_rules(client, models):
    def status(name, change=lambda raw: raw, headers=JSON):
        raw = json.dumps(samples_for(models[name])[0] | {"model": name})
        return client.post(ROUTE, content=change(raw), headers=headers).status_code

    assert [status(name, headers={}) for name in models] == [200, 200, 415]
    assert [status(name, lambda raw: raw.encode("utf-8-sig")) for name in models] == [200, 400, 400]
    assert [status(name, lambda raw: raw.ljust(5 * 2**20)) for name in models] == [200, 413, 200]


@pytest.mark.parametrize(
    "raw", [b"", b"[]", b"[" * 9999, b'{"model": []}', b'{"model": "a", "model": "text"}'], ids=range(5)
)
def test_a_body_that_names_no_one_model_is_refused_by_the_first(client, raw):
    assert client.post(ROUTE, content=raw).status_code == 422


def test_a_model_that_has_stopped_is_named_and_the_others_answer(vela_bundle, text_model):
    stopped = s1rt.load(vela_bundle.folder, "cpu")
    with serving(s1rt.create_app({"a": stopped, "b": text_model})) as client:
        stopped.close()
        replies = [client.post(ROUTE, json=request_for(text_model) | {"model": name}) for name in "ab"]
        assert [reply.status_code for reply in replies] == [503, 200]
        assert client.get("/health").json() == {"status": "failed", "reason": "a: The model is closed."}
        assert [metric(client, f's1rt_model_ready{{model="{name}"}}') for name in "ab"] == [0, 1]


@pytest.mark.parametrize("names", [(), ("a", "jev-latest"), ("a", " ")])
def test_names_that_cannot_be_meant_are_refused(vela_model, names):
    with pytest.raises(s1rt.S1rtError):
        s1rt.create_app(dict.fromkeys(names, vela_model))
