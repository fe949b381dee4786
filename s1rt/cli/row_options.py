"""The options of the commands that read rows, and the input that they describe."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from s1rt.runtime.files.text import Json, valid_unicode

if TYPE_CHECKING:
    from s1rt.runtime.batch.rows import InputRows

Questions = Annotated[
    Path | None, Option("--questions", help="A JSON file of questions to ask about each row of a table.")
]
Presets = Annotated[
    list[str] | None,
    Option("--preset", help="Ask a question that comes with the model, such as pii; repeat it for several."),
]
Text = Annotated[
    list[str] | None,
    Option(
        "--text",
        help="A column to ask about, or a nested field such as a.b; repeat it for several.",
        show_default="text",
    ),
]
Id = Annotated[str | None, Option("--id", help="The column that identifies a row.", show_default="id")]
Encoding = Annotated[str | None, Option("--encoding", help="The input's encoding.", show_default="detected")]
Sheet = Annotated[
    str | None, Option("--sheet", help="A workbook's sheet.", show_default="the one with a table")
]


def questions_of(file: Path | None, presets: Sequence[str] | None) -> Json:
    """Gather the questions of --questions and --preset. The file may be a pipe, so call this once."""
    from s1rt.runtime.api.files import read_questions, with_presets

    return with_presets(read_questions(file) if file else {}, presets or ())


def open_rows(
    input: Path,
    questions: Json,
    text: Sequence[str] | None,
    id: str | None,
    encoding: str | None,
    sheet: str | None,
    *,
    labels: Sequence[str] = (),
    carried: Sequence[str] = (),
    legacy: bool = False,
) -> "InputRows":
    """Open the input as the options describe it. The rest are the arguments of `InputRows.open`."""
    from s1rt.runtime.batch.rows import InputRows

    return InputRows.open(
        input,
        questions or None,
        texts=[valid_unicode(name) for name in text or ()],
        id=id and valid_unicode(id),
        encoding=encoding,
        sheet=sheet,
        labels=labels,
        legacy=legacy,
        carried=[valid_unicode(name) for name in carried],
    )
