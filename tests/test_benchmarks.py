"""The scripts in benchmarks/, whose figures the manual quotes."""

import numpy as np

from benchmarks import arithmetic
from benchmarks.against_transformers import Stock
from s1rt.runtime.bundle.shapes import chunks_in
from tests.support import bundles
from tests.support.checkpoints import StockBackbone, all_tensors
from tests.support.trees import tree_of


def test_the_rival_continues_each_block_from_its_cached_prefix():
    trees = [tree_of(70, 9, 1, 66), tree_of(5, 7, seed=1)]
    plain = StockBackbone(bundles.VELA)
    expected = [
        plain(np.concatenate([tree.prefix, block.ids]))[-1] for tree in trees for block in tree.blocks
    ]
    states = [state.numpy() for state in Stock(bundles.VELA, gpu=False).run(trees)]
    np.testing.assert_allclose(states, expected, rtol=0, atol=2e-4)


def test_the_counted_products_cover_every_bf16_weight_for_every_token(vela_bundle):
    sizes = {"tokens": 128, "reads": 128, "chunks": chunks_in(128)}
    stages = [
        vela_bundle.graphs("bf16")[graph.name]
        for graph in vela_bundle.manifest.graphs
        if graph.role == "stage"
    ]
    counts = [arithmetic.count(vela_bundle.folder / stage.path, stage, sizes) for stage in stages]

    weights = {
        name: tensor.numel()
        for name, tensor in all_tensors(bundles.VELA).items()
        if name.startswith("backbone.layers.") and tensor.ndim == 2
    }
    in_fp32 = ("in_proj_a.weight", "in_proj_b.weight", "layers.0.linear_attn.in_proj_qkv.weight")
    in_bf16 = sum(size for name, size in weights.items() if not name.endswith(in_fp32))
    assert sum(count["BF16 weight products"] for count in counts) == 2 * 128 * in_bf16
