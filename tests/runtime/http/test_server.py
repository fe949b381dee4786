"""`s1rt serve` as a process."""

import json
import signal
import socket
import sys

import httpx
import pytest

from s1rt.runtime.http import server as http_server
from s1rt.runtime.http.deployment import Deployment
from s1rt.runtime.http.settings import ServerSettings
from tests.support import bundles, commands
from tests.support.servers import PATIENCE, begin_post, metric, serve_command, status_on, wait_until
from tests.support.traffic import CHOICE, request_for

pytestmark = pytest.mark.slow

ROUTE = "/v1/systemone"
# Passes wait while the working folder has a file named hold, and give zeros while it has one named zeros.
CONTROLLED = """
import os, time
from s1rt.runtime.backends.contract import Backend
run = Backend.run
def controlled(backend, program):
    while os.path.exists("hold"):
        time.sleep(0.01)
    return {name: values * (not os.path.exists("zeros")) for name, values in run(backend, program).items()}
Backend.run = controlled
"""


def begin_admitted(server, model, state="confidential"):
    connection = begin_post(server.client, json.dumps(request_for(model, state)).encode())
    wait_until(lambda: metric(server.client, "s1rt_requests_admitted"))
    return connection


def refuses_connections(client):
    try:
        client.get("/health")
    except httpx.TransportError as error:
        return isinstance(error, httpx.ConnectError)
    return False


def test_from_loading_to_draining(vela_bundle, vela_model, tmp_path):
    hold = tmp_path / "hold"
    hold.touch()
    with serve_command(vela_bundle, tmp_path, prelude=CONTROLLED) as server:
        client = server.client
        assert client.base_url.host == "127.0.0.1"
        assert client.get("/health").json() == {"status": "loading"}
        assert client.get("/ready").status_code == 503
        early = begin_admitted(server, vela_model)
        hold.unlink()
        assert status_on(early) == 200 and client.get("/ready").is_success

        refusal = client.post(
            f"{ROUTE}?confidential", json=request_for(vela_model, confidential="confidential")
        )
        assert refusal.status_code == 422

        hold.touch()
        last = begin_admitted(server, vela_model)
        server.popen.send_signal(signal.SIGTERM)
        wait_until(lambda: refuses_connections(client))
        hold.unlink()
        assert (status_on(last), server.popen.wait(PATIENCE)) == (200, 0)
        assert "confidential" not in server.log and "Traceback" not in server.log


def test_a_backend_that_returns_zeros_is_never_ready_and_ends_the_server(vela_bundle, vela_model, tmp_path):
    (tmp_path / "hold").touch()
    (tmp_path / "zeros").touch()
    with serve_command(vela_bundle, tmp_path, prelude=CONTROLLED) as server:
        early = begin_admitted(server, vela_model)
        (tmp_path / "hold").unlink()
        assert (status_on(early), server.popen.wait(PATIENCE)) == (503, 2)
        assert "known-answer check" in server.log
        assert "Ready" not in server.log and "Traceback" not in server.log


def test_a_signal_during_the_load_stops_at_once(vela_bundle, tmp_path):
    slow = "import time, s1rt.runtime.backends.ort.cpu as c; c.CpuBackend.warm_up = lambda _: time.sleep(600)"
    with serve_command(vela_bundle, tmp_path, prelude=slow) as server:
        server.popen.send_signal(signal.SIGINT)
        assert server.popen.wait(PATIENCE) == 128 + signal.SIGINT
        assert "Ready" not in server.log and "Traceback" not in server.log


def test_a_second_signal_does_not_wait_for_requests(vela_bundle, vela_model, tmp_path):
    with serve_command(vela_bundle, tmp_path, prelude=CONTROLLED) as server:
        server.wait_until_ready()
        (tmp_path / "hold").touch()
        with begin_admitted(server, vela_model):
            server.popen.terminate()
            wait_until(lambda: "Draining (1 in progress)" in server.log)
            server.popen.terminate()
            assert server.popen.wait(PATIENCE) == 128 + signal.SIGTERM


def test_sighup_reloads_and_sigterm_waits_for_no_client_that_has_stalled(vela_bundle, vela_model, tmp_path):
    (current := tmp_path / "current").symlink_to(bundles.FIXTURES / "format-1")
    (keys := tmp_path / "keys").write_text("old")
    prelude = """
from s1rt.runtime.http import replies, server
server.STALL_SECONDS, encode = 0.1, replies.encode
replies.encode = lambda value, large: encode(value, large=large).ljust(2**25 * ("huge" in value["answers"]))
"""
    options = ("--name", "a", "--name", "b", "--api-key-file", keys, "--access-log", "--threads", "1")
    options += ("--body-timeout", "1200")
    with serve_command(vela_bundle, tmp_path, "current", *options, prelude=prelude) as server:
        server.wait_until_ready()
        current.unlink()
        current.symlink_to(vela_bundle.folder)
        keys.write_text("new")
        server.popen.send_signal(signal.SIGHUP)
        wait_until(lambda: "Reloaded." in server.log)
        body = request_for(vela_model) | {"model": "b"}
        old, new = (
            server.client.post(ROUTE, json=body, headers={"authorization": f"Bearer {key}"})
            for key in ("old", "new")
        )
        assert (old.status_code, new.status_code, new.headers["x-model-digest"]) == (
            401,
            200,
            vela_model.digest,
        )
        assert new.headers["x-request-id"] in server.log

        huge, key = (
            json.dumps(body | {"questions": {"huge": CHOICE}}).encode(),
            "Authorization: Bearer new\r\n",
        )
        with (
            begin_post(server.client, b"{", length=9, headers=key),
            begin_post(server.client, huge, headers=key),
        ):
            wait_until(lambda: metric(server.client, "s1rt_held_bytes"))
            server.popen.terminate()
            assert server.popen.wait(PATIENCE) == 0
        assert "have stalled (2)" in server.log and "Traceback" not in server.log


def test_threads_switch_promptly_while_it_serves(monkeypatch):
    usual, intervals = sys.getswitchinterval(), []

    def log(message, *_):
        if message == "Ready.":
            intervals.append(sys.getswitchinterval())
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(http_server._log, "info", log)
    http_server.serve(
        Deployment([bundles.FIXTURES / "format-1"], backend="cpu"), ServerSettings(), "127.0.0.1", 0
    )
    assert intervals[0] < usual / 10 and sys.getswitchinterval() == usual


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "Choose another --port"),
        ((bundles.FIXTURES / "format-1-cua",), "Give --name once for each"),
        (("--name", "a", "--name", "b"), "Give --name once for each"),
        (("--api-key-file", "missing"), "Cannot read missing"),
    ],
)
def test_a_busy_port_or_a_bad_option_is_an_error_before_the_load(capfd, arguments, message):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        outcome = commands.run(capfd, "serve", bundles.FIXTURES / "format-1-cua", *arguments, "--port", port)
    [line] = outcome.err.splitlines()
    assert outcome.status == 2 and message in line
