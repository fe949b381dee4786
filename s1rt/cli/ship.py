"""The `push` and `pull` commands."""

from typing import Annotated

from typer import Argument

from s1rt.cli import options
from s1rt.runtime.errors import S1rtError


def push(
    bundle: options.BundleSource,
    url: Annotated[str, Argument(help="A folder, or an s3://, gs:// or az:// URL.", show_default=False)],
) -> None:
    """Upload a bundle, and print the reference that means exactly its bytes."""
    from s1rt.runtime.bundle.bundle import Bundle
    from s1rt.store import shipping

    print(shipping.push(Bundle.open(bundle), url))


def pull(
    reference: Annotated[
        str, Argument(help="URL@sha256:HEX, as `s1rt push` printed it.", show_default=False)
    ],
    output: options.Output,
) -> None:
    """Download a bundle into a folder, and check every file of it."""
    from s1rt.runtime.bundle.reference import Reference
    from s1rt.store import shipping

    if not (parsed := Reference.parse(reference)):
        raise S1rtError(f"{reference} is not a reference. Give the URL@sha256:HEX that `s1rt push` printed.")
    shipping.pull(parsed, output)
