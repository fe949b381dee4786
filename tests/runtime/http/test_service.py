"""Costly requests are refused early, and keep no cheap one waiting."""

import contextlib
import gzip
import json
import select
import threading

import pytest

import s1rt
from s1rt.runtime.api.json_checks import MAX_BODY_VALUES
from s1rt.runtime.bundle.shapes import SHORT_TOKENS
from s1rt.runtime.families.vela.planner import VelaApi
from s1rt.runtime.http import admission, replies, service
from tests.support.servers import PATIENCE, begin_post, metric, serving, status_on, wait_until
from tests.support.traffic import held_passes, request_for

ROUTE = "/v1/systemone"
GZIP = "Content-Encoding: gzip\r\n"
KIB = 2**10


def padded(model, size):
    return json.dumps(request_for(model)).encode().ljust(size)


@contextlib.contextmanager
def held_plans(monkeypatch, above):
    """Bodies of over so many bytes wait in their planning until the block ends. Yields their sizes."""
    sizes, released, parse = [], threading.Event(), VelaApi.parse

    def held(api, raw):
        if len(raw) > above:
            sizes.append(len(raw))
            assert released.wait(PATIENCE)
        return parse(api, raw)

    monkeypatch.setattr(VelaApi, "parse", held)
    try:
        yield sizes
    finally:
        released.set()


@pytest.fixture
def small_budget(monkeypatch):
    """Room for four bodies of the largest size, and no transfer is ever slow."""
    monkeypatch.setattr(VelaApi, "max_body_bytes", 256 * KIB)
    monkeypatch.setattr(service, "BUDGET_BYTES", 0)
    monkeypatch.setattr(admission, "SLOW_SECONDS", float("inf"))


def test_too_many_values_are_refused_before_they_are_parsed(vela, vela_model, monkeypatch):
    commas = request_for(vela_model) | {"stray": "[," * MAX_BODY_VALUES}
    assert vela.post(ROUTE, json=commas).json()["detail"][0]["loc"] == ["body", "stray"]
    monkeypatch.setattr(VelaApi, "parse", None)
    reply = vela.post(ROUTE, json=request_for(vela_model, [0] * MAX_BODY_VALUES))
    assert reply.status_code == 413 and "JSON values" in reply.text


def test_large_requests_leave_threads_and_places_to_small_ones(vela_bundle, monkeypatch):
    with (
        s1rt.load(vela_bundle.folder, "cpu", max_queue=8) as model,
        serving(s1rt.create_app(model)) as client,
    ):
        bomb = gzip.compress(padded(model, 2048 * KIB))
        with held_plans(monkeypatch, above=1024 * KIB) as planning:
            large = [begin_post(client, bomb, headers=GZIP) for _ in range(7)]
            [refused], _, _ = select.select(large, [], [], PATIENCE)
            large.remove(refused)
            assert status_on(refused) == 429
            wait_until(lambda: planning)
            assert client.post(ROUTE, json=request_for(model)).is_success
            assert planning == [2048 * KIB]
        assert list(map(status_on, large)) == [200] * 6
        assert metric(client, "s1rt_held_bytes") == metric(client, "s1rt_requests_admitted") == 0


def test_a_long_pass_keeps_no_short_request_waiting_on_the_cpu(vela, vela_model):
    let_go = threading.Event()
    with held_passes() as passes:
        passes.before = lambda _: threading.current_thread().name == "s1rt-long" and let_go.wait(PATIENCE)
        passes.release()
        long = begin_post(vela, json.dumps(request_for(vela_model, " a" * SHORT_TOKENS)).encode())
        passes.wait_for_one()
        assert vela.post(ROUTE, json=request_for(vela_model)).is_success
        assert metric(vela, "s1rt_requests_admitted") == 1
        let_go.set()
        assert status_on(long) == 200


def test_stalled_uploads_give_way_to_smaller_bodies_and_in_time_to_any(vela_model, small_budget, monkeypatch):
    def stall():
        held = metric(client, "s1rt_held_bytes")
        connection = uploads.enter_context(begin_post(client, b" " * (250 * KIB), length=256 * KIB))
        wait_until(lambda: metric(client, "s1rt_held_bytes") == held + 250 * KIB)
        return connection

    app = s1rt.create_app(vela_model, body_timeout=10 * PATIENCE)
    with serving(app) as client, contextlib.ExitStack() as uploads:
        for _ in range(vela_model.max_queue + 1):
            uploads.enter_context(begin_post(client, b"{", length=1000))
        stalled = [stall() for _ in range(4)]
        assert client.post(ROUTE, content=padded(vela_model, 60 * KIB)).is_success
        assert client.post(ROUTE, content=padded(vela_model, 256 * KIB)).status_code == 429
        assert client.post(ROUTE, content=padded(vela_model, 100 * KIB)).is_success
        assert status_on(stalled[0]) == 408
        stall()
        monkeypatch.setattr(admission, "SLOW_SECONDS", 0)
        assert client.post(ROUTE, content=padded(vela_model, 256 * KIB)).is_success
        assert status_on(stalled[1]) == 408


def test_a_large_reply_arrives_whole_or_is_dropped_if_nobody_reads_it(vela_model, monkeypatch, s1rt_log):
    encode, body = replies.encode, request_for(vela_model, é={"type": "noul"})
    expected = vela_model.system_one_request(body)
    monkeypatch.setattr(replies, "encode", lambda response, large: encode(response, large=True).rjust(2**25))
    with serving(s1rt.create_app(vela_model)) as client:
        assert client.post(ROUTE, json=body).json() == expected
    impatient = s1rt.create_app(vela_model, body_timeout=0.5)
    with serving(impatient) as client, begin_post(client, json.dumps(body).encode()):
        wait_until(lambda: "read too slowly" in s1rt_log.text)
        assert metric(client, "s1rt_held_bytes") == 0


@pytest.mark.parametrize("name", ["vela", "text"])
def test_a_request_over_the_cap_on_tokens_costs_no_pass(request, name):
    model = request.getfixturevalue(f"{name}_model")
    with serving(s1rt.create_app(model, max_request_tokens=600)) as client:
        assert client.post(ROUTE, json=request_for(model)).is_success
        before = model.counters
        reply = client.post(ROUTE, json=request_for(model, " a" * 600))
        assert (reply.status_code, model.counters) == (413, before) and "600" in reply.text


def test_a_request_that_misses_its_deadline_in_the_queue_costs_no_pass(vela_model, monkeypatch):
    with serving(s1rt.create_app(vela_model, deadline=0.05)) as client, held_passes() as passes:
        first = vela_model.submit(vela_model.planner.plan(request_for(vela_model)))
        passes.wait_for_one()
        queued, enqueue = [], vela_model.scheduler.enqueue
        monkeypatch.setattr(
            vela_model.scheduler, "enqueue", lambda job, **how: queued.append(job) or enqueue(job, **how)
        )
        for _ in range(200):  # on a slow machine, the deadline may pass before the request is queued
            assert client.post(ROUTE, json=request_for(vela_model)).status_code == 504
            wait_until(lambda: not metric(client, "s1rt_requests_admitted"))
            if queued:
                break
        assert queued
        assert not vela_model.queued
        passes.release()
        assert first.result(PATIENCE) and passes.started == 1


def test_a_deadline_drops_planning_that_waits_and_keeps_count_of_what_has_begun(vela_model, monkeypatch):
    before, body = vela_model.counters, padded(vela_model, 1025 * KIB)
    with serving(s1rt.create_app(vela_model, deadline=0.3)) as client:
        with held_plans(monkeypatch, above=0) as planning:
            wait_until(lambda: client.post(ROUTE, content=body).status_code == 504 and planning)
            assert client.post(ROUTE, content=body).status_code == 504
            wait_until(lambda: metric(client, "s1rt_requests_admitted") == 1)
        wait_until(lambda: not metric(client, "s1rt_requests_admitted"))
    assert (len(planning), vela_model.counters) == (1, before)
