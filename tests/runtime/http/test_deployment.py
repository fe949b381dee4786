"""Reloading, in this process."""

import contextlib
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from s1rt.runtime.backends.ort.cpu import CpuBackend
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.bundle.verdict import Verdict, write_verdict
from s1rt.runtime.http import deployment as deployments
from s1rt.runtime.http.app import SystemOneApp
from s1rt.runtime.http.deployment import Deployment
from s1rt.runtime.http.service import Service
from s1rt.runtime.http.settings import ServerSettings
from s1rt.store.shipping import push
from tests.support.bundles import FIXTURES
from tests.support.servers import PATIENCE, begin_post, metric, serving, status_on, wait_until
from tests.support.stand_in import stand_in_device
from tests.support.traffic import CHOICE, held_passes

ROUTE = "/v1/systemone"
OLD, CUA = FIXTURES / "format-1", FIXTURES / "format-1-cua"
BODY = {"model": "jev-latest", "state": "My card was charged twice.", "questions": {"team": CHOICE}}


@contextlib.contextmanager
def deployed(deployment):
    opened = deployment.open()
    service = Service(deployment.apis(opened), [8], ServerSettings(body_timeout=10 * PATIENCE))
    service.models.start(deployment.start(opened))
    try:
        with serving(SystemOneApp(service)) as client:
            yield client, service.models
    finally:
        for each in service.models.served:
            each.model.close()


def put(source, path, *, link):
    if path.exists():
        path.rename(path.with_name("before"))
    path.symlink_to(source) if link else shutil.copytree(source, path)


@pytest.mark.parametrize("link", [True, False], ids=["a switched link", "a replaced folder"])
def test_requests_finish_on_the_model_that_they_began_on(vela_bundle, vela_model, tmp_path, link):
    put(OLD, path := tmp_path / "current", link=link)
    deployment = Deployment([path], ["guard"], "cpu")
    with deployed(deployment) as (client, served_models), ThreadPoolExecutor() as pool:
        [old] = served_models.served
        old_worker = old.model.scheduler._worker
        before, raw = client.post(ROUTE, json=BODY), json.dumps(BODY).encode()
        uploading = begin_post(client, raw[:5], length=len(raw))
        put(vela_bundle.folder, path, link=link)
        with held_passes() as passes:
            passes.before = lambda _: (
                threading.current_thread() is not old_worker or wait_until(lambda: swapped)
            )
            swapped = False
            passes.release()
            early = pool.submit(client.post, ROUTE, json=BODY)
            wait_until(lambda: passes.started)
            reloading = pool.submit(deployment.reload, served_models)
            wait_until(lambda: served_models.served != (old,))
            late = client.post(ROUTE, json=BODY)
            assert old.model.healthy and not early.done()
            swapped = True
            reloading.result(PATIENCE)
        assert early.result().json() == before.json()
        assert late.json() == vela_model.system_one_request(BODY | {"model": "guard"}) != before.json()
        digests = [reply.headers["x-model-digest"] for reply in (early.result(), late)]
        assert digests == [old.model.digest, vela_model.digest] and not old.model.healthy
        uploading.sendall(raw[5:])
        assert status_on(uploading) == 200
        assert (
            metric(client, "s1rt_passes_total")
            == old.model.counters.passes + served_models.served[0].model.counters.passes
        )


def test_a_reload_that_fails_changes_nothing_and_says_why(tmp_path, monkeypatch, s1rt_log):
    put(OLD, path := tmp_path / "second", link=False)
    deployment = Deployment([OLD, path], ["a", "b"], "cpu")
    with deployed(deployment) as (client, served_models):
        served, before = served_models.served, client.post(ROUTE, json=BODY | {"model": "b"}).json()

        def fails_with(reason):
            s1rt_log.clear()
            deployment.reload(served_models)
            assert "old models keep serving" in s1rt_log.text and reason in s1rt_log.text
            assert "Traceback" not in s1rt_log.text and served_models.served == served
            assert client.post(ROUTE, json=BODY | {"model": "b"}).json() == before

        with monkeypatch.context() as patch:
            patch.setattr(deployments, "available_bytes", lambda: 10**6)
            fails_with("host's memory")
        with monkeypatch.context() as patch:
            run, old = CpuBackend._run, [each.model.scheduler.backend for each in served]
            patch.setattr(
                CpuBackend, "_run", lambda b, *a: {k: v + (b not in old) for k, v in run(b, *a).items()}
            )
            fails_with("known-answer check")
        (path / "graphs/stage0.bin").write_bytes(b"")
        fails_with("damaged")
        shutil.rmtree(path)
        fails_with("no such folder")
        path.symlink_to(CUA)
        fails_with("to change the family")
        assert metric(client, 's1rt_reloads_total{outcome="failed"}') == 5 and client.get("/ready").is_success


def test_on_a_full_gpu_a_reload_fails_and_does_not_fall_back_to_the_cpu(vela_bundle, s1rt_log):
    deployment = Deployment([vela_bundle.folder])
    with stand_in_device(vela_bundle) as gpu, deployed(deployment) as (client, served_models):
        served = served_models.served
        gpu.memory_bytes = max(gpu.allocated_bytes, vela_bundle.manifest.build.device_bytes)
        theirs = gpu.allocate(gpu.memory_bytes - gpu.allocated_bytes)
        deployment.reload(served_models)
        del gpu.blocks[theirs]
        assert served_models.served == served and "GB free" in s1rt_log.text
        assert client.post(ROUTE, json=BODY).is_success


def test_an_option_goes_to_the_families_that_have_it():
    _, vela = Deployment([CUA, OLD], options={"overflow": "truncate"}).open()
    assert vela.planner.overflow == "truncate"


def test_a_file_with_a_reference_is_read_at_each_reload_and_a_caller_learns_the_outcome(
    vela_bundle, tmp_path
):
    newer = Bundle.open(shutil.copytree(vela_bundle.folder, tmp_path / "newer"))
    write_verdict(newer, Verdict(True, "2030-01-02T03:04:05+00:00", "audit", qualified=False))
    first, second = (push(Bundle.open(folder), str(tmp_path / "store")) for folder in (OLD, newer.folder))
    (pointer := tmp_path / "current").write_text(str(first))
    deployment = Deployment([pointer], ["guard"], "cpu")
    with deployed(deployment) as (client, served_models):

        def after(reference):
            pointer.write_text(str(reference))
            deployment.reload(served_models)
            listing = client.get("/v1/models").json()
            return listing["x_reload"], listing["models"][0]

        before = client.get("/v1/models").json()
        reload, model = after(replace(second, digest="0" * 64))
        assert (reload["number"], reload["outcome"]) == (1, "failed") and "not there" in reload["reason"]
        assert before == {"models": [model]} and "x_verdict" not in model
        reload, model = after(second)
        assert (reload["number"], reload["outcome"]) == (2, "done") and model["x_verdict"]["mode"] == "audit"
