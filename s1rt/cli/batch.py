"""The `batch` command."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, cast

from typer import Argument, Exit, Option

from s1rt.cli import options, row_options
from s1rt.cli.console import CHECK_FAILED, INTERRUPTED, row_progress, stderr
from s1rt.runtime.errors import S1rtError, require

if TYPE_CHECKING:
    from s1rt.runtime.batch.run import Format


def batch(
    bundle: options.BundleSource,
    input: Annotated[
        Path,
        Argument(
            help="JSON Lines requests; with --questions, a table: CSV, JSON, .xlsx or Parquet.",
            show_default=False,
        ),
    ],
    output: Annotated[
        Path,
        Option(
            "--output", "-o", callback=options.local, help="The file to write. An unfinished one is resumed."
        ),
    ],
    questions: row_options.Questions = None,
    preset: row_options.Presets = None,
    text: row_options.Text = None,
    id: row_options.Id = None,
    encoding: row_options.Encoding = None,
    sheet: row_options.Sheet = None,
    format: Annotated[
        Literal["jsonl", "csv", "tsv", "xlsx", "parquet"] | None,
        Option(help="The output's format.", show_default="by its suffix, else jsonl"),
    ] = None,
    keep: Annotated[
        list[str] | None,
        Option(help="A column to carry along to the output; repeat it for several, or give '*'."),
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Start again, replacing the output.")] = False,
    backend: options.Backend = "auto",
    device: options.Device = 0,
    precision: options.PrecisionOption = None,
    threads: options.Threads = None,
    verbose: options.Verbose = False,
    overflow: options.OverflowOption = None,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on this Ray cluster: HOST:PORT, or auto.")
    ] = None,
    actors: Annotated[
        int | None, Option(min=1, help="With --ray, the models to run.", show_default="one per GPU or node")
    ] = None,
) -> None:
    """Answer every row of a file, in order. Exits with 1 if a row was bad."""
    from s1rt.runtime.batch.answering import HOW_TO_RESUME
    from s1rt.runtime.batch.model_choice import ModelChoice
    from s1rt.runtime.batch.output import unfinished_run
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
    _protect(
        [input, questions, *(opened.folder / name for name in (MANIFEST, *opened.manifest.files))], output
    )
    asked = row_options.questions_of(questions, preset)
    earlier = None if overwrite else unfinished_run(output)
    legacy = bool(earlier and earlier.legacy)
    chosen = format or "jsonl" if legacy else _format_of(output, format)  # no suffix counted when it began
    rows = row_options.open_rows(input, asked, text, id, encoding, sheet, carried=keep or (), legacy=legacy)
    choice = ModelChoice(
        bundle, backend, options.family_options(overflow=overflow), device, precision, threads
    )
    saved = ""

    def on_progress(done: int, total: int) -> None:
        nonlocal saved
        saved = f"{done:,} of {total:,} rows are saved in {output}. {HOW_TO_RESUME}" if done else ""
        show(done, total)

    try:
        with row_progress() as show:
            tally = run_batch(
                choice,
                rows,
                output,
                runner,
                format=chosen,
                overwrite=overwrite,
                on_progress=on_progress,
            )
    except KeyboardInterrupt:
        stderr.print(f"Interrupted. {saved or 'Nothing was written; run the same command again to resume.'}")
        os._exit(INTERRUPTED)  # the output is closed, and an orderly exit would wait for the rows in flight
    cut = f" Text was cut, and not all read, in {tally.cut:,} of them." if tally.cut else ""
    stderr.print(f"{output}: {tally.rows - tally.bad:,} answered, {tally.bad:,} bad.{cut}")
    if error := tally.first_error:
        stderr.print(f"The first bad row is on line {error.line} of {input}. {error.message[:500]}")
        raise Exit(CHECK_FAILED)


def _format_of(output: Path, format: "Format | None") -> "Format":
    named = output.suffix.lower().removeprefix(".")
    if named in ("xls", "ods", "xlsm"):
        raise S1rtError(f"s1rt writes no .{named} file. Name the output .xlsx.")
    if named in ("xlsx", "parquet") and format not in (None, named):
        raise S1rtError(
            f"{output} would not open as what its name says. Name it .{format}, or leave out --format."
        )
    return format or cast("Format", named if named in ("csv", "tsv", "xlsx", "parquet") else "jsonl")


def _protect(sources: list[Path | None], output: Path) -> None:
    for source in sources:
        if source and source.exists() and output.exists() and output.samefile(source):
            raise S1rtError(f"The output would replace {source}, which the run reads. Choose another output.")
