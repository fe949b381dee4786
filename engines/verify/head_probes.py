"""Makes up inputs of every size for a head, since no real request fills its large buckets."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from s1rt.runtime.bundle.manifest import GraphFile
from s1rt.runtime.bundle.shapes import shape_at
from s1rt.scoring.arrays import Array


def head_sizes(required: Mapping[str, Sequence[range]]) -> Iterator[dict[str, int]]:
    """Take all axes through their buckets together, and then each alone, beside the others' smallest."""
    tops = {axis: sorted({bucket[-1] for bucket in buckets}) for axis, buckets in required.items()}
    for step in range(max(map(len, tops.values()))):
        yield {axis: sizes[min(step, len(sizes) - 1)] for axis, sizes in tops.items()}
    smallest = {axis: sizes[0] for axis, sizes in tops.items()}
    yield from (smallest | {axis: size} for axis, sizes in tops.items() for size in sizes[1:])


def head_inputs(head: GraphFile, sizes: Mapping[str, int], row_inputs: Collection[str]) -> dict[str, Array]:
    """Draw a head's inputs. `row_inputs` index the hidden states, and any other integers some other axis."""
    random = np.random.default_rng(list(sizes.values()))
    inputs: dict[str, Array] = {}
    for spec in head.inputs:
        shape = shape_at(spec, sizes)
        if spec.dtype == "int32":
            bound = sizes["reads"] if spec.name in row_inputs else min(sizes.values())
            inputs[spec.name] = random.integers(bound, size=shape, dtype=np.int32)
        else:  # all but the states are weights, whose sums should stay near 1
            scale = 1.0 if spec.name == "hidden" else shape[0] ** -0.5
            inputs[spec.name] = scale * random.standard_normal(shape, np.float32)
    # Rows along one axis may be the ends of a range.
    for axes in {spec.shape for spec in head.inputs}:
        if names := [spec.name for spec in head.inputs if spec.shape == axes and spec.name in row_inputs]:
            inputs |= dict(zip(names, np.sort([inputs[name] for name in names], axis=0), strict=True))
    return inputs
