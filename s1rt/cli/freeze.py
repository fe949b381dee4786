"""The `freeze` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from s1rt.cli import options
from s1rt.cli.checkpoints import read_checkpoint
from s1rt.cli.console import progress, stderr
from s1rt.runtime.errors import S1rtError


def freeze(
    checkpoint: options.Checkpoint,
    output: options.Output,
    adapter: options.Adapter = None,
    revision: options.Revision = None,
    max_pixels: options.MaxPixels = None,
    family: options.Family = None,
    modality: options.Modality = None,
    requests: Annotated[
        Path | None,
        Option(
            help="Your own requests in place of the built-in ones: lines as for batch, or one JSON value."
        ),
    ] = None,
    mode: options.ModeOption = "standard",
    format: Annotated[str, Option(help="native, or boundary for Cua-S1's upstream format.")] = "native",
) -> None:
    """Record what the reference model computes, for `s1rt verify --frozen`."""
    from s1rt.runtime.api.files import read_requests, with_model

    if requests and mode != "standard":
        raise S1rtError(
            "--mode chooses among the built-in requests, which --requests replaces. Give only one."
        )
    bodies = read_requests(requests) if requests else None
    timeline = progress()
    opened = read_checkpoint(timeline, checkpoint, adapter, revision, max_pixels, family, modality)
    from s1rt.export.reference.freeze import freeze as write_frozen

    if bodies:
        bodies = {name: with_model(body, opened.planner.name) for name, body in bodies.items()}
    write_frozen(opened, output, mode=mode, requests=bodies, format=format, timeline=timeline)
    stderr.print(f"Wrote {output}.")
