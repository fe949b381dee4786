"""export."""

from typing import Annotated, Literal

from typer import Option

from s1rt.cli import options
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
) -> None:
    """Trace a checkpoint to ONNX graphs and freeze its tensors. The bundle then runs on the CPU."""
    timeline = progress()
    with timeline.activity("read checkpoint"):
        require("s1rt.export.exporter", "export")
        from s1rt.export import exporter
        from s1rt.export.families.open import open_checkpoint

        opened = open_checkpoint(
            checkpoint,
            adapter=adapter,
            revision=revision,
            max_pixels=max_pixels,
            family=family,
            modality=modality,
        )
    exporter.export(opened, output, mode=mode, timeline=timeline)
    stderr.print(f"Wrote {output}. `s1rt build` adds the engines, and `s1rt verify` checks it.")
