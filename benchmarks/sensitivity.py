"""Measures the gate on each engine alone: the faults that it catches, and the correct engines it rejects.

    python -m benchmarks.sensitivity [--seeds 20] [--engines split|staged]

The model has 24 narrow layers and random weights. It is exported once, and each seed shuffles its weights in
place. Every fourth seed has channels a thousand times larger than the rest. No GPU is used: the engines are
models that round in other places than the emulation does.
"""

import argparse
import json
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal, get_args

import numpy as np
import onnx_ir as ir

from s1rt.engines.verify.cases import plan_cases
from s1rt.engines.verify.emulation import is_cast_to_bf16, open_graph
from s1rt.engines.verify.expected import Emulated, as_kernels, emulate_graphs
from s1rt.engines.verify.per_layer import limits_for
from s1rt.engines.verify.probes import Probes, frozen_samples
from s1rt.engines.verify.run import steps_of
from s1rt.runtime.bundle.bundle import FROZEN, Bundle
from s1rt.runtime.bundle.manifest import EngineKind, Graph
from s1rt.runtime.bundle.shapes import axis_limits
from s1rt.runtime.execution.packing import Piece
from s1rt.runtime.execution.passes import Pass
from s1rt.runtime.loading import open_planner
from s1rt.scoring.arrays import Array, Floats
from s1rt.store.frozen.read import read_frozen

FACTORS = (1.004, 1.006, 1.01, 1.015, 1.02, 1.03, 1.05, 1.1)

Style = Literal["reordered", "fused", "split-k"]
"""Each rounds its operands at another scale, as folding a norm into a product does, so that none of its
errors is the emulation's. `fused` does not round a product's result, and `split-k` rounds it twice."""

_SCALES = {"reordered": (1.37,), "fused": (), "split-k": (1.37, 1.71)}
_OUTLIERS = [3, 40, 77]
_SCALE_FREE = ("k_proj",)
"""Each key is normed, so this matrix's scale changes nothing."""
_PROBE_TOKENS = 300
"""The benchmark's long probe is cut, to save time. That only makes a fault harder to see."""


@dataclass(frozen=True)
class Trial:
    """One graph's engine model, ready to be judged."""

    graph: Graph
    matrices: Sequence[str]
    share: Callable[[Mapping[str, float]], float]
    """With these matrices scaled, the largest share of its gate that an error takes. Above 1, it fails."""

    def smallest_caught(self, matrix: str) -> float:
        """Return the smallest factor that fails. It means something only if the unscaled engine passes."""
        return next((factor for factor in FACTORS if self.share({matrix: factor}) > 1), np.inf)


def trials(bundle: Bundle, style: Style, cases: int = 2) -> Iterator[Trial]:
    """Pair each graph of the backbone with the limits that `verify` derives for it."""
    manifest, kind = bundle.manifest, bundle.manifest.engine_kind
    planned, _ = plan_cases(read_frozen(bundle.folder / FROZEN).cases[:cases], open_planner(bundle), manifest)
    samples = frozen_samples(planned, axis_limits(manifest, 2048))
    samples += map(Probes(samples[0]).tree, (37, _PROBE_TOKENS, 21))
    passes = {s.piece: Pass([s.piece], manifest, bundle.graphs("bf16", kind)) for s in samples}
    for graph, runs in emulate_graphs(bundle, list(passes)):
        if graph.role in ("split", "mixer", "stage"):
            yield _trial(bundle, graph, style, runs, passes)


def _trial(
    bundle: Bundle, graph: Graph, style: Style, runs: Mapping[Piece, Emulated], passes: Mapping[Piece, Pass]
) -> Trial:
    feeds = {piece: steps_of(passes[piece], graph)[0].feed(run.earlier) for piece, run in runs.items()}
    names = steps_of(next(iter(passes.values())), graph)[0].outputs(graph.variants["bf16"])
    limits = limits_for([run.outputs for run in runs.values()])
    matrices: list[str] = []
    if not graph.mixer:
        engine = open_graph(bundle, graph.variants["bf16"], partial(_round_otherwise, style, matrices))

    def share(factors: Mapping[str, float]) -> float:
        scales = {f"factor/{name}": np.array(factors.get(name, 1), np.float32) for name in matrices}
        outputs = [
            _other_kernels(bundle, graph, piece, feed) if graph.mixer else engine(feed | scales)
            for piece, feed in feeds.items()
        ]
        return max(
            limit[name].errors(own[spec.name]).share
            for name, spec in names.items()
            for limit, own in zip(limits, outputs, strict=True)
        )

    return Trial(graph, matrices, share)


def _other_kernels(
    bundle: Bundle, graph: Graph, piece: Piece, feed: Mapping[str, Array]
) -> dict[str, Floats]:
    """Move each input by up to a quarter of a BF16 step, so that the kernels' roundings fall otherwise."""
    random = np.random.default_rng(0)
    moved = {
        name: x * random.uniform(1 - 2**-10, 1 + 2**-10, x.shape).astype(np.float32)
        for name, x in feed.items()
        if x.dtype == np.float32
    }
    return as_kernels(bundle, graph, piece, moved)


def _round_otherwise(style: Style, matrices: list[str], graph: ir.Graph) -> None:
    """Rewrite an engine graph with other roundings, and an input that scales each of its `matrices`."""

    def after(value: ir.Value, *steps: tuple[str, ir.Value | ir.DataType]) -> None:
        """Send a value through further nodes."""
        producer, first = value.producer(), ir.Value(name=f"{value.name}/{len(graph)}")
        assert producer is not None
        nodes = [ir.node(producer.op_type, producer.inputs, producer.attributes, outputs=[first])]
        for number, (op, other) in enumerate(steps):
            last, output = nodes[-1].outputs[0], [ir.Value(name=f"{first.name}/{number}")]
            if isinstance(other, ir.Value):
                nodes.append(ir.node(op, [last, other], outputs=output))
            else:
                nodes.append(ir.node(op, [last], {"to": int(other)}, outputs=output))
        ir.convenience.replace_nodes_and_values(
            graph, producer, [producer], nodes, [value], nodes[-1].outputs
        )

    def rounded(scales: Sequence[float]) -> Iterator[tuple[str, ir.Value | ir.DataType]]:
        for scale in scales:
            factor = ir.val(f"scale{len(graph.initializers)}", const_value=ir.tensor(np.float32(scale)))
            graph.register_initializer(factor)
            yield from (
                ("Mul", factor),
                ("Cast", ir.DataType.BFLOAT16),
                ("Cast", ir.DataType.FLOAT),
                ("Div", factor),
            )

    edits = []
    for node in graph:
        sources = [value.producer() if value else None for value in node.inputs]
        steps: list[tuple[str, ir.Value | ir.DataType]] = []
        if node.op_type in ("Gemm", "MatMul") and (matrix := _weight_behind(node.inputs[1])):
            matrices.append(matrix)
            graph.inputs.append(ir.val(f"factor/{matrix}", ir.DataType.FLOAT, ()))
            steps.append(("Mul", graph.inputs[-1]))
        if node.op_type == "Attention" or (
            node.op_type == "Gemm" and sources[1] and is_cast_to_bf16(sources[1])
        ):
            steps += rounded(_SCALES[style])
        if is_cast_to_bf16(node) and not _weight_behind(node.inputs[0]):
            steps += rounded([1.19])
        edits.append((node, steps))
    crossing = [value.name for value in graph.outputs if value.dtype == ir.DataType.BFLOAT16]
    for value in (value for value in (*graph.inputs, *graph.outputs) if value.dtype == ir.DataType.BFLOAT16):
        value.dtype = ir.DataType.FLOAT
    for node in filter(is_cast_to_bf16, graph):
        node.attributes.add(ir.AttrInt64("to", int(ir.DataType.FLOAT)))
    for node, steps in edits:
        steps += rounded([1.0]) if node.outputs[0].name in crossing else ()
        if steps:
            after(node.outputs[0], *steps)


def _weight_behind(value: ir.Value | None) -> str | None:
    while value and (node := value.producer()) and node.op_type in ("Cast", "Transpose"):
        value = node.inputs[0]
    return value.name if value and str(value.name).endswith(".weight") and value.is_initializer() else None


def reseed(original: Bundle, copy: Path, seed: int, outliers: bool) -> None:
    """Shuffle the backbone's weights. With `outliers`, layer 1 writes huge channels, which the norms undo."""
    random = np.random.default_rng(seed)
    stages = [graph for graph in original.manifest.graphs if graph.role == "stage"]
    for number, stage in enumerate(stages):
        for name, value in ir.load(original.folder / stage.variants["fp32"].path).graph.initializers.items():
            if not isinstance(tensor := value.const_value, ir.ExternalTensor):
                continue
            shape = tensor.shape.numpy()
            weight = random.permutation(tensor.numpy().ravel()).reshape(shape).astype(np.float32)
            early = number == 0 and name.startswith(("layers.0.", "layers.1."))
            if outliers and (number, name) == (0, "layers.1.mlp.down_proj.weight"):
                weight[_OUTLIERS] *= 8000
            elif outliers and not early and (name.endswith("layernorm.weight") or name == "norm.weight"):
                weight += 100
                weight[_OUTLIERS] = -0.8
            with (copy / Path(tensor.path).relative_to(original.folder)).open("r+b") as file:
                file.seek(tensor.offset or 0)
                file.write(weight.astype(tensor.dtype.numpy()).tobytes())


def with_engines(bundle: Bundle, kind: EngineKind) -> Bundle:
    """Make a bundle's manifest ask for this kind of engines."""
    split_graphs = bundle.manifest.split_graphs if kind == "split" else ()
    return Bundle(bundle.folder, replace(bundle.manifest, build=None, split_graphs=split_graphs))


def _export(folder: Path) -> Bundle:
    from benchmarks.random_checkpoint import FIXTURES, write_vela
    from s1rt.export.exporter import export
    from s1rt.export.families.open import open_checkpoint

    config = json.loads((FIXTURES / "vela/tiny/config.json").read_bytes())
    backbone = config["backbone_config"]
    backbone |= {"layer_types": backbone["layer_types"] * 6, "num_hidden_layers": 24}
    write_vela(folder / "checkpoint", config)
    return export(open_checkpoint(str(folder / "checkpoint")), folder / "exported")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first", type=int, default=0, help="the seed to start at")
    parser.add_argument("--scaled", type=int, default=2, help="scale each matrix on the seeds below this")
    parser.add_argument("--engines", choices=get_args(EngineKind), default="split")
    parser.add_argument("--bundle", type=Path, help="an exported Vela bundle, in place of the 24-layer one")
    arguments = parser.parse_args()
    caught: dict[str, list[float]] = defaultdict(list)
    shares = []
    with tempfile.TemporaryDirectory() as temporary:
        original = Bundle.open(arguments.bundle) if arguments.bundle else _export(Path(temporary))
        copy = shutil.copytree(original.folder, Path(temporary) / "copy")
        bundle = with_engines(Bundle.open(copy), arguments.engines)
        for seed in range(arguments.first, arguments.first + arguments.seeds):
            style, outliers = get_args(Style)[seed % 3], seed % 4 == 1
            reseed(original, copy, seed, outliers)
            by_graph = {}
            for trial in trials(bundle, style):
                by_graph[trial.graph.name] = trial.share({})
                for matrix in trial.matrices if seed < arguments.scaled else ():
                    if (kind := matrix.split(".")[-2]) not in _SCALE_FREE:
                        caught[kind].append(trial.smallest_caught(matrix))
            worst = max(by_graph, key=by_graph.__getitem__)
            shares.append(by_graph[worst])
            print(
                f"seed {seed:2}, {style}{', outliers' * outliers}: {shares[-1]:.2f} of the gate, at {worst}",
                flush=True,
            )
            for kind, factors in (
                caught.items() if seed == min(arguments.scaled, arguments.first + arguments.seeds) - 1 else ()
            ):
                print(
                    f"  {kind:12} caught from x{min(factors)}, and at every depth from x{max(factors)}",
                    flush=True,
                )
    print(f"Correct engines rejected: {sum(share > 1 for share in shares)} of {len(shares)}.")


if __name__ == "__main__":
    main()
