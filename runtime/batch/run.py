"""Runs a batch: checks what can be checked up front, then answers the rows that the output lacks."""

import contextlib
import json
from collections.abc import Callable, Generator, Iterator
from itertools import islice
from pathlib import Path

from s1rt.runtime.batch.answering import IN_FLIGHT, answer_rows
from s1rt.runtime.batch.model_choice import ModelChoice
from s1rt.runtime.batch.output import OutputFile, RunDigests, Tally
from s1rt.runtime.batch.rows import InputRows
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.errors import RequestError, S1rtError
from s1rt.runtime.families.contract import Family
from s1rt.runtime.families.registry import family_named
from s1rt.runtime.files.digests import digest_of
from s1rt.runtime.files.text import Json
from s1rt.runtime.loading import open_planner
from s1rt.runtime.plan import Planner
from s1rt.runtime.requests.files import with_model

_TRIAL_ROWS = 16

BatchRunner = Callable[[ModelChoice, InputRows, int], Generator[bytes, None, None]]
"""Yields the output's lines in order. Its third argument is the number of finished rows to skip."""


def in_this_process(choice: ModelChoice, rows: InputRows, done: int) -> Generator[bytes, None, None]:
    with choice.load(IN_FLIGHT) as model:
        yield from answer_rows(model, islice(rows, done, None))


def run_batch(
    choice: ModelChoice,
    rows: InputRows,
    path: Path,
    runner: BatchRunner = in_this_process,
    *,
    overwrite: bool = False,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> Tally:
    """Write one line to `path` for each row. `on_progress` first hears what earlier runs have done."""
    bundle = Bundle.open(choice.bundle)
    planner = open_planner(bundle, **choice.options)
    if rows.questions is not None:
        _try_questions(family_named(bundle.manifest.family), planner, rows)
    if not (total := sum(1 for _ in rows)):
        raise S1rtError(f"{rows.file.path} has a header, but no rows.")
    digests = RunDigests(choice.digest(), digest_of(json.dumps(rows.questions)), rows.digest())
    with OutputFile.open(path, digests, overwrite) as output:
        on_progress(output.tally.rows, total)
        if output.tally.rows < total:
            with contextlib.closing(runner(choice, rows, output.tally.rows)) as lines:
                for line in lines:
                    output.write(line)
                    on_progress(output.tally.rows, total)
        return output.tally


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
