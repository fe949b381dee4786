"""Runs the app as a process: listen, load, serve, drain."""

import contextlib
import ipaddress
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from os import PathLike
from types import FrameType

import uvicorn

from s1rt.runtime.backends.names import BackendChoice
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.errors import S1rtError
from s1rt.runtime.families.registry import family_named
from s1rt.runtime.http.app import SystemOneApp
from s1rt.runtime.http.service import Service
from s1rt.runtime.loading import open_planner, start_model

_KEEP_ALIVE_SECONDS = 75
"""Longer than clients and load balancers keep an idle connection, so that they are the ones to close it."""
_GPU_SWITCH_SECONDS = 0.0002
"""After each CUDA call, a pass may wait this long for Python's lock. The default is 5 ms."""
_log = logging.getLogger("s1rt")


def serve(
    path: str | PathLike[str],
    backend: BackendChoice,
    *,
    host: str,
    port: int | None,
    name: str | None,
    api_key: str | None,
    max_queue: int,
    body_timeout: float,
    device: int = 0,
    **options: object,
) -> None:
    """Serve until SIGTERM or SIGINT. Call it on the main thread, which loads the model and then waits."""
    bundle = Bundle.open(path)
    planner = open_planner(bundle, **options)
    family = family_named(bundle.manifest.family)
    service = Service(
        family, planner, max_queue=max_queue, name=name, api_key=api_key, body_timeout=body_timeout
    )
    server = _server_for(service)
    with _listen(host, service.api.port if port is None else port) as listener, _on_signal(_stop_at_once):
        thread = threading.Thread(target=server.run, args=([listener],), name="s1rt-server", daemon=True)
        _announce(service, listener)
        thread.start()
        try:
            model = start_model(bundle, planner, backend, max_queue, device)
        except BaseException:
            service.start(None)
            server.should_exit = True
            thread.join()
            service.stop_threads()
            raise

        def drain(number: int, frame: FrameType | None) -> None:
            if server.should_exit:
                _stop_at_once(number, frame)
            server.should_exit = True

        with model, _on_signal(drain), _prompt_switching(model.backend):
            service.start(model)
            _log.info("Ready.")
            while thread.is_alive() and not server.should_exit:
                thread.join(0.1)
            if not server.should_exit:
                raise S1rtError("The HTTP server stopped by itself. The log above says why.")
            _log.info("Draining (%d in progress). A second signal stops at once.", service.request_slots.used)
            thread.join()
            service.stop_threads()


def _server_for(service: Service) -> uvicorn.Server:
    config = uvicorn.Config(
        SystemOneApp(service),
        lifespan="off",
        ws="none",
        log_level="warning",
        access_log=False,  # a query string could hold request text
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    return uvicorn.Server(config)


@contextlib.contextmanager
def _on_signal(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        for number in (signal.SIGTERM, signal.SIGINT):
            restore.callback(signal.signal, number, signal.signal(number, handler))
        yield


@contextlib.contextmanager
def _prompt_switching(backend: str) -> Iterator[None]:
    """Keep threads that parse requests from starving the one that feeds a GPU."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(usual if backend == "cpu" else min(usual, _GPU_SWITCH_SECONDS))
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


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        # asyncio turns Nagle's algorithm off only if the socket names its protocol; with it on, replies lag.
        return socket.socket(family, kind, protocol, socket.create_server(address, family=family).detach())
    except (OSError, UnicodeError) as error:
        raise S1rtError(
            f"Cannot listen on port {port} of {host!r}: {error}. Choose another --port or --host."
        ) from error


def _announce(service: Service, listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    _log.info("Listening on %s, and loading %s.", url, service.api.name)
    if not service.needs_key and not ipaddress.ip_address(host).is_loopback:
        _log.warning("Anyone who can reach this port can use the model. Set S1RT_API_KEY to require a key.")
