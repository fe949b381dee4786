import io
import json
import logging
import threading

import pytest
from fastapi import FastAPI

import s1rt
from s1rt.runtime.families.vela.plan import VelaPlan
from s1rt.runtime.families.vela.planner import VelaApi
from tests.support.servers import begin_post, metric, serving, status_on, wait_until
from tests.support.stand_in import stand_in_device
from tests.support.traffic import CHOICE, held_passes, request_for

ROUTE = "/v1/systemone"


def raw_request(model):
    return json.dumps(request_for(model)).encode()


def test_the_app_works_mounted_behind_a_users_own_middleware(vela_bundle, vela_model):
    host = FastAPI(max_body_size=1000)

    @host.middleware("http")
    async def reads_the_body(request, call_next):
        await request.body()
        return await call_next(request)

    host.mount("/guard", s1rt.create_app(vela_bundle.folder, "cpu"))
    body = request_for(vela_model)
    with serving(host) as client:
        assert client.post(f"/guard{ROUTE}", json=body).json() == vela_model.system_one_request(body)
        assert client.get("/guard/ready").is_success
        assert client.get("/guard/openapi.json").json()["servers"] == [{"url": "/guard"}]


def test_a_hosts_own_limit_on_bodies_is_not_taken_for_a_fault(vela_model, s1rt_log):
    host = FastAPI(max_body_size=1000)
    host.mount("/guard", s1rt.create_app(vela_model))
    with serving(host) as client:
        for body in (b" " * 2000, iter([b" " * 2000])):
            assert client.post(f"/guard{ROUTE}", content=body).status_code == 413
    assert "failed" not in s1rt_log.text


def test_shutdown_closes_a_model_only_if_the_app_loaded_it(vela_bundle, vela_model):
    with stand_in_device(vela_bundle) as gpu:
        app = s1rt.create_app(vela_bundle.folder)
        with serving(app), serving(s1rt.create_app(vela_model)):
            assert gpu.allocated_bytes
        assert not gpu.allocated_bytes and vela_model.healthy


def test_shutdown_ends_the_apps_threads_and_it_can_be_served_again(vela_model):
    app = s1rt.create_app(vela_model)
    for _ in range(2):
        before = set(threading.enumerate())
        with serving(app) as client:
            assert client.post(ROUTE, json=request_for(vela_model)).is_success
            workers = [each for each in set(threading.enumerate()) - before if "s1rt-http" in each.name]
        assert workers and not any(each.is_alive() for each in workers)


@pytest.mark.parametrize(
    "options",
    [
        {"api_key": " "},
        {"api_key": []},
        {"name": ""},
        {"body_timeout": 0},
        {"backend": "cuda"},
        {"deadline": 0},
    ],
)
def test_settings_that_cannot_be_meant_are_refused(vela_model, options):
    with pytest.raises(s1rt.S1rtError):
        s1rt.create_app(vela_model, **options)


def test_the_key_guards_v1_and_is_checked_before_the_body_is_read(vela_model, monkeypatch):
    monkeypatch.setenv("S1RT_API_KEY", "sécret")
    with serving(s1rt.create_app(vela_model)) as client:
        assert status_on(begin_post(client, b"", length=100)) == 401
        for wrong in ("", "Bearer", "Bearer s", "Bearer sécrets", "Basic sécret", "sécret"):
            reply = client.get("/v1/models", headers={"authorization": wrong.encode()})
            assert (reply.status_code, reply.headers["www-authenticate"]) == (401, "Bearer")
        assert client.get("/v1/models", headers={"authorization": "bearer sécret".encode()}).is_success
        assert all(client.get(path).is_success for path in ("/health", "/ready", "/metrics"))


def test_a_request_id_is_echoed_only_if_it_is_harmless(vela):
    def answer_to(given):
        return vela.post(ROUTE, headers={"x-request-id": given}).headers["x-typesafe-request-id"]

    assert answer_to("job-7:a.b") == "job-7:a.b"
    made = {answer_to(given) for given in ("", "<b>", "a b", "a" * 129, "é".encode())}
    assert len(made) == 5 and all(len(each) == 32 and each.isalnum() for each in made)


@pytest.mark.parametrize("bundle", ["vela_bundle", "cua_text_bundle"])
def test_overload_is_a_429_before_the_body_is_read_and_probes_still_answer(request, bundle):
    with (
        s1rt.load(request.getfixturevalue(bundle).folder, "cpu", max_queue=3) as model,
        serving(s1rt.create_app(model)) as client,
        held_passes() as passes,
    ):
        admitted = [begin_post(client, raw_request(model)) for _ in range(3)]
        wait_until(lambda: metric(client, "s1rt_requests_admitted") == 3)
        refusal = client.post(ROUTE, json=request_for(model))
        assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
        assert status_on(begin_post(client, b"", length=100)) == 429
        assert client.get("/health").is_success and client.get("/ready").is_success
        passes.release()
        assert list(map(status_on, admitted)) == [200] * 3
        assert client.post(ROUTE, json=request_for(model)).is_success
        assert metric(client, 's1rt_request_seconds_count{status="200"}') == 4
        assert metric(client, 's1rt_request_seconds_count{status="429"}') == 2
        assert metric(client, "s1rt_tokens_total") == model.counters.tokens


def test_the_digest_is_in_the_headers_the_listing_the_metrics_and_the_log(vela_model, s1rt_log):
    with serving(s1rt.create_app(vela_model)) as client:
        replies = client.post(ROUTE, json=request_for(vela_model)), client.post(ROUTE, json={})
        assert [reply.headers["x-model-digest"] for reply in replies] == [vela_model.digest] * 2
        assert client.get("/v1/models").json()["models"][0]["x_digest"] == vela_model.digest
        assert f'digest="{vela_model.digest}"' in client.get("/metrics").text
    assert vela_model.digest in s1rt_log.text


def test_the_probes_answer_head(vela):
    for path in ("/health", "/ready", "/metrics"):
        reply = vela.head(path)
        assert (reply.status_code, reply.content) == (200, b"")


def test_the_access_log_and_the_metrics_tell_of_cuts_and_waits_but_hold_no_text(vela_model, monkeypatch):
    lines = io.StringIO()
    monkeypatch.setattr(logging.getLogger("s1rt.access"), "handlers", [logging.StreamHandler(lines)])
    body = request_for(vela_model, "confidential", confidential=CHOICE)
    with serving(s1rt.create_app(vela_model, name="m", api_key=["old", "new"], access_log=True)) as client:
        client.post(f"{ROUTE}?confidential", json=body, headers={"authorization": "Bearer confidential"})
        client.headers["authorization"] = "Bearer new"
        client.post(ROUTE, json=body | {"model": "confidential"})
        client.post(ROUTE, json=body | {"model": "m"})
        monkeypatch.setattr(VelaPlan, "truncated", True)
        reply = client.post(ROUTE, json=body | {"model": "m"})
        assert metric(client, 's1rt_model_truncations_total{model="m"}') == 1
        assert metric(client, 's1rt_model_queue_wait_seconds_count{model="m"}') == 2
        assert metric(client, 's1rt_model_request_seconds_count{model="m",status="422"}') == 1
        assert "confidential" not in lines.getvalue() + client.get("/metrics").text
    records = list(map(json.loads, lines.getvalue().splitlines()))
    assert [(each["status"], each["key"], each["truncated"]) for each in records] == [
        (401, None, False),
        (422, 2, False),
        (200, 2, False),
        (200, 2, True),
    ]
    last = records[-1]
    assert (last["request_id"], last["digest"]) == (reply.headers["x-request-id"], vela_model.digest)
    assert last["tokens"] > 0 and 0 <= last["queue_seconds"] <= last["seconds"]


def test_the_request_of_a_client_that_left_is_dropped(vela_model):
    with serving(s1rt.create_app(vela_model)) as client, held_passes() as passes:
        patient = begin_post(client, raw_request(vela_model))
        passes.wait_for_one()
        with begin_post(client, raw_request(vela_model)):
            wait_until(lambda: metric(client, "s1rt_requests_queued") == 1)
        wait_until(
            lambda: metric(client, 's1rt_request_seconds_count{status="499"}') and not vela_model.queued
        )
        passes.release()
        assert (status_on(patient), passes.started) == (200, 1)


def test_error_700_fails_that_request_and_the_health_check(vela_bundle, vela_model, s1rt_log):
    with (
        stand_in_device(vela_bundle, settled=True) as gpu,
        serving(s1rt.create_app(vela_bundle.folder)) as client,
    ):
        gpu.fail("cudaStreamSynchronize", on_call=3, code=700)
        assert [client.post(ROUTE, json=request_for(vela_model)).status_code for _ in range(3)] == [
            200,
            200,
            500,
        ]
        gpu.reset_counts()
        assert client.post(ROUTE, json=request_for(vela_model)).status_code == 503
        assert [client.get(path).status_code for path in ("/health", "/ready")] == [503, 503]
        assert "error 700" in client.get("/health").json()["reason"]
        assert (gpu.counts.enqueues, metric(client, "s1rt_ready")) == (0, 0)
    assert "700" in s1rt_log.text


def test_a_fault_is_logged_with_its_place_and_without_request_text(vela, vela_model, s1rt_log, monkeypatch):
    def faulty(_, raw):
        raise KeyError(raw)

    monkeypatch.setattr(VelaApi, "plan", faulty)
    reply = vela.post(ROUTE, json=request_for(vela_model, "confidential"))
    assert reply.status_code == 500
    assert all(part in s1rt_log.text for part in (reply.headers["x-request-id"], "KeyError", "in faulty"))
    assert "confidential" not in s1rt_log.text + reply.text
