"""slim."""

from typing import Annotated

from typer import Option

from s1rt.cli import options
from s1rt.cli.console import stderr
from s1rt.runtime.backends.names import BackendName


def slim(
    bundle: options.BundlePath,
    output: options.Output,
    backend: Annotated[BackendName, Option(help="The backend that will run it.")],
) -> None:
    """Write a bundle with only the files that one backend needs."""
    from s1rt.engines.slim import slim as write_slim
    from s1rt.runtime.bundle.bundle import Bundle

    full = Bundle.open(bundle)
    slimmed = write_slim(full, output, backend)
    stderr.print(f"Wrote {output}: {slimmed.size / 1e6:,.1f} MB, of {full.size / 1e6:,.1f} MB.")
