"""Runs a batch: checks what can be checked up front, then answers the rows that the output lacks."""

import contextlib
import json
import logging
import threading
from collections.abc import Callable, Generator, Iterator
from itertools import islice
from pathlib import Path

from s1rt.runtime.api.files import with_model
from s1rt.runtime.batch.answering import IN_FLIGHT, answer_rows
from s1rt.runtime.batch.formats import CsvFormat, JsonLinesFormat, OutputFormat
from s1rt.runtime.batch.model_choice import ModelChoice, ModelIdentity
from s1rt.runtime.batch.output import OutputFile, RowCounts, RunDigests, unfinished_run
from s1rt.runtime.batch.rows import InputRows
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.errors import RequestError, S1rtError
from s1rt.runtime.families.contract import Family
from s1rt.runtime.families.registry import family_named
from s1rt.runtime.files.digests import digest_of
from s1rt.runtime.files.text import Json
from s1rt.runtime.loading import open_planner
from s1rt.runtime.plan import Planner

_TRIAL_ROWS = 16
_MAX_CSV_QUESTIONS = 4096
_log = logging.getLogger("s1rt")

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
    as_csv: bool = False,
    overwrite: bool = False,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> RowCounts:
    """Write one record to `path` for each row. `on_progress` first hears what earlier runs have done."""
    bundle = Bundle.open(choice.bundle)
    if not overwrite and (earlier := unfinished_run(path)):
        choice = choice.resuming(earlier.model, earlier.legacy)
    if choice.legacy:
        _log.warning("An earlier s1rt began %s, so its rules apply. For today's, give --overwrite.", path)
    planner = open_planner(bundle, choice.legacy, **choice.options)
    if rows.questions is not None:
        _try_questions(family_named(bundle.manifest.family), planner, rows)
    if not (total := sum(1 for _ in rows)):
        raise S1rtError(f"{rows.file.path} has a header, but no rows.")
    format: OutputFormat = CsvFormat(rows.kept, _questions_of(rows)) if as_csv else JsonLinesFormat()
    layout = digest_of(as_csv, rows.kept) if as_csv or rows.kept else ""
    digests = RunDigests(
        choice.digest(), digest_of(json.dumps(rows.questions)), rows.digest(), layout, legacy=choice.legacy
    )
    with OutputFile.open(path, format, digests, overwrite) as output:
        if choice.precision:
            output.require_precision(choice.precision)
        on_progress(output.tally.rows, total)
        if output.tally.rows < total:
            model = None
            with contextlib.closing(runner(choice, rows, output.tally.rows)) as results:
                for result in results:
                    if isinstance(result, bytes):
                        output.write(result)
                        on_progress(output.tally.rows, total)
                    elif result != model:
                        output.admit(model := result)
                        _log.info("Model: %s, in %s. Digest: %s", planner.name, model.precision, model.digest)
        return output.tally


def _questions_of(rows: InputRows) -> dict[str, bool]:
    """Name every question that a row asks, and tell whether its answer has a confidence."""
    found: dict[str, bool] = {}
    own = (row.request.get("questions") for row in rows if isinstance(row.request, dict))
    for questions in own if rows.questions is None else [rows.questions]:
        for name, question in questions.items() if isinstance(questions, dict) else ():
            found[name] = found.get(name) or (isinstance(question, dict) and _has_confidence(question))
        if len(found) > _MAX_CSV_QUESTIONS:
            raise S1rtError(
                f"The rows ask more than {_MAX_CSV_QUESTIONS:,} different questions, which is too many "
                "columns for CSV. Write JSON Lines."
            )
    return found


def _has_confidence(question: Json) -> bool:
    kind = question.get("type") or question.get("preset") or "choice"  # which is Decider's default
    return kind in ("choice", "score", "relevance", "labels")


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
