"""CUDA's error codes that both GPU backends must know."""

FATAL_ERRORS = frozenset({226, 700, 702, 710, *range(714, 720), 721, 810, 911})
"""After these, every CUDA call of the process fails."""
