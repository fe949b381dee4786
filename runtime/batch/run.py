"""Runs a batch: checks what can be checked up front, then answers the rows that the output lacks."""

import contextlib
import json
import logging
import threading
from collections.abc import Callable, Generator, Iterator
from itertools import islice
from pathlib import Path
from typing import Literal

from s1rt.runtime.api.files import with_model
from s1rt.runtime.batch.answering import HOW_TO_RESUME, IN_FLIGHT, answer_rows
from s1rt.runtime.batch.formats import CsvFormat, JsonLinesFormat, Layout, OutputFormat
from s1rt.runtime.batch.model_choice import ModelChoice, ModelIdentity
from s1rt.runtime.batch.output import OutputFile, RowCounts, RunDigests, unfinished_run
from s1rt.runtime.batch.readers.delimited import NO_SEPARATOR, Delimited
from s1rt.runtime.batch.rows import InputRows
from s1rt.runtime.batch.whole_files import LIBRARIES, MAX_SHEET_ROWS, write_whole
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.errors import RequestError, S1rtError, StorageError, require
from s1rt.runtime.families.contract import Family
from s1rt.runtime.families.laya.planner import LayaPlanner
from s1rt.runtime.families.registry import family_named
from s1rt.runtime.files.digests import digest_of
from s1rt.runtime.files.text import Json
from s1rt.runtime.loading import open_planner
from s1rt.runtime.plan import Planner

_TRIAL_ROWS = 16
_MAX_CSV_QUESTIONS = 4096
_log = logging.getLogger("s1rt")

Format = Literal["jsonl", "csv", "tsv", "xlsx", "parquet"]
Results = Generator[ModelIdentity | bytes, None, None]
"""The rows' lines of JSON in order, after the identity of the model that answered them."""
BatchRunner = Callable[[ModelChoice, InputRows, int], Results]
"""Its third argument is the number of finished rows to skip."""


def in_this_process(choice: ModelChoice, rows: InputRows, done: int) -> Results:
    model = choice.load(IN_FLIGHT)
    try:
        yield ModelIdentity.of(model)
        yield from answer_rows(model, islice(rows, done, None))
    except BaseException:
        # Closing waits for the rows in flight, which may take minutes, and the caller must hear at once.
        threading.Thread(target=model.close, name="s1rt-close").start()
        raise
    model.close()


def run_batch(
    choice: ModelChoice,
    rows: InputRows,
    path: Path,
    runner: BatchRunner = in_this_process,
    *,
    format: Format = "jsonl",
    overwrite: bool = False,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> RowCounts:
    """Write one record to `path` for each row. `on_progress` first hears what earlier runs have done.

    A workbook or Parquet cannot be appended to. Their rows go to PATH.rows, which is converted at the end.
    """
    bundle, lines = Bundle.open(choice.bundle), Path(f"{path}.rows") if format in LIBRARIES else path
    if lines != path:
        require(LIBRARIES[format], "tables")
    if not overwrite and (earlier := unfinished_run(lines)):
        choice = choice.resuming(earlier.model, earlier.legacy)
    if choice.legacy:
        _log.warning("An earlier s1rt began %s, so its rules apply. For today's, give --overwrite.", path)
    planner = open_planner(bundle, choice.legacy, **choice.options)
    if rows.questions is not None:
        _try_questions(family_named(bundle.manifest.family), planner, rows)
    if (total := sum(1 for _ in rows)) > MAX_SHEET_ROWS and format == "xlsx":
        raise S1rtError(f"A workbook holds {MAX_SHEET_ROWS:,} rows, not {total:,}. Write .csv or .parquet.")
    layout = Layout(rows.kept, {} if format == "jsonl" else _questions_of(rows, planner, choice.legacy))
    is_csv = format in ("csv", "tsv")
    written: OutputFormat = (
        CsvFormat(layout, _separator(rows, format, choice.legacy)) if is_csv else JsonLinesFormat()
    )
    shape = digest_of(format if format == "tsv" else is_csv, rows.kept) if is_csv or rows.kept else ""
    digests = RunDigests(
        choice.digest(), digest_of(json.dumps(rows.questions)), rows.digest(), shape, legacy=choice.legacy
    )
    if lines != path and path.exists() and not (overwrite or unfinished_run(lines)):
        raise S1rtError(f"{path} exists, and is not the output of this run. Give --overwrite to replace it.")
    with _naming_failed_writes(path), OutputFile.open(lines, written, digests, overwrite) as output:
        if choice.precision:
            output.require_precision(choice.precision)
        on_progress(output.tally.rows, total)
        if output.tally.rows < total:
            model = None
            with contextlib.closing(runner(choice, rows, output.tally.rows)) as results:
                for result in results:
                    if isinstance(result, bytes):
                        if lines != path:  # so a whole file, if there is one, is that of the finished rows
                            path.unlink(missing_ok=True)
                        output.write(result)
                        on_progress(output.tally.rows, total)
                    elif result != model:
                        output.admit(model := result)
                        _log.info("Model: %s, in %s. Digest: %s", planner.name, model.precision, model.digest)
        if not path.exists():
            write_whole(format, layout, lines, path)
        return output.tally


@contextlib.contextmanager
def _naming_failed_writes(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.filename and not str(error.filename).startswith(str(path.parent / f".{path.name}")):
            raise  # it names its own file
        raise StorageError(
            f"Cannot write {path}: {error.strerror or error}. "
            f"The finished rows are saved, so make room. {HOW_TO_RESUME}"
        ) from error


def _separator(rows: InputRows, format: Format, legacy: bool) -> str:
    """Keep the input's separator, but for the tabs of a file that is not named .csv."""
    own = rows.table.separator if isinstance(rows.table, Delimited) and not legacy else NO_SEPARATOR
    if own == NO_SEPARATOR or (own == "\t" and rows.path.suffix.lower() != ".csv"):
        own = ","
    return "\t" if format == "tsv" else own


def _questions_of(rows: InputRows, planner: Planner, legacy: bool) -> dict[str, list[str]]:
    """Name every question that a row asks, with the details that its answer has."""
    found: dict[str, list[str]] = {}
    # The name of a preset that Laya was trained on says nothing of its kind.
    trained = planner.presets if isinstance(planner, LayaPlanner) else {}
    own = (row.request.get("questions") for row in rows if isinstance(row.request, dict))
    for questions in own if rows.questions is None else [rows.questions]:
        for name, question in questions.items() if isinstance(questions, dict) else ():
            fields = question if isinstance(question, dict) else {"type": "span"}
            details = _details({**trained.get(str(fields.get("preset")), {}), **fields}, legacy)
            found[name] = list(dict.fromkeys([*found.get(name, ()), *details]))
        if len(found) > _MAX_CSV_QUESTIONS:
            raise S1rtError(
                f"The rows ask more than {_MAX_CSV_QUESTIONS:,} different questions, which is too many "
                "columns for a table. Write JSON Lines."
            )
    return found


def _details(question: Json, legacy: bool) -> list[str]:
    kind = question.get("type") or question.get("preset") or "choice"  # which is Decider's default
    if kind in ("choice", "score", "relevance", "labels"):
        return ["confidence"] if legacy else ["probability", "confidence"]
    is_noul = kind not in ("set", "span", "pii", "halu")
    return ["choice"] if is_noul and question.get("threshold") is not None and not legacy else []


def _try_questions(family: Family[Planner], planner: Planner, rows: InputRows) -> None:
    """Fail now if the questions are at fault, rather than once in each row."""

    def trials() -> Iterator[Json]:
        yield from islice((row.request for row in rows if isinstance(row.request, dict)), _TRIAL_ROWS)
        # Those rows may all be bad ones, whereas the family's own sample is not.
        sample = next(iter(family.samples("fast", planner).values()))
        yield {"state": sample["state"], "questions": rows.questions}

    refusals = []
    for request in trials():
        try:
            planner.plan(with_model(request, planner.name))
        except RequestError as error:
            refusals.append(error)
        else:
            return
    raise S1rtError(f"The model refuses these questions: {refusals[0]}")
