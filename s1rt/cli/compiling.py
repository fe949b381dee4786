"""compile, and the steps that it is made of."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from s1rt.cli import options
from s1rt.cli.console import print_json, progress, stderr
from s1rt.cli.verifying import VerifyBackend, require_verifier, run_verification
from s1rt.runtime.errors import S1rtError, require
from s1rt.runtime.timeline import Timeline

if TYPE_CHECKING:
    from s1rt.export.checkpoint import Checkpoint
    from s1rt.runtime.bundle import Bundle


def compile_(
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
    backend: VerifyBackend = "auto",
    mode: options.ModeOption = "standard",
    report: options.Report = None,
    as_json: options.AsJson = False,
) -> None:
    """Export a checkpoint, build its engines and verify them. It needs no GPU."""
    require_verifier()
    from s1rt.engines import build as builder
    from s1rt.engines.verification.targets import require_device
    from s1rt.engines.verification.verifier import Options
    from s1rt.runtime.manifest import FORMAT
    from s1rt.runtime.outputs import staged_output
    from s1rt.runtime.qualification import carry_qualification

    # Whatever would stop a later step should stop the command now, not after minutes of exporting.
    verifying = Options(backend, mode, report=report)
    verifying.prepare(output)
    builder.require_builder(gpu, tensorrt)
    require_device(backend)
    timeline = progress()
    with staged_output(output, FORMAT) as staging:
        opened = _open(checkpoint, adapter, revision, max_pixels, family, modality, timeline)
        builder.profile_tokens(opened.contents.backbone.max_tokens, max_tokens)
        carry_qualification(
            output, _build(_export(opened, staging, mode, timeline), gpu, max_tokens, tensorrt, timeline)
        )
    run_verification(output, verifying, timeline, as_json)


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
    _export(
        _open(checkpoint, adapter, revision, max_pixels, family, modality, timeline), output, mode, timeline
    )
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
        Option(help="Your own requests in place of the built-in ones: JSON Lines, or one JSON value."),
    ] = None,
    mode: options.ModeOption = "standard",
    format: Annotated[str, Option(help="native, or boundary for Cua-S1's upstream format.")] = "native",
) -> None:
    """Record what the reference model computes, for `s1rt verify --frozen`."""
    from s1rt.runtime.request_files import read_requests

    if requests and mode != "standard":
        raise S1rtError(
            "--mode chooses among the built-in requests, which --requests replaces. Give only one."
        )
    bodies = read_requests(requests) if requests else None
    timeline = progress()
    opened = _open(checkpoint, adapter, revision, max_pixels, family, modality, timeline)
    from s1rt.export import freezing

    freezing.freeze(opened, output, mode=mode, requests=bodies, format=format, timeline=timeline)
    stderr.print(f"Wrote {output}.")


def build(
    bundle: options.BundlePath,
    gpu: options.Gpu = "rtx4090",
    max_tokens: options.MaxTokens = None,
    tensorrt: options.TensorRt = "rtx",
    as_json: options.AsJson = False,
) -> None:
    """Build a bundle's TensorRT engines."""
    from s1rt.runtime.bundle import Bundle

    built = _build(Bundle.open(bundle), gpu, max_tokens, tensorrt, progress())
    if as_json:
        print_json(built.manifest.build)


def _open(
    checkpoint: str,
    adapter: str | None,
    revision: str | None,
    max_pixels: int | None,
    family: str | None,
    modality: options.Modality,
    timeline: Timeline,
) -> "Checkpoint":
    with timeline.activity("read checkpoint"):
        require("s1rt.export.exporter", "export")
        from s1rt.export.checkpoint import open_checkpoint

        return open_checkpoint(
            checkpoint,
            adapter=adapter,
            revision=revision,
            max_pixels=max_pixels,
            family=family,
            modality=modality,
        )


def _export(checkpoint: "Checkpoint", output: Path, mode: options.Mode, timeline: Timeline) -> "Bundle":
    from s1rt.export import exporter

    return exporter.export(checkpoint, output.resolve(), mode=mode, timeline=timeline)


def _build(
    bundle: "Bundle", gpu: str, max_tokens: int | None, flavour: options.TensorRt, timeline: Timeline
) -> "Bundle":
    from s1rt.engines import build as builder
    from s1rt.engines.budget import memory_summary

    built = builder.build(bundle, gpu=gpu, max_tokens=max_tokens, flavour=flavour, timeline=timeline)
    assert built.manifest.build is not None
    stderr.print(f"Built the engines: {memory_summary(built.manifest.build)}.")
    return built
