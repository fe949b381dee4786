"""The `serve` command."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from s1rt.cli import options
from s1rt.runtime.errors import require
from s1rt.runtime.files.text import valid_unicode
from s1rt.runtime.http.settings import BODY_TIMEOUT, ServerSettings


def serve(
    bundle: options.BundleSource,
    others: Annotated[
        list[str] | None,
        Argument(help="More bundles. A request chooses one by its model.", show_default=False),
    ] = None,
    host: Annotated[str, Option(help="The address to listen on; 0.0.0.0 for all.")] = "127.0.0.1",
    port: Annotated[
        int | None,
        Option(min=0, max=65535, help="0 takes a free one.", show_default="8001 if Vela is first, else 8000"),
    ] = None,
    backend: options.Backend = "auto",
    device: options.Device = 0,
    precision: options.PrecisionOption = None,
    threads: options.Threads = None,
    verbose: options.Verbose = False,
    name: Annotated[
        list[str] | None,
        Option(
            help="The model name that requests give; one for each bundle.", show_default="the model's own"
        ),
    ] = None,
    api_key: Annotated[
        list[str] | None,
        Option(
            help="Require this bearer key, or one of these. S1RT_API_KEY keeps it out of the process list."
        ),
    ] = None,
    api_key_file: Annotated[
        Path | None, Option(help="A file with a key on each line, which SIGHUP reads again.")
    ] = None,
    no_auth: Annotated[
        bool, Option("--no-auth", help="Allow listening beyond loopback with no key.")
    ] = False,
    max_queue: Annotated[
        int, Option(min=1, help="The requests held at once for each model. More get status 429.")
    ] = 64,
    max_request_tokens: Annotated[
        int | None, Option(min=1, help="Refuse a request that would compute more tokens, with status 413.")
    ] = None,
    deadline: Annotated[
        float | None, Option(help="Drop a request that has no answer after these seconds, with status 504.")
    ] = None,
    body_timeout: Annotated[
        float, Option(help="The seconds that a body may take to arrive, and a large reply to be read.")
    ] = BODY_TIMEOUT,
    access_log: Annotated[
        bool, Option("--access-log", help="Print a line of JSON for each request, without its text.")
    ] = False,
    overflow: options.OverflowOption = None,
    noul_calibration: Annotated[
        bool | None, Option(help="Calibrate Vela's yes-or-no answers.", show_default="as the model says")
    ] = None,
) -> None:
    """Serve the System One API over HTTP. SIGHUP loads the bundles again."""
    require("s1rt.runtime.http.server", "serve")
    from s1rt.runtime.bundle.reference import absolute
    from s1rt.runtime.http import server
    from s1rt.runtime.http.deployment import Deployment

    for handler in logging.getLogger("s1rt").handlers:
        handler.setFormatter(
            logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%S%z")
        )
    deployment = Deployment(
        paths=[absolute(path) for path in (bundle, *(others or ()))],
        names=[valid_unicode(each) for each in name or ()],
        backend=backend,
        device=device,
        precision=precision,
        threads=threads,
        max_queue=max_queue,
        options=options.family_options(overflow=overflow, noul_calibration=noul_calibration),
    )
    settings = ServerSettings(
        api_key or (), api_key_file, body_timeout, deadline, max_request_tokens, access_log, no_auth
    )
    server.serve(deployment, settings, host, port)
