"""How many of a family's built-in requests are wanted."""

from typing import Literal

Mode = Literal["fast", "standard", "audit"]
"""One short request; one of every kind; or also the edge cases and the longest."""
