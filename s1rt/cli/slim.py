"""The `slim` command."""

from typing import Annotated

from typer import Option

from s1rt.cli import options
from s1rt.cli.console import stderr
from s1rt.runtime.backends.names import BackendName
from s1rt.runtime.bundle.precision import Precision
from s1rt.runtime.errors import S1rtError


def slim(
    bundle: options.BundleSource,
    output: options.Output,
    backend: Annotated[
        BackendName | None, Option(help="The backend that will run it.", show_default="cpu, for int8")
    ] = None,
    precision: options.PrecisionOption = None,
) -> None:
    """Write a bundle with only the files that one backend needs."""
    from s1rt.engines.slim import slim as write_slim
    from s1rt.runtime.bundle.bundle import Bundle

    if not backend and precision is not Precision.INT8:
        raise S1rtError("Say which backend will run it: --backend tensorrt, cuda or cpu.")
    full = Bundle.open(bundle)
    slimmed = write_slim(full, output, backend or "cpu", precision)
    stderr.print(f"Wrote {output}: {slimmed.size / 1e6:,.1f} MB, of {full.size / 1e6:,.1f} MB.")
