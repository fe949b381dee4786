"""The `batch` command."""

import contextlib
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from s1rt.cli import options
from s1rt.cli.console import CHECK_FAILED, stderr
from s1rt.runtime.errors import S1rtError, require
from s1rt.runtime.families.vela.options import Overflow
from s1rt.runtime.files.text import legible

_LOG_SECONDS = 30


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
    questions: Annotated[Path | None, Option(help="A JSON file of questions to ask about each row.")] = None,
    text: Annotated[
        list[str] | None, Option(help="A column to ask about; repeat it for several.", show_default="by name")
    ] = None,
    id: Annotated[str | None, Option(help="The column to copy to the output.", show_default="id")] = None,
    encoding: Annotated[str | None, Option(help="The input's encoding.", show_default="detected")] = None,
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
    from s1rt.runtime.batch.rows import InputRows
    from s1rt.runtime.batch.run import BatchRunner, in_this_process, run_batch
    from s1rt.runtime.bundle.bundle import Bundle
    from s1rt.runtime.bundle.formats import MANIFEST
    from s1rt.runtime.requests.files import read_questions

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
    asked = read_questions(questions) if questions else None
    rows = InputRows.open(
        input, asked, texts=[legible(name) for name in text or ()], id=id and legible(id), encoding=encoding
    )
    choice = ModelChoice(bundle, backend, {"overflow": overflow} if overflow else {}, device)
    with _progress() as show:
        tally = run_batch(choice, rows, output, runner, overwrite=overwrite, on_progress=show)
    stderr.print(f"{output}: {tally.rows - tally.bad:,} answered, {tally.bad:,} bad.")
    if error := tally.first_error:
        stderr.print(f"The first bad row is on line {error.line} of {input}. {error.message[:500]}")
        raise Exit(CHECK_FAILED)


def _protect(sources: list[Path | None], output: Path) -> None:
    for source in sources:
        if source and source.exists() and output.exists() and output.samefile(source):
            raise S1rtError(f"The output would replace {source}, which the run reads. Choose another output.")


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[int, int], None]]:
    """Yield a function that shows progress: as a bar on a terminal, and elsewhere as a line now and then."""
    from rich.progress import MofNCompleteColumn, Progress

    bar = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=stderr, transient=True)
    logged = time.monotonic()

    def show(done: int, total: int) -> None:
        nonlocal logged
        if not bar.tasks:
            stderr.print(f"Resuming: {done:,} of {total:,} rows are done." if done else f"Rows: {total:,}.")
            bar.add_task("Answering", total=total, completed=done)
        [task] = bar.tasks
        bar.update(task.id, completed=done)
        if not stderr.is_interactive and time.monotonic() - logged >= _LOG_SECONDS:
            logged = time.monotonic()
            left = f", about {timedelta(seconds=task.time_remaining)} left" if task.time_remaining else ""
            stderr.print(f"{done:,} of {total:,} rows ({done / total:.0%}){left}")

    with bar if stderr.is_interactive else contextlib.nullcontext():
        yield show
