"""The backends' names. This module imports nothing heavy, so that the command line starts quickly."""

from typing import Literal

BackendName = Literal["tensorrt", "cuda", "cpu"]
"""Fastest first."""
BackendChoice = Literal["auto", BackendName]
