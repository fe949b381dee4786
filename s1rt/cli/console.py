"""What the commands print: results on stdout, progress on stderr."""

import sys

import msgspec
from rich.console import Console

from s1rt.runtime.timeline import Activity, Timeline

CHECK_FAILED, BAD_INPUT, CRASHED = 1, 2, 3

# Without markup, since paths and users' text pass through.
stdout = Console(markup=False, highlight=False, emoji=False)
stderr = Console(markup=False, highlight=False, emoji=False, stderr=True, soft_wrap=True)


def print_json(value: object) -> None:
    """In UTF-8, whatever the locale."""
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(value), indent=2) + b"\n")
    sys.stdout.flush()


def progress() -> Timeline:
    def show(activity: Activity) -> None:
        notes = [note for note in (activity.note, "cached" if activity.cached else "") if note]
        stderr.print(
            f"{activity.seconds:7.1f} s  {activity.name}" + (f" ({'; '.join(notes)})" if notes else ""),
            style="dim",
        )

    return Timeline(show)
