import pytest

from s1rt.runtime.families.vela.samples import samples
from tests.support.vela_cases import blocks_of, planner_for, random_logits


def trees_of(mode, planner):
    return {name: planner.plan(body).trees for name, body in samples(mode, planner).items()}


def test_each_mode_extends_the_one_before():
    fast, standard, audit = (
        list(samples(mode, planner_for()).items()) for mode in ("fast", "standard", "audit")
    )
    assert len(fast) == 1 < len(standard) < len(audit)
    assert (standard[:1], audit[: len(standard)]) == (fast, standard)


@pytest.mark.parametrize("broad_head", [True, False])
def test_standard_covers_every_kind_and_head_in_few_tokens(broad_head):
    planner = planner_for({"broad_head": broad_head})
    bodies = samples("standard", planner).values()
    trees = [tree for body in bodies for tree in planner.plan(body).trees]
    blocks = blocks_of(trees)
    kinds = {question["type"] for body in bodies for question in body["questions"].values()}
    graphs = {call.graph for block in blocks for call in block.readout.calls()}
    assert kinds == {"noul", "choice", "score", "set", "span"}
    assert graphs == {"candidate", "span_router", *["span_broad"] * broad_head}
    assert sum(len(tree.prefix) for tree in trees) + sum(len(block.ids) for block in blocks) <= 1500


def test_audit_reaches_chunk_edges_windows_and_the_end_of_the_window():
    planner = planner_for()
    trees = trees_of("audit", planner)
    for length in (63, 64, 65):
        (tree,) = trees[f"chunk_edge_{length}"]
        assert len(tree.prefix) % 64 == len(tree.blocks[0].ids) % 64 == length % 64
    (tree,) = trees["full_window"]
    assert 16384 - 16 < len(tree.prefix) + len(tree.blocks[0].ids) <= 16384
    plan = planner.plan(samples("audit", planner)["windows"])
    (decision,) = plan.decisions(random_logits(plan.trees))
    assert decision.windowed and len(plan.trees) == 2 and decision.spans


@pytest.mark.parametrize("max_length", [200, 512, 4096])
def test_samples_fit_a_small_window(max_length):
    trees = trees_of("audit", planner_for({"max_length": max_length}))
    lengths = [len(t.prefix) + len(b.ids) for found in trees.values() for t in found for b in t.blocks]
    assert max_length - 16 < max(lengths) <= max_length
