"""Runs the app as a process: listen, load, serve, drain."""

import contextlib
import ipaddress
import logging
import signal
import socket
import threading
from collections.abc import Iterator
from os import PathLike

import uvicorn

from s1rt.runtime.backends.selection import BackendChoice
from s1rt.runtime.bundle import Bundle
from s1rt.runtime.errors import S1rtError
from s1rt.runtime.families import family_named
from s1rt.runtime.http.app import SystemOneApp
from s1rt.runtime.http.service import Service
from s1rt.runtime.loading import open_planner, start_model

_KEEP_ALIVE_SECONDS = 75
"""Longer than clients and load balancers keep an idle connection, so that they are the ones to close it."""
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
    **options: object,
) -> None:
    """Serve until SIGTERM or SIGINT. Call it on the main thread, which loads the model and then waits."""
    bundle = Bundle.open(path)
    planner = open_planner(bundle, **options)
    family = family_named(bundle.manifest.family)
    service = Service(
        family, planner, max_queue=max_queue, name=name, api_key=api_key, body_timeout=body_timeout
    )
    with (
        _listen(host, service.api.port if port is None else port) as listener,
        contextlib.ExitStack() as closed_after_draining,
        _serving(service, listener) as thread,
        contextlib.suppress(KeyboardInterrupt),
    ):
        model = None
        try:
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, _interrupt)
            _announce(service, listener)
            model = closed_after_draining.enter_context(start_model(bundle, planner, backend, max_queue))
        finally:
            service.start(model)
        _log.info("Ready.")
        while thread.is_alive():
            # Not join(), which takes a thread for ended once it has been interrupted (Python 3.11, 3.12).
            threading.Event().wait(1)
        raise S1rtError("The HTTP server stopped by itself. The log above says why.")


def _interrupt(*_: object) -> None:
    """The first signal drains; a second one ends the process at once."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)
    raise KeyboardInterrupt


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


@contextlib.contextmanager
def _serving(service: Service, listener: socket.socket) -> Iterator[threading.Thread]:
    config = uvicorn.Config(
        SystemOneApp(service),
        lifespan="off",
        ws="none",
        log_level="warning",
        access_log=False,  # a query string could hold request text
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="s1rt-server", daemon=True)
    thread.start()
    try:
        yield thread
    finally:
        if admitted := service.places.used:
            _log.info("Finishing %d requests. A second signal stops at once.", admitted)
        server.should_exit = True
        thread.join()
