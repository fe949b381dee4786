"""What `eval`, `compare` and `calibrate` share: their input, and how they show what they found."""

import contextlib
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from s1rt.cli import options, row_options
from s1rt.cli.console import CHECK_FAILED, print_json, stderr, stdout
from s1rt.runtime.errors import S1rtError, require
from s1rt.runtime.files.text import valid_unicode

if TYPE_CHECKING:
    from s1rt.engines.reports.document import Document
    from s1rt.evaluate.labels import LabelledRows

Labelled = Annotated[
    Path,
    Argument(
        help='JSON Lines requests with "expected"; with --questions, a table with labels. - reads stdin.',
        show_default=False,
    ),
]
Labels = Annotated[
    list[str] | None,
    Option(
        "--label", metavar="QUESTION=COLUMN", help="Where a question's labels are.", show_default="its name"
    ),
]
MapLabel = Annotated[
    list[str] | None,
    Option("--map-label", metavar="OLD=NEW", help="Read a label as another; repeat it for several."),
]
SkipUnknown = Annotated[bool, Option("--skip-unknown", help="Leave out the labels that name no option.")]
Report = Annotated[
    Path | None,
    Option(callback=options.local, help="Write HTML, JSON, JUnit and Markdown files to this folder."),
]


def prepare(report: Path | None, *bundles: str | Path) -> None:
    """Check that the [eval] extra is there, and clear the report's folder."""
    for module in ("jinja2", "scipy", "sklearn"):
        require(module, "eval")
    from s1rt.engines.reports.folder import clear_folder

    if report:
        clear_folder(report, [*map(Path, bundles)])


@contextlib.contextmanager
def labelled_rows(
    input: Path,
    questions: Path | None,
    presets: Sequence[str] | None,
    labels: Sequence[str] | None,
    text: Sequence[str] | None,
    id: str | None,
    encoding: str | None,
    sheet: str | None,
    map_label: Sequence[str] | None,
    skip_unknown: bool,
) -> Iterator["LabelledRows"]:
    from s1rt.evaluate.labels import LabelledRows, label_columns, renames_of
    from s1rt.runtime.batch.columns import require_columns

    chosen = [valid_unicode(label) for label in labels or ()]
    asked = row_options.questions_of(questions, presets)
    columns = label_columns([*asked], chosen)
    name = "stdin" if input == Path("-") else str(input)
    with _as_file(input) as path:
        wanted = [column for own in columns.values() for column in own]
        try:
            rows = row_options.open_rows(path, asked, text, id, encoding, sheet, labels=wanted)
        except S1rtError as error:
            raise S1rtError(str(error).replace(str(path), name)) from error
        require_columns(rows.names, [label.partition("=")[2] or label for label in chosen])
        yield LabelledRows(
            rows, name, columns, renames_of([*map(valid_unicode, map_label or ())]), skip_unknown
        )


@contextlib.contextmanager
def _as_file(input: Path) -> Iterator[Path]:
    """Save a pipe to a temporary file, since the rows are read more than once."""
    if input != Path("-") and not input.is_fifo():
        yield input
        return
    with tempfile.NamedTemporaryFile(prefix="s1rt-", suffix=input.suffix) as saved:
        with contextlib.nullcontext(sys.stdin.buffer) if input == Path("-") else input.open("rb") as pipe:
            shutil.copyfileobj(pipe, saved)
        saved.flush()
        yield Path(saved.name).resolve()


def show(document: "Document", report: Path | None, as_json: bool) -> None:
    """Write the report and print the overview. Exit with 1 unless it passed."""
    from s1rt.engines.reports.document import PAGE
    from s1rt.engines.reports.folder import write_report
    from s1rt.engines.reports.formats import as_text

    if report:
        write_report(document, report)
    if as_json:
        print_json(document.data)
    else:
        stdout.print(as_text(document), soft_wrap=True)
    if report:
        stderr.print(f"Report: {report / PAGE}")
    if not document.passed:
        raise Exit(CHECK_FAILED)
