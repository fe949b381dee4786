"""Runs the app as a process: listen, load, serve, reload, drain."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

import uvicorn

from s1rt.runtime.errors import S1rtError
from s1rt.runtime.http.app import SystemOneApp
from s1rt.runtime.http.deployment import Deployment
from s1rt.runtime.http.keys import ApiKeys
from s1rt.runtime.http.service import Service
from s1rt.runtime.http.settings import ServerSettings

SWITCH_SECONDS = 0.0002
"""A pass gives up Python's lock at each call into its backend, and may wait this long to get it back from
a thread that plans. The default is 5 ms."""
STALL_SECONDS = 3.0
"""A draining server that has nothing to compute waits this long for its clients to send or read more."""
_KEEP_ALIVE_SECONDS = 75
"""Longer than clients and load balancers keep an idle connection, so that they are the ones to close it."""
_POLL_SECONDS = 0.1
_STOPS = (signal.SIGTERM, signal.SIGINT)
_RELOADS = (signal.SIGHUP,) if hasattr(signal, "SIGHUP") else ()
_log = logging.getLogger("s1rt")


def serve(deployment: Deployment, settings: ServerSettings, host: str, port: int | None) -> None:
    """Serve until SIGTERM or SIGINT. Call it on the main thread, which loads the models and then waits."""
    reloader = _Reloader(deployment)
    with _on_signal(_RELOADS, reloader.request), _on_signal(_STOPS, _stop_at_once), _prompt_switching():
        opened = deployment.open()
        service = Service(deployment.apis(opened), [deployment.max_queue] * len(opened), settings)
        server = _Server(service)
        with _listen(
            host,
            service.models.apis[0].port if port is None else port,
            None if settings.no_auth else service.keys,
        ) as listener:
            thread = threading.Thread(target=server.run, args=([listener],), name="s1rt-server", daemon=True)
            _announce(service, listener)
            thread.start()
            try:
                service.models.start(deployment.start(opened))
            except BaseException:
                service.models.start(())
                server.should_exit = True
                thread.join()
                service.stop_threads()
                raise
            del opened  # or the first planners would outlive a reload
            try:
                _serve_until_drained(server, thread, service, reloader)
            finally:
                for each in service.models.served:
                    each.model.close()


def _serve_until_drained(
    server: uvicorn.Server, thread: threading.Thread, service: Service, reloader: "_Reloader"
) -> None:
    def drain(number: int, frame: FrameType | None) -> None:
        if server.should_exit:
            _stop_at_once(number, frame)
        server.should_exit = True

    with _on_signal(_STOPS, drain):
        _log.info("Ready.")
        while thread.is_alive() and not server.should_exit:
            reloader.start_if_requested(service)
            thread.join(_POLL_SECONDS)
        if not server.should_exit:
            raise S1rtError("The HTTP server stopped by itself. The log above says why.")
        _log.info("Draining (%d in progress). A second signal stops at once.", service.slots.used)
        thread.join()
        if reloader.running:  # a load cannot be interrupted, and nobody needs its models now
            os._exit(0)
        service.stop_threads()


class _Reloader:
    """Runs one reload at a time. Signals that come during a load lead to one more after it."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._requested = False
        self._thread = threading.Thread()

    @property
    def running(self) -> bool:
        return self._thread.is_alive()

    def request(self, *_: object) -> None:
        self._requested = True

    def start_if_requested(self, service: Service) -> None:
        if self._requested and not self.running:
            self._requested = False
            self._thread = threading.Thread(None, self._reload, "s1rt-reload", (service,), daemon=True)
            self._thread.start()

    def _reload(self, service: Service) -> None:
        try:
            service.keys.read_again()
        except S1rtError as error:
            _log.error("The API keys stay as they were: %s", error)
        self._deployment.reload(service.models)


class _Server(uvicorn.Server):
    """Drains for as long as there is work, but does not wait for clients that have stalled."""

    def __init__(self, service: Service) -> None:
        config = uvicorn.Config(
            SystemOneApp(service),
            lifespan="off",
            ws="none",
            log_level="warning",
            access_log=False,  # a query string could hold request text
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)
        self._service = service

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        watch = asyncio.create_task(self._drop_stalled_clients())
        try:
            await super().shutdown(sockets)
        finally:
            watch.cancel()

    async def _drop_stalled_clients(self) -> None:
        busy_at = time.monotonic()
        while time.monotonic() - max(busy_at, self._service.budget.moved_at) < STALL_SECONDS:
            if self._service.slots.used:
                busy_at = time.monotonic()
            await asyncio.sleep(_POLL_SECONDS)
        connections = list(self.server_state.connections)
        _log.warning("Closing the connections that have stalled (%d).", len(connections))
        for connection in connections:
            connection.transport.abort()


@contextlib.contextmanager
def _on_signal(numbers: tuple[int, ...], handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        for number in numbers:
            restore.callback(signal.signal, number, signal.signal(number, handler))
        yield


@contextlib.contextmanager
def _prompt_switching() -> Iterator[None]:
    usual = sys.getswitchinterval()
    sys.setswitchinterval(min(usual, SWITCH_SECONDS))
    try:
        yield
    finally:
        sys.setswitchinterval(usual)


def _stop_at_once(number: int, _: FrameType | None) -> None:
    """End the process now.

    An exception would not do, because an import in progress can swallow it. Nor would the signal's default
    action, because Linux does not apply that to a container's process 1.
    """
    os._exit(128 + number)


def _listen(host: str, port: int, keys: ApiKeys | None) -> socket.socket:
    """Open the port. If `keys` are given and there are none, it must be on loopback."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if keys:
            keys.require_beyond_loopback(str(address[0]))
        # asyncio turns Nagle's algorithm off only if the socket names its protocol; with it on, replies lag.
        return socket.socket(family, kind, protocol, socket.create_server(address, family=family).detach())
    except (OSError, UnicodeError) as error:
        raise S1rtError(
            f"Cannot listen on port {port} of {host!r}: {error}. Choose another --port or --host."
        ) from error


def _announce(service: Service, listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    _log.info("Listening on %s, and loading %s.", url, ", ".join(service.models.names))
