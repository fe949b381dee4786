"""Holds each INT8 product to an emulation on the very same rows, and the emulation to FP32.

The emulation starts from the FP32 weights, and shares no code with the quantiser. Along a chain one flipped
rounding would grow, so the rows are taken from inside the running graph.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import onnx_ir as ir

from s1rt.engines.verify import targets
from s1rt.engines.verify.cases import PackedCase, PlannedCase
from s1rt.engines.verify.compare import Pair, compare_or_fail
from s1rt.engines.verify.emulation import open_graph, read_graph
from s1rt.engines.verify.judge import Setup
from s1rt.engines.verify.results import Check, Finding, Note
from s1rt.engines.verify.run import steps_of
from s1rt.runtime.backends.contract import Backend
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.bundle.manifest import Graph, GraphFile
from s1rt.runtime.bundle.precision import Precision
from s1rt.runtime.errors import BackendError
from s1rt.runtime.execution.passes import Pass
from s1rt.scoring.arrays import Array, Doubles, Floats
from s1rt.store.frozen.gates import Gate

EMULATION_GATE = 1e-5
"""On any value, as a share of its token's largest. Integer sums are exact, so only the scales round."""
PRODUCT_BUDGET = 0.05
"""On the root mean square of a product's error, as a share of the result's. Normal values lose 0.017."""
TABLE_BUDGET = 0.03
"""On each row of an embedding table, as a share of its length. Normal values lose 0.006."""

_BLOCK, _ROW_LEVELS, _WEIGHT_LEVELS, _ZERO_POINT = 64, 127, 63, 128
_TAPS = "rows", "codes", "sums", "scales"
_SLAB = 4096
_TIE = 1e-3
"""A value this close to the middle between two codes may round to either."""
_LABEL = re.compile(r"(?P<label>(?P<weight>.+)\[(?P<first>\d+):(?P<stop>\d+)\])\.codes")


@dataclass(frozen=True, eq=False)
class _Product:
    """Where one product's weights lie. Each of its `_TAPS` is the output LABEL/NAME."""

    label: str
    weight: str
    part: slice
    codes: ir.TensorProtocol | None
    smoothing: ir.TensorProtocol | None


def check_int8(setup: Setup, backend: Backend, case: PlannedCase) -> Iterator[Finding]:
    """Check every embedding, and every product on the rows of one case. Say what no check can show."""
    packed = PackedCase.of(case, setup.bundle.manifest, backend).passes[0]
    factor = setup.factor(Precision.INT8)
    if setup.bundle.holds("cpu"):
        with setup.timeline.activity("verify int8 products"):
            gate = Gate(EMULATION_GATE * setup.tighten)
            yield from _check_tables(setup.bundle, Gate(TABLE_BUDGET * factor))
            yield from _check_products(setup.bundle, packed, gate, Gate(PRODUCT_BUDGET * factor))
    else:
        yield Note("The bundle was slimmed, and has no FP32 weights to check its INT8 products against.")
    yield Note(
        "INT8 changes some answers, and these cases cannot say how many. Count them on your own traffic: "
        "`s1rt compare BUNDLE BUNDLE TRAFFIC --old-precision fp32 --new-precision int8`, on the full bundle."
    )


def _check_tables(bundle: Bundle, budget: Gate) -> Iterator[Finding]:
    """Compare every row of the input graph's INT8 tables with FP32, since the cases look up only a few."""
    graph = next(graph for graph in bundle.manifest.graphs if graph.role == "input")
    place, pairs = "embedding tables", {}
    try:
        fp32, int8 = (_weights(bundle, graph.variants[variant]) for variant in ("cpu", "int8"))
        for name in (name.removesuffix(".codes") for name in int8 if name.endswith(".codes")):
            table = _values(fp32.get(name), name)
            codes, scales = (_values(int8.get(f"{name}.{part}"), name) for part in ("codes", "scales"))
            shares = np.empty(len(table))
            for rows in (slice(start, start + _SLAB) for start in range(0, len(table), _SLAB)):
                exact = _rotated(table[rows].astype(np.float32))
                errors = codes[rows] * scales[rows].repeat(_BLOCK, axis=1) - exact
                shares[rows] = _lengths(errors) / _lengths(exact).clip(1e-30)
            pairs[f"row {shares.argmax()} of {name}"] = Pair(np.zeros(1), shares.max(keepdims=True))
    except BackendError as error:
        yield Check.from_faults(targets.INT8.name, "structure", place, [str(error)])
        return
    yield from compare_or_fail(targets.INT8.name, "alone", place, pairs, budget)


def _weights(bundle: Bundle, file: GraphFile) -> dict[str, ir.TensorProtocol | None]:
    initializers = read_graph(bundle.folder / file.path, file.path).graph.initializers
    return {name: value.const_value for name, value in initializers.items()}


def _check_products(bundle: Bundle, packed: Pass, gate: Gate, budget: Gate) -> Iterator[Finding]:
    """Run a pass through the INT8 graphs, and check the products of each stage on the way."""
    name = targets.INT8.name
    earlier: dict[str, Floats] = {}
    for graph in (graph for graph in bundle.manifest.graphs if graph.role != "head"):
        for step in steps_of(packed, graph):
            file, products = graph.variants["int8"], list[_Product]()
            try:
                outputs = open_graph(bundle, file, partial(_tap_products, products))(step.feed(earlier))
                emulated, exact = _compared(bundle, graph, products, outputs)
            except BackendError as error:
                yield Check.from_faults(name, "structure", f"{graph.name} products", [str(error)])
                return
            earlier = {step.output: outputs[file.outputs[0].name]}
            if graph.role == "stage":
                yield from compare_or_fail(name, "alone", f"{graph.name} products", emulated, gate)
                yield from compare_or_fail(name, "alone", f"{graph.name} budget", exact, budget)


def emulate(rows: Floats, matrix: Floats, factors: Floats, row_codes: Array, matrix_codes: Array) -> Doubles:
    """Compute rows times the transposed matrix in INT8. The given codes only settle ties in rounding."""
    left, row_scales = _rounded(rows * factors, _ROW_LEVELS, row_codes)
    right, matrix_scales = _rounded(matrix / factors, _WEIGHT_LEVELS, matrix_codes)
    product: Doubles = (left @ right.T) * row_scales * matrix_scales.T
    return product


def _rounded(values: Floats, levels: int, given: Array) -> tuple[Doubles, Floats]:
    """Rotate each row in blocks, and return its codes and its scale."""
    rotated = _rotated(values)
    scales = np.abs(rotated).max(axis=1, keepdims=True).clip(1e-30) / levels
    exact = rotated / scales
    return np.where(np.abs(exact - given) <= 0.5 + _TIE, given, np.rint(exact)).astype(float), scales


def _rotated(values: Floats) -> Floats:
    index = np.arange(_BLOCK)
    hadamard = ((-1.0) ** np.bitwise_count(index[:, None] & index) / np.sqrt(_BLOCK)).astype(np.float32)
    blocks = np.pad(values, ((0, 0), (0, -values.shape[1] % _BLOCK))).reshape(-1, _BLOCK)
    rotated: Floats = (blocks @ hadamard).reshape(len(values), -1)
    return rotated


def _compared(
    bundle: Bundle, graph: Graph, products: list[_Product], taps: Mapping[str, Array]
) -> tuple[dict[str, Pair], dict[str, Pair]]:
    """Pair each product's result with the emulation's, and the emulation's error against FP32 with zero."""
    fp32, emulated, exact = _weights(bundle, graph.variants["cpu"]), {}, {}
    for product in products:
        rows, codes, sums, scales = (
            taps[f"{product.label}/{name}"].reshape(-1, taps[f"{product.label}/{name}"].shape[-1])
            for name in _TAPS
        )
        matrix = _values(fp32.get(product.weight), product.label)[product.part].astype(np.float32)
        factors, matrix_codes = (_values(each, product.label) for each in (product.smoothing, product.codes))
        with np.errstate(all="ignore"):  # values that are not finite fail the comparison
            expected = emulate(rows, matrix, factors, codes - _ZERO_POINT, matrix_codes.T)
            largest = np.abs(expected).max(axis=1, keepdims=True).clip(1e-30)
            emulated[product.label] = Pair(expected / largest, sums * scales / largest)
            unrounded = rows @ matrix.T
            shares = _lengths(expected - unrounded) / _lengths(unrounded).clip(1e-30)
            exact[product.label] = Pair(np.zeros(1), np.sqrt(np.square(shares).mean(keepdims=True)))
    return emulated, exact


def _tap_products(products: list[_Product], graph: ir.Graph) -> None:
    """Make the graph put out what each INT8 product takes and gives, and add the products to the list."""
    for node in [node for node in graph.all_nodes() if node.op_type == "MatMulIntegerToFloat"]:
        codes, matrix = node.inputs[:2]
        quantiser = codes and codes.producer()
        while quantiser and quantiser.op_type not in ("Quantise", "Mul"):  # format 2 starts with a Mul
            quantiser = quantiser.inputs[0] and quantiser.inputs[0].producer()
        named = _LABEL.fullmatch(str(matrix and matrix.name))
        rows, factors = quantiser.inputs if quantiser else (None, None)
        # A Mul applies the rows' scales, or else a kernel that takes them right after the sums.
        uses = [*node.outputs[0].uses()]
        scales = len(uses) == 1 and next(iter(uses[0].node.inputs[uses[0].idx + 1 :]), None)
        if not (named and matrix and codes and rows and factors and scales):
            raise BackendError(f"The product {node.name} is not in the form that s1rt exports.")
        label, part = named["label"], slice(int(named["first"]), int(named["stop"]))
        products.append(_Product(label, named["weight"], part, matrix.const_value, factors.const_value))
        for name, value in zip(_TAPS, (rows, codes, node.outputs[0], scales), strict=True):
            _tap(graph, node, value, f"{label}/{name}")


def _values(tensor: ir.TensorProtocol | None, label: str) -> Array:
    """Read a weight. onnx-ir 1.2 refuses a file that has several hard links."""
    if tensor is None:
        raise BackendError(f"A weight of {label} is missing.")
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor.numpy()
    return np.memmap(Path(tensor.path), tensor.dtype.numpy(), "r", tensor.offset or 0, tensor.shape.numpy())


def _lengths(rows: Array) -> Array:
    lengths: Array = np.linalg.norm(rows, axis=1)
    return lengths


_ROWS = 16


def _tap(graph: ir.Graph, beside: ir.Node, value: ir.Value, name: str) -> None:
    """Add the output `name`: evenly spaced rows of a value that the node `beside` can see, as FP32.

    If that node is in a loop, the output has a further first axis, for the steps.
    """
    scope, numbers = beside.graph, count()
    assert scope is not None

    def add(op: str, inputs: Sequence[ir.Value], attributes: Mapping[str, object] | None = None) -> ir.Value:
        output = ir.Value(name=f"{name}/{next(numbers)}")
        scope.append(ir.node(op, inputs, attributes, outputs=[output]))  # type: ignore[arg-type]
        return output

    def constant(values: object) -> ir.Value:
        return add("Constant", [], {"value": ir.tensor(np.array(values, np.int64))})

    spread = add("Mul", [constant(range(_ROWS)), add("Shape", [value], {"end": 1})])
    rows = add("Gather", [value, add("Div", [spread, constant(_ROWS)])])
    output = add("Cast", [rows], {"to": int(ir.DataType.FLOAT)})
    if scope is not graph:
        output.dtype = ir.DataType.FLOAT
        scope.outputs.append(output)
        (loop,) = (
            node for node in graph if "body" in node.attributes and node.attributes["body"].value is scope
        )
        loop.resize_outputs(len(loop.outputs) + 1)
        output = loop.outputs[-1]
    output.name, output.dtype = name, ir.DataType.FLOAT
    graph.outputs.append(output)
