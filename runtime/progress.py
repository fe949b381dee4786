"""Times the steps of a command, and tells a listener as each one ends."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field


@dataclass
class Activity:
    name: str
    start: float
    """Seconds from the start of the command."""
    seconds: float = 0.0
    cached: bool = False
    note: str = ""


@dataclass
class Timeline:
    listener: Callable[[Activity], None] = lambda activity: None
    activities: list[Activity] = field(default_factory=list)
    origin: float = field(default_factory=time.monotonic)

    def now(self) -> float:
        return time.monotonic() - self.origin

    @contextlib.contextmanager
    def activity(self, name: str) -> Iterator[Activity]:
        """Time a `with` block, which may set `cached` and `note` on the activity that it is given.

        If other activities run inside it, it counts from the end of the last, so no time is counted twice.
        """
        activity = Activity(name, self.now())
        yield activity
        if self.activities:
            activity.start = max(activity.start, self.activities[-1].start + self.activities[-1].seconds)
        activity.seconds = self.now() - activity.start
        self.activities.append(activity)
        self.listener(activity)
