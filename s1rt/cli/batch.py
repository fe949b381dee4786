"""The `batch` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from s1rt.cli import options, row_options
from s1rt.cli.console import CHECK_FAILED, row_progress, stderr
from s1rt.runtime.errors import S1rtError, require
from s1rt.runtime.families.vela.options import Overflow


def batch(
    bundle: options.BundlePath,
    input: Annotated[
        Path,
        Argument(
            help="JSON Lines requests; with --questions, a CSV or JSON Lines table.", show_default=False
        ),
    ],
    output: Annotated[
        Path, Option("--output", "-o", help="The JSON Lines file to write. An unfinished one is resumed.")
    ],
    questions: row_options.Questions = None,
    text: row_options.Text = None,
    id: row_options.Id = None,
    encoding: row_options.Encoding = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Start again, replacing the output.")] = False,
    backend: options.Backend = "auto",
    device: options.Device = 0,
    overflow: Annotated[
        Overflow | None,
        Option(
            help="Vela: cut text that is over the context length, or make it a bad row.",
            show_default="truncate",
        ),
    ] = None,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on this Ray cluster: HOST:PORT, or auto.")
    ] = None,
    actors: Annotated[
        int | None, Option(min=1, help="With --ray, the models to run.", show_default="one per GPU or node")
    ] = None,
) -> None:
    """Answer every row of a file, in order. Exits with 1 if a row was bad."""
    from s1rt.runtime.batch.model_choice import ModelChoice
    from s1rt.runtime.batch.run import BatchRunner, in_this_process, run_batch
    from s1rt.runtime.bundle.bundle import Bundle
    from s1rt.runtime.bundle.formats import MANIFEST

    runner: BatchRunner = in_this_process
    if ray is not None:
        if device:
            raise S1rtError("--device does not go with --ray, which gives each actor its own GPU.")
        require("s1rt.runtime.cluster.data", "ray")
        from s1rt.runtime.cluster.data import RayCluster

        runner = RayCluster(ray, actors)
    elif actors:
        raise S1rtError("--actors needs --ray. Without it, one model uses the whole machine.")
    opened = Bundle.open(bundle)
    _protect([input, questions, *(bundle / name for name in (MANIFEST, *opened.manifest.files))], output)
    rows = row_options.open_rows(bundle, input, questions, text, id, encoding)
    choice = ModelChoice(bundle, backend, {"overflow": overflow} if overflow else {}, device)
    with row_progress() as show:
        tally = run_batch(choice, rows, output, runner, overwrite=overwrite, on_progress=show)
    stderr.print(f"{output}: {tally.rows - tally.bad:,} answered, {tally.bad:,} bad.")
    if error := tally.first_error:
        stderr.print(f"The first bad row is on line {error.line} of {input}. {error.message[:500]}")
        raise Exit(CHECK_FAILED)


def _protect(sources: list[Path | None], output: Path) -> None:
    for source in sources:
        if source and source.exists() and output.exists() and output.samefile(source):
            raise S1rtError(f"The output would replace {source}, which the run reads. Choose another output.")
