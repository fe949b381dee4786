"""The `ask` command."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument

from s1rt.cli import options
from s1rt.cli.console import print_json
from s1rt.runtime.errors import RequestError, S1rtError
from s1rt.runtime.files.text import decode_text, read_text
from s1rt.runtime.requests.files import parse_json


def ask(
    bundle: options.BundlePath,
    file: Annotated[str, Argument(help="A System One request as JSON; - is standard input.")] = "-",
    backend: options.Backend = "auto",
    device: options.Device = 0,
) -> None:
    """Answer one request, as JSON on standard output."""
    from s1rt.runtime.bundle.bundle import Bundle
    from s1rt.runtime.loading import load, open_planner

    opened = Bundle.open(bundle)
    source = "The input" if file == "-" else file
    text = decode_text(sys.stdin.buffer.read(), source) if file == "-" else read_text(Path(file))
    if not text.strip():
        raise S1rtError(f"{source} is empty. Give a JSON object with model, state and questions.")
    body = parse_json(text, source)
    try:
        open_planner(opened).plan(body)  # a bad request should not have to wait for the weights
        with load(bundle, backend, device=device) as model:
            print_json(model.system_one_request(body))
    except RequestError as error:
        raise S1rtError(f"The request was refused ({error.status}): {error}") from error
