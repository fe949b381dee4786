"""Traces a module to ONNX with its parameters as inputs, so that one trace serves many stages."""

import contextlib
import logging
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx_ir as ir
import torch
from torch import Tensor

from s1rt.export.cache_keys import code_key
from s1rt.export.tracing.ops import Traceable
from s1rt.store.cache import cached

OPSET = 23
_FILE = "trace.onnx"


def trace(module: Traceable) -> ir.Graph:
    """The inputs are the module's own and then its parameters, each under its name."""
    key = code_key(), type(module).__name__, module.settings
    return ir.load(cached("traces", key, lambda folder: _trace(module, folder / _FILE)).folder / _FILE).graph


class _WithoutParameters(torch.nn.Module):
    def __init__(self, module: Traceable) -> None:
        super().__init__()
        names = [name for name, _ in module.named_parameters()]
        self.call = lambda inputs, values: torch.func.functional_call(
            module, dict(zip(names, values, strict=True)), tuple(inputs)
        )

    def forward(self, inputs: Sequence[Tensor], values: Sequence[Tensor]) -> object:
        return self.call(inputs, values)  # type: ignore[no-untyped-call]


def _trace(module: Traceable, path: Path) -> None:
    axes = sorted({axis for spec in module.inputs for axis in spec.shape if isinstance(axis, str)})
    sizes = {axis: 5 + 2 * index for index, axis in enumerate(axes)}  # unequal, or torch would tie them
    dims = {axis: torch.export.Dim(axis) for axis in axes}
    examples = [
        torch.zeros(
            [sizes[a] if isinstance(a, str) else a for a in spec.shape], dtype=getattr(torch, spec.host_dtype)
        )
        for spec in module.inputs
    ]
    dynamic = [{i: dims[a] for i, a in enumerate(spec.shape) if isinstance(a, str)} for spec in module.inputs]
    parameters = dict(module.named_parameters())
    with _quiet():
        program = torch.onnx.export(
            _WithoutParameters(module).eval(),
            (
                examples,
                [torch.empty(p.shape) for p in parameters.values()],
            ),  # never touched, so never resident
            dynamic_shapes=(dynamic, [None] * len(parameters)),
            input_names=[*(spec.name for spec in module.inputs), *parameters],
            output_names=[spec.name for spec in module.outputs],
            opset_version=OPSET,
            optimize=True,  # TensorRT's parser needs the constants folded
            verbose=False,
        )
    assert program is not None
    ir.save(program.model, path)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of torchvision's absence and of its own deprecations, which no user can act on."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
