"""The `compile` command."""

from s1rt.cli import options
from s1rt.cli.console import progress
from s1rt.cli.verify import VerifyBackend, check_printer, print_verdict, require_verifier
from s1rt.runtime.errors import require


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
