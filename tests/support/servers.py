"""Live servers on loopback ports of their own: an app in a thread, or the command in a process."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import threading
import time

import httpx
import uvicorn

PATIENCE = 120
"""Only a test that is failing waits this long."""


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return value


def client_for(url):
    return httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False, verify=False)  # no TLS, so no CAs


def url_of(client):
    return str(client.base_url).rstrip("/")


@contextlib.contextmanager
def serving(app):
    """Yield a client of the app."""
    # With the default keep-alive, it would close an idle connection just as the client uses it again.
    config = uvicorn.Config(
        app, port=0, ws="none", log_config=None, access_log=False, timeout_keep_alive=PATIENCE
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
        wait_until(lambda: server.started or not thread.is_alive())
        with client_for(f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}") as client:
            yield client
    finally:
        server.should_exit = True
        thread.join(PATIENCE)


def begin_post(client, body, *, length=None, headers=""):
    """A socket on which a request has been sent, or as much of it as `body` holds."""
    connection = socket.create_connection((client.base_url.host, client.base_url.port), PATIENCE)
    head = (
        f"POST /v1/systemone HTTP/1.1\r\nHost: test\r\n{headers}Content-Length: {length or len(body)}\r\n\r\n"
    )
    connection.sendall(head.encode() + body)
    return connection


def status_on(connection):
    with connection, connection.makefile("rb") as reply:
        return int(reply.readline().split()[1])


def metric(client, name):
    found = re.search(rf"^{re.escape(name)} (\S+)$", client.get("/metrics").text, re.MULTILINE)
    return float(found[1]) if found else 0


class Process:
    """A server that has been started and is listening. It may not be ready."""

    def __init__(self, command, log, **options):
        self._log = log
        with log.open("wb") as file:
            self.popen = subprocess.Popen(command, stdout=file, stderr=file, **options)

    @property
    def log(self):
        return self._log.read_text()

    def __enter__(self):
        try:
            wait_until(lambda: self.popen.poll() is not None or "Listening on" in self.log)
            assert "Listening on" in self.log, self.log
        except BaseException:
            self.popen.kill()
            raise
        self.client = client_for(re.search(r"Listening on (\S+),", self.log)[1])
        return self

    def __exit__(self, *_):
        self.client.close()
        self.popen.kill()
        self.popen.wait()

    def wait_until_ready(self):
        wait_until(lambda: self.popen.poll() is not None or "Ready." in self.log)
        assert "Ready." in self.log, self.log


def serve_command(bundle, folder, *arguments, prelude="", **environment):
    """`s1rt serve`, after some Python of the test's own. It runs in `folder`."""
    program = f"{prelude}\nfrom s1rt.cli import main\nmain()"
    command = [sys.executable, "-c", program, "serve", bundle.folder, "--backend", "cpu", "--port", "0"]
    return Process([*command, *arguments], folder / "log", cwd=folder, env=os.environ | environment)
