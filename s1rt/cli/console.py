"""What the commands print: results on stdout, progress on stderr."""

import io
import sys

import msgspec
from rich.console import Console

from s1rt.runtime.files.text import encode_json
from s1rt.runtime.progress import Activity, Timeline

CHECK_FAILED, BAD_INPUT, CRASHED = 1, 2, 3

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
