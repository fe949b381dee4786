"""The `serve` command."""

from typing import Annotated

from typer import Option

from s1rt.cli import options
from s1rt.runtime.errors import require
from s1rt.runtime.families.vela.options import Overflow
from s1rt.runtime.files.text import legible


def serve(
    bundle: options.BundlePath,
    host: Annotated[str, Option(help="The address to listen on; 0.0.0.0 for all.")] = "127.0.0.1",
    port: Annotated[
        int | None,
        Option(min=0, max=65535, help="0 takes a free one.", show_default="8001 for Vela, 8000 for Cua-S1"),
    ] = None,
    backend: options.Backend = "auto",
    device: options.Device = 0,
    name: Annotated[
        str | None, Option(help="The model name that requests give.", show_default="the model's own")
    ] = None,
    api_key: Annotated[
        str | None, Option(help="Require this bearer key. S1RT_API_KEY keeps it out of the process list.")
    ] = None,
    max_queue: Annotated[int, Option(min=1, help="The requests held at once. More get status 429.")] = 64,
    body_timeout: Annotated[float, Option(help="The seconds that a body may take to arrive.")] = 30.0,
    overflow: Annotated[
        Overflow | None,
        Option(help="What Vela does with text that is over its context length.", show_default="truncate"),
    ] = None,
    noul_calibration: Annotated[
        bool | None, Option(help="Calibrate Vela's yes-or-no answers.", show_default="as the model says")
    ] = None,
) -> None:
    """Serve the System One API over HTTP."""
    require("s1rt.runtime.http.server", "serve")
    from s1rt.runtime.http import server

    family_options = {"overflow": overflow, "noul_calibration": noul_calibration}
    server.serve(
        bundle,
        backend,
        device=device,
        host=host,
        port=port,
        name=name and legible(name),
        api_key=api_key,
        max_queue=max_queue,
        body_timeout=body_timeout,
        **{key: value for key, value in family_options.items() if value is not None},
    )
