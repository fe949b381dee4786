"""Reads frozen tensors in whichever format they have."""

from pathlib import Path

from s1rt.runtime.bundle.formats import format_of
from s1rt.store.frozen.cua_boundary import SCHEMA
from s1rt.store.frozen.cua_boundary.cases import read_cases
from s1rt.store.frozen.format import Frozen, read_native


def read_frozen(folder: Path) -> Frozen:
    return read_cases(folder) if format_of(folder) == SCHEMA else read_native(folder)
