import itertools

import pytest

from s1rt.runtime.backends.contract import Step
from s1rt.runtime.backends.tensorrt.buffers import ALIGNMENT, Buffers, tensor_bytes
from s1rt.runtime.bundle.shapes import axis_limits, shape_at


@pytest.mark.parametrize("tokens", [1, 1000, 4096])
@pytest.mark.parametrize("kind", ["split", "staged"])
@pytest.mark.parametrize("fixture", ["vela_bundle", "cua_image_bundle"])
def test_no_graph_writes_over_a_tensor_that_is_still_to_be_read(request, fixture, kind, tokens):
    manifest = request.getfixturevalue(fixture).manifest
    order, limits = manifest.running_order(kind), axis_limits(manifest, tokens)
    places = Buffers.plan(order, limits).by_output
    body = [graph for graph in order if graph.role != "head"]
    # A graph with no sources reads the one before it, and the heads read the last.
    reads = [set(g.sources.values()) or {before.name} for before, g in itertools.pairwise(body)]
    reads.append({body[-1].name})
    written = {}
    for position, graph in enumerate(body):
        outputs = Step(graph.name, {}, graph.name).outputs(graph.variants["bf16"])
        for name, spec in outputs.items():
            start = places[name].offset
            written[name] = start, start + tensor_bytes(spec, shape_at(spec, limits))
        needed = set(outputs).union(*reads[max(position - 1, 0) :])
        live = sorted(written[name] for name in needed & written.keys())
        assert all(start % ALIGNMENT == 0 for start, _ in live)
        assert all(stop <= start for (_, stop), (start, _) in itertools.pairwise(live)), graph.name
    if (kind, tokens) == ("split", 4096):  # places are used again
        assert Buffers.plan(order, limits).size < sum(stop - start for start, stop in written.values()) / 2
