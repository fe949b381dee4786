"""Programs, on a backend of a few lines whose hidden state for a token is its id."""

from types import SimpleNamespace

import numpy as np
import pytest

from s1rt.runtime.execution.passes import Pass
from s1rt.runtime.plan import Block, GraphCall, Image, Tree
from tests.support.trees import Calls, ints, pieces_of, reading

_INPUTS = {
    "input": ["token_ids", "features"],
    "stage0": ["hidden", "reach"],
    "stage1": ["hidden", "reach", "read_rows"],
    "head": ["hidden", "rows", "scale"],
}
_GRAPHS = {
    "vision": lambda pixels: pixels,
    "input": lambda token_ids, features: token_ids,
    "stage0": lambda hidden, reach: hidden,
    "stage1": lambda hidden, reach, read_rows: hidden[read_rows],
    "head": lambda hidden, rows, scale: hidden[rows] * scale,
}
_ROLES = {"vision": "encoder", "input": "input", "stage0": "stage", "stage1": "stage", "head": "head"}


def pass_of(*trees):
    manifest = SimpleNamespace(
        backbone=SimpleNamespace(conv_width=4, hidden_size=2),
        last_stage="stage1",
        running_order=lambda kind: [SimpleNamespace(name=n, role=r, sources={}) for n, r in _ROLES.items()],
    )
    graphs = {
        graph: SimpleNamespace(inputs=[SimpleNamespace(name=name) for name in names])
        for graph, names in _INPUTS.items()
    }
    return Pass(pieces_of(*trees), manifest, graphs)


def logits_of(packed):
    values = {}
    for step in packed.program.steps:
        feed = {name: values[v] if isinstance(v, str) else v for name, v in step.inputs.items()}
        values[step.output] = _GRAPHS[step.graph](**feed)
    fetched = {name: values[name] for name in packed.program.fetch}
    return {trimmed.block.name: logits.tolist() for trimmed, logits in packed.logits(fetched)}


def head(rows, scale=1, batchable=False):
    return GraphCall("head", {"scale": np.full(len(rows), scale)}, {"rows": ints(rows)}, batchable)


def two_trees(batchable):
    a = Block("a", ints([20, 21]), Calls([head([4, 0], batchable=batchable)]))
    b = Block("b", ints([30, 31]), Calls([head([3], 10, batchable), head([4, 4], -1, batchable)]))
    c = Block("c", ints([]), Calls([head([1], batchable=batchable)]))
    return Tree(ints([10, 11, 12]), (a, b), trim=True), Tree(ints([40, 41]), (c,), trim=True)


@pytest.mark.parametrize(("batchable", "head_steps"), [(True, 1), (False, 4)])
def test_each_block_gets_its_own_rows_whether_or_not_calls_are_joined(batchable, head_steps):
    packed = pass_of(*two_trees(batchable))
    assert logits_of(packed) == {"a": [21, 10], "b": [300, -31, -31], "c": [41]}
    assert [step.graph for step in packed.program.steps] == [
        "input",
        "stage0",
        "stage1",
        *["head"] * head_steps,
    ]


def test_the_last_stage_puts_out_only_what_heads_read_and_only_logits_are_fetched():
    packed = pass_of(*two_trees(batchable=True))
    assert packed.tables.token_ids[packed.read_rows].tolist() == [10, 21, 30, 31, 41]
    assert packed.program.fetch == (packed.program.steps[-1].output,)


def test_raw_states_and_head_calls_share_a_pass():
    states = Tree(ints([50, 51]), (Block("s", ints([52]), reading([2, 0])),))
    logits = logits_of(pass_of(*two_trees(batchable=True), states))
    assert (logits["s"], logits["a"]) == ([52, 50], [21, 10])


def test_stages_are_given_one_and_the_same_table_so_that_it_is_uploaded_once():
    _, first, second, _ = pass_of(*two_trees(batchable=True)).program.steps
    assert first.inputs["reach"] is second.inputs["reach"]


def test_features_come_from_the_encoder_or_the_caller_or_are_a_dummy_row():
    def steps(image):
        tree = Tree(ints([1, 2]), (Block("q", ints([]), reading([1])),), image)
        return pass_of(two_trees(batchable=True)[0], tree).program.steps

    features = np.ones((1, 2), np.float32)
    encoder, first, *_ = steps(Image(ints([0]), GraphCall("vision", {"pixels": features})))
    assert (encoder.graph, first.inputs["features"]) == ("vision", encoder.output)
    assert steps(Image(ints([0]), features))[0].inputs["features"] is features
    assert steps(None)[0].inputs["features"].tolist() == [[0, 0]]
