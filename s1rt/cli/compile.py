"""The command `compile`, and its steps as commands: `export`, `freeze` and `build`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from s1rt.cli import options
from s1rt.cli.console import print_json, progress, stderr
from s1rt.cli.verify import VerifyBackend, check_printer, print_verdict, require_verifier
from s1rt.runtime.errors import S1rtError, require
from s1rt.runtime.progress import Timeline

if TYPE_CHECKING:
    from s1rt.export.families.open import Checkpoint
    from s1rt.runtime.families.cua.config import Modality


def read_checkpoint(
    timeline: Timeline,
    checkpoint: str,
    adapter: str | None,
    revision: str | None,
    max_pixels: int | None,
    family: str | None,
    modality: "Modality | None",
) -> "Checkpoint":
    """Open a checkpoint as one activity, which includes the seconds that torch takes to import."""
    with timeline.activity("read checkpoint"):
        require("s1rt.export.exporter", "export")
        from s1rt.export.families.open import open_checkpoint

        return open_checkpoint(
            checkpoint,
            adapter=adapter,
            revision=revision,
            max_pixels=max_pixels,
            family=family,
            modality=modality,
        )


def compile(
    checkpoint: options.Checkpoint,
    output: options.Output,
    adapter: options.Adapter = None,
    revision: options.Revision = None,
    max_pixels: options.MaxPixels = None,
    family: options.Family = None,
    modality: options.Modality = None,
    gpu: options.Gpu = "rtx4090",
    max_tokens: options.MaxTokens = None,
    tensorrt: options.TensorRt = "rtx",
    engines: options.Engines = None,
    precision: options.ExportPrecision = "fp32",
    smoothing: options.Smoothing = None,
    backend: VerifyBackend = "auto",
    device: options.Device = 0,
    mode: options.ModeOption = "standard",
    report: options.Report = None,
    as_json: options.AsJson = False,
) -> None:
    """Export a checkpoint, build its engines and verify them. It needs no GPU."""
    require_verifier()
    require("s1rt.compiler", "export")
    from s1rt import compiler

    verification = compiler.compile(
        checkpoint,
        output,
        adapter=adapter,
        revision=revision,
        max_pixels=max_pixels,
        family=family,
        modality=modality,
        gpu=gpu,
        max_tokens=max_tokens,
        tensorrt=tensorrt,
        engines=engines,
        precision=precision,
        smoothing=smoothing,
        backend=backend,
        device=device,
        mode=mode,
        report=report,
        timeline=progress(),
        on_check=check_printer(),
    )
    print_verdict(verification, report, as_json)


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


def build(
    bundle: options.BundlePath,
    gpu: options.Gpu = "rtx4090",
    max_tokens: options.MaxTokens = None,
    tensorrt: options.TensorRt = "rtx",
    engines: options.Engines = None,
    as_json: options.AsJson = False,
) -> None:
    """Build a bundle's TensorRT engines, and the kernels that run between them."""
    from s1rt.engines.build.build import build as build_engines
    from s1rt.runtime.bundle.bundle import Bundle

    built = build_engines(
        Bundle.open(bundle),
        gpu=gpu,
        max_tokens=max_tokens,
        flavour=tensorrt,
        engines=engines,
        timeline=progress(),
    )
    if as_json:
        print_json(built.manifest.build)
