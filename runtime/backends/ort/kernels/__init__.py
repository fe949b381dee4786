"""The C kernels, which take the place of a CPU graph's ONNX functions in ONNX Runtime.

Installing s1rt compiles them. Where that found no compiler, the functions' own bodies run, more slowly.
"""

import os
from importlib import import_module
from importlib.util import find_spec

from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.errors import S1rtError

DOMAIN = "s1rt.cpu"
_LIBRARY = f"{__name__}.library"
_LIMITS = ("avx2", "plain", "off")


def library_path() -> str | None:
    """Find the library, unless it was not built or S1RT_KERNELS is "off"."""
    limit = os.environ.get("S1RT_KERNELS")
    if limit and limit not in _LIMITS:
        raise S1rtError(f"S1RT_KERNELS must be one of {', '.join(_LIMITS)}, or unset, not {limit!r}.")
    spec = None if limit == "off" else find_spec(_LIBRARY)
    return spec.origin if spec else None


def calls_kernels(bundle: Bundle) -> bool:
    """Say whether a bundle's CPU graphs have functions. Those of formats 1 and 2 have none."""
    files = (bundle.graphs(variant).get(bundle.manifest.last_stage) for variant in ("cpu", "int8"))
    paths = (bundle.folder / file.path for file in files if file)
    return any(DOMAIN.encode() in path.read_bytes() for path in paths if path.is_file())


def kernels_in_use(bundle: Bundle) -> str:
    """Say what computes a bundle's mixers on this machine's CPU, for a person to read."""
    if not calls_kernels(bundle):
        return "ONNX operators; export the bundle again for the faster C kernels"
    if library_path():
        return f"C kernels ({import_module(_LIBRARY).instruction_set()})"
    if find_spec(_LIBRARY):
        return "ONNX operators, as S1RT_KERNELS is off"
    return "ONNX operators; install s1rt with a C compiler and Python's headers for the faster C kernels"
