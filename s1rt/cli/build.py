"""The `build` command."""

from s1rt.cli import options
from s1rt.cli.console import print_json, progress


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
