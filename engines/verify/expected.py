"""Emulates the engines and kernels in turn, and says what each should give for the inputs that it had."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from s1rt.engines.kernels.reference import emulate
from s1rt.engines.verify.emulation import (
    Edit,
    add_output,
    emulate_bf16,
    is_long,
    open_graph,
    split_attention,
)
from s1rt.engines.verify.per_layer import Reference
from s1rt.engines.verify.run import Tensors, steps_of, still_needed
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.bundle.manifest import Graph, GraphFile
from s1rt.runtime.execution.packing import Piece
from s1rt.runtime.execution.passes import Pass
from s1rt.scoring.arrays import Array, Floats, Ints

_NORMS = ("LayerNormalization", "RMSNormalization")


@dataclass(frozen=True, eq=False)
class Emulated:
    """One graph's run on one piece. Tensors have the names that the piece's own pass gives them."""

    earlier: Tensors
    """The outputs of earlier graphs, among which are this one's inputs."""
    outputs: Mapping[str, Reference]

    def at(self, rows: Ints) -> "Emulated":
        """Take some tokens' rows of every tensor."""
        outputs = {
            name: Reference(each.exact[rows], each.emulated[rows], [term[rows] for term in each.terms])
            for name, each in self.outputs.items()
        }
        return Emulated({name: values[rows] for name, values in self.earlier.items()}, outputs)


def emulate_graphs(bundle: Bundle, pieces: Sequence[Piece]) -> Iterator[tuple[Graph, dict[Piece, Emulated]]]:
    """Run each piece through the emulation, with one graph in memory at a time."""
    manifest, kind = bundle.manifest, bundle.manifest.engine_kind
    order = manifest.running_order(kind)
    passes = {piece: Pass([piece], manifest, bundle.graphs("bf16", kind)) for piece in pieces}
    tensors: dict[Piece, Tensors] = {piece: {} for piece in pieces}
    for index, graph in enumerate(order):
        steps = [(piece, step) for piece in pieces for step in steps_of(passes[piece], graph)]
        if not steps:
            continue
        feeds = [step.feed(tensors[piece]) for piece, step in steps]
        has_terms = graph.role in ("split", "stage")
        exact = _run(bundle, graph.variants["fp32"], [_expose_terms] if has_terms else [], feeds)
        if graph.mixer:
            rounded = [as_kernels(bundle, graph, p, feed) for (p, _), feed in zip(steps, feeds, strict=True)]
        else:
            rounded = _run(bundle, graph.variants["bf16"], [emulate_bf16], feeds)

        expected: dict[Piece, list[tuple[str, Reference]]] = {piece: [] for piece, _ in steps}
        later = {each.name for each in order[index + 1 :]}
        after = {piece: still_needed(passes[piece], tensors[piece], later) for piece in pieces}
        for (piece, step), twin, emulated in zip(steps, exact, rounded, strict=True):
            for name, spec in step.outputs(graph.variants["bf16"]).items():
                rows = _rows(twin[spec.name])
                terms = _terms(twin, rows) if name == step.output else []
                expected[piece].append((name, Reference(rows, _rows(emulated[spec.name]), terms or [rows])))
                after[piece][name] = emulated[spec.name]
        yield graph, {piece: Emulated(tensors[piece], dict(own)) for piece, own in expected.items()}
        tensors = dict(after)


def _run(
    bundle: Bundle, file: GraphFile, edits: Sequence[Edit], feeds: Sequence[Mapping[str, Array]]
) -> list[dict[str, Floats]]:
    results: dict[int, dict[str, Floats]] = {}
    for long in (False, True):  # each form of the graph is in memory alone
        if own := [index for index, feed in enumerate(feeds) if _is_long(file, feed) == long]:
            compute = open_graph(bundle, file, *edits, *([split_attention] if long else []))
            results |= {index: compute(feeds[index]) for index in own}
            del compute
    return [results[index] for index in range(len(feeds))]


def _is_long(file: GraphFile, feed: Mapping[str, Array]) -> bool:
    return is_long({str(spec.shape[0]): len(feed[spec.name]) for spec in file.inputs})


def as_kernels(bundle: Bundle, graph: Graph, piece: Piece, feed: Mapping[str, Array]) -> dict[str, Floats]:
    """Compute a mixer with its kernels' rounding. Its BF16 graph rounds only the inputs and the output."""
    assert graph.mixer
    inputs = dict(feed)
    for (name, shape), file in zip(graph.mixer.weights.items(), graph.variants["bf16"].weights, strict=True):
        inputs[name] = np.fromfile(bundle.folder / file, np.float32).reshape(shape)
    forest = [(len(piece.tree.prefix), [len(trimmed.ids) for trimmed in piece.blocks])]
    return {"output": emulate(graph.mixer, forest, inputs)}


def _expose_terms(graph: ir.Graph) -> None:
    """Also put out the operands of all that happens to the residual stream, found from the first output back.

    They are named `OPERATOR/N`, and a norm's input `OPERATOR/N/input`.
    """
    node = graph.outputs[0].producer()
    while node and node.op_type in ("Add", "Concat", "Gather", "Identity", *_NORMS):
        (residual, *others), name = node.inputs, f"{node.op_type}/{len(graph.outputs)}"
        if node.op_type in ("Add", "Gather", *_NORMS):
            add_output(graph, others[0], name)
        if node.op_type in _NORMS:
            add_output(graph, residual, f"{name}/input")
        node = residual.producer() if residual else None


def _terms(twin: Tensors, output: Floats) -> list[Floats]:
    """Give what each mixer and MLP added in the form in which it shows in the output, to first order."""
    terms: list[Floats] = []
    for name, operand in reversed([item for item in twin.items() if item[0].count("/") == 1]):
        operator = name.partition("/")[0]
        if operator == "Add":
            terms.append(operand)
        elif operator == "Gather":
            terms = [term[operand.astype(np.intp)] for term in terms]
        else:
            centres = operator == "LayerNormalization"
            terms = [operand * _normed_change(twin[f"{name}/input"], term, centres) for term in terms]
    # A decoder's stage also puts out the rotary columns.
    return [np.pad(term, ((0, 0), (0, output.shape[1] - term.shape[1]))) for term in reversed(terms)]


def _normed_change(rows: Floats, change: Floats, centres: bool) -> Floats:
    """Say how normed rows follow a small change: a norm removes its part along the row, and scales it."""
    if centres:
        rows, change = (each - each.mean(axis=1, keepdims=True) for each in (rows, change))
    length = np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-30)
    unit = rows / length
    across = change - unit * (unit * change).sum(axis=1, keepdims=True)
    scaled: Floats = across * (rows.shape[1] ** 0.5 / length)
    return scaled


def _rows(values: Floats) -> Floats:
    return values.reshape(len(values), -1)
