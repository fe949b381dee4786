"""What the commands print: results on stdout, progress on stderr."""

import contextlib
import io
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

import msgspec
from rich.console import Console

from s1rt.runtime.files.text import encode_json
from s1rt.runtime.progress import Activity, Timeline

CHECK_FAILED, BAD_INPUT, CRASHED, INTERRUPTED = 1, 2, 3, 130
_LOG_SECONDS = 30

# Without markup, since paths and users' text pass through.
stdout = Console(markup=False, highlight=False, emoji=False)
stderr = Console(markup=False, highlight=False, emoji=False, stderr=True, soft_wrap=True)


def escape_unprintable() -> None:
    """Make stdout escape what the locale cannot show, as stderr does, rather than fail on it."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def print_json(value: object) -> None:
    """In UTF-8, whatever the locale."""
    sys.stdout.buffer.write(msgspec.json.format(encode_json(value), indent=2) + b"\n")
    sys.stdout.flush()


def progress() -> Timeline:
    def show(activity: Activity) -> None:
        notes = [note for note in (activity.note, "cached" if activity.cached else "") if note]
        stderr.print(
            f"{activity.seconds:7.1f} s  {activity.name}" + (f" ({'; '.join(notes)})" if notes else ""),
            style="dim",
        )

    return Timeline(show)


@contextlib.contextmanager
def row_progress(title: str = "Answering") -> Iterator[Callable[[int, int], None]]:
    """Yield a function that shows the rows done and their total, first with those of earlier runs.

    A terminal gets a bar, and a log gets a line now and then.
    """
    from rich.progress import MofNCompleteColumn, Progress

    bar = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=stderr, transient=True)
    logged = time.monotonic()

    def show(done: int, total: int) -> None:
        nonlocal logged
        if not bar.tasks:
            stderr.print(f"Resuming: {done:,} of {total:,} rows are done." if done else f"Rows: {total:,}.")
            bar.add_task(title, total=total, completed=done)
        [task] = bar.tasks
        bar.update(task.id, completed=done)
        if not stderr.is_interactive and time.monotonic() - logged >= _LOG_SECONDS:
            logged = time.monotonic()
            left = f", about {timedelta(seconds=task.time_remaining)} left" if task.time_remaining else ""
            stderr.print(f"{done:,} of {total:,} rows ({done / total:.0%}){left}")

    with bar if stderr.is_interactive else contextlib.nullcontext():
        yield show
