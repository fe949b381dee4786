"""Switches Triton's interpreter on for a while, and makes its arithmetic that of a GPU.

TRITON_INTERPRET would do that for a whole process, which could then compile nothing, and it needs torch.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import ml_dtypes
import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter

from s1rt.engines.kernels.launches import TRITON_LOCK, Element, Launch
from s1rt.scoring.arrays import Array

_builder = interpreter.interpreter_builder


def run_programs(
    launch: Launch,
    grid: Sequence[int],
    programs: Iterable[Sequence[int]],
    pointers: Mapping[str, tuple[int, Element]],
    bounds: Sequence[range] | None,
) -> None:
    """Run some programs of a grid on host addresses. An access outside `bounds` raises IndexError."""
    function = launch.source()
    arguments: dict[str, object] = dict(launch.constants)
    for name, (address, element) in pointers.items():
        kind = tl.str_to_ty(f"*{element}", None)
        arguments[name] = tl.tensor(interpreter.TensorHandle(np.array([address], np.uint64), kind), kind)
    with TRITON_LOCK, _interpreting(function, bounds), np.errstate(all="ignore"):  # as on a GPU
        _builder.set_grid_dim(*grid)
        for program in programs:
            _builder.set_grid_idx(*program)
            function(**arguments)


@contextlib.contextmanager
def _interpreting(function: Any, bounds: Sequence[range] | None) -> Iterator[None]:
    with contextlib.ExitStack() as stack:

        def replace(owner: object, name: str, value: object) -> None:
            stack.enter_context(mock.patch.object(owner, name, value))

        # Triton patches the modules that a function can see. Its own library sees `core`, and ours `tl`.
        for user in (function, tl.standard.zeros):
            stack.callback(interpreter._patch_lang(user.fn).restore)
        replace(
            triton.JITFunction, "__call__", lambda jit, *args, **named: _rewritten(jit.fn)(*args, **named)
        )
        # Triton 3.9 truncates when it casts to BF16, and multiplies BF16 operands as integers.
        for name in ("cast_impl", "create_fp_to_fp"):
            replace(_builder, name, _cast)
        replace(_builder, "create_dot", _dot)
        replace(_builder, "options", interpreter.InterpreterOptions(sanitize_overflow=False))  # for speed
        if bounds is not None:
            replace(_builder, "create_masked_load", _guarded(_builder.create_masked_load, 0, bounds))
            replace(_builder, "create_masked_store", _guarded(_builder.create_masked_store, 1, bounds))
        yield


@functools.cache
def _rewritten(function: Callable[..., Any]) -> Any:
    return interpreter.FunctionRewriter(function).rewrite_ast()


def _numbers(handle: Any) -> Array:
    data: Array = handle.data
    return data.view(ml_dtypes.bfloat16) if handle.dtype.scalar == tl.bfloat16 else data


def _cast(source: Any, target: Any, rounding: object = None) -> Any:
    stored = interpreter._get_np_dtype(target.scalar)
    numbers = _numbers(source).astype(ml_dtypes.bfloat16 if target.scalar == tl.bfloat16 else stored)
    return interpreter.TensorHandle(numbers.view(stored), target.scalar)


def _dot(left: Any, right: Any, total: Any, *precision: object) -> Any:
    product = _numbers(left).astype(np.float32) @ _numbers(right).astype(np.float32)
    return interpreter.TensorHandle(product + total.data, total.dtype.scalar)


def _guarded(access: Callable[..., Any], mask_index: int, bounds: Sequence[range]) -> Callable[..., Any]:
    def guarded(pointers: Any, *others: Any) -> Any:
        touched = pointers.data[others[mask_index].data]
        if touched.size:
            first, last = int(touched.min()), int(touched.max())
            if not any(first in buffer and last in buffer for buffer in bounds):
                raise IndexError(f"A kernel reached outside its buffers, from {first:#x} to {last:#x}.")
        return access(pointers, *others)

    return guarded
