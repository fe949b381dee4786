"""The boundary dump: the reference workers' format for the tensors around Cua-S1's language model."""

from s1rt.store.frozen.cua_boundary.format import SCHEMA, BoundaryTensors, ModelDtype
from s1rt.store.frozen.cua_boundary.reader import Boundary, BoundaryQuestion, read_boundary
from s1rt.store.frozen.cua_boundary.writer import (
    BoundaryCase,
    ConfigFiles,
    ModelTensors,
    Provenance,
    write_boundary,
)

__all__ = [
    "SCHEMA",
    "Boundary",
    "BoundaryCase",
    "BoundaryQuestion",
    "BoundaryTensors",
    "ConfigFiles",
    "ModelDtype",
    "ModelTensors",
    "Provenance",
    "read_boundary",
    "write_boundary",
]
