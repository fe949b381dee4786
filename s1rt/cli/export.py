"""The `export` command."""

from typing import Annotated, Literal

from typer import Option

from s1rt.cli import options
from s1rt.cli.checkpoints import read_checkpoint
from s1rt.cli.console import progress, stderr
from s1rt.runtime.errors import require


def export(
    checkpoint: options.Checkpoint,
    output: options.Output,
    adapter: options.Adapter = None,
    revision: options.Revision = None,
    max_pixels: options.MaxPixels = None,
    family: options.Family = None,
    modality: options.Modality = None,
    mode: Annotated[
        Literal["standard", "audit"], Option(help="audit also freezes the long cases.")
    ] = "standard",
    precision: options.ExportPrecision = "fp32",
    smoothing: options.Smoothing = None,
) -> None:
    """Trace a checkpoint to ONNX graphs and freeze its tensors. The bundle then runs on the CPU."""
    from s1rt.runtime.api.files import read_requests

    requests = read_requests(smoothing) if smoothing else None
    require("s1rt.export.exporter", "export")
    from s1rt.export import exporter

    exporter.wants_int8(precision, smoothing is not None)  # before any download
    timeline = progress()
    opened = read_checkpoint(timeline, checkpoint, adapter, revision, max_pixels, family, modality)
    exporter.export(opened, output, mode=mode, precision=precision, smoothing=requests, timeline=timeline)
    stderr.print(f"Wrote {output}. `s1rt build` adds the engines, and `s1rt verify` checks it.")
