"""Runs a kernel that a manifest describes in Triton's interpreter, where there is no card for its cubin."""

from collections.abc import Sequence

import numpy as np

from s1rt.engines.kernels.interpret import addresses_of
from s1rt.engines.kernels.launches import launches_of
from s1rt.runtime.bundle.manifest import Kernel, Mixer
from s1rt.runtime.errors import BundleError, require
from s1rt.scoring.arrays import Array


def interpret_kernel(
    mixer: Mixer,
    kernel: Kernel,
    grid: Sequence[int],
    arguments: Sequence[int | Array],
    bounds: Sequence[range] | None = None,
) -> None:
    """Do what launching a kernel's cubin would, with a host address or an array for each parameter.

    `bounds` are the addresses that it may touch. If all but null arguments are arrays, they default to those.
    """
    run_programs = require("s1rt.engines.kernels.interpreter", "build").run_programs
    launch = next(
        (each for each in launches_of(mixer) if each.path(mixer, kernel.target) == kernel.path), None
    )
    if launch is None:
        raise BundleError(f"{kernel.path} is not one of this version's kernels. Build the bundle again.")
    given = {name: value for name, value in zip(kernel.parameters, arguments, strict=True) if name}
    arrays = {name: addresses_of(value) for name, value in given.items() if isinstance(value, np.ndarray)}
    if bounds is None and len(arrays) == len(given):
        bounds = list(arrays.values())
    pointers = {
        name: (arrays[name].start if name in arrays else given[name], element)
        for name, element in launch.pointers
    }
    run_programs(launch, grid, np.ndindex(*grid), pointers, bounds)
