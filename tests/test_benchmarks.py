"""The scripts in benchmarks/, whose figures the manual quotes."""

import numpy as np
import pytest

from benchmarks.against_transformers import Stock
from benchmarks.arithmetic import count_mixer, launch_bytes
from benchmarks.builder_log import read_steps
from benchmarks.host import host_costs
from benchmarks.pass_costs import costs, plain_sequence
from s1rt.engines.kernels.forests import index_tables
from s1rt.engines.kernels.launches import buffers_of, launches_of
from s1rt.runtime.bundle.manifest import Mixer
from s1rt.runtime.errors import BuildError
from s1rt.runtime.files.text import Json, read_json
from s1rt.runtime.loading import open_planner
from tests.support import bundles
from tests.support.checkpoints import StockBackbone, all_tensors
from tests.support.trees import tree_of

pytestmark = pytest.mark.slow


def test_the_rival_continues_each_block_from_its_cached_prefix():
    trees = [tree_of(70, 9, 1, 66), tree_of(5, 7, seed=1)]
    plain = StockBackbone(bundles.VELA)
    expected = [
        plain(np.concatenate([tree.prefix, block.ids]))[-1] for tree in trees for block in tree.blocks
    ]
    states = [state.numpy() for state in Stock(bundles.VELA, gpu=False).run(trees)]
    np.testing.assert_allclose(states, expected, rtol=0, atol=2e-4)


def logged(name, kind, inputs=(), constants=(), outputs=()):
    """A line of the builder's log, with tensors given as (dimensions, type)."""

    def tensors(described):
        fields = "Name: t, Dimensions: [{}], Strides: [1], StrideOrder: [0], Datatype: {}, Format: (Linear)"
        return "[" + ", ".join(f" {{ {fields.format(*each)} }}" for each in described) + "]"

    lists = f"Inputs: {tensors(inputs)}, Constants: {tensors(constants)}, Outputs: {tensors(outputs)}"
    return f"Name: {name}, LayerType: {kind}, {lists}, TacticName: , StreamId: 0, Metadata: "


def test_the_log_gives_each_step_its_kind_and_its_bytes():
    lines = [
        logged("Gemm_1", "gemm", [("-1,8", "BFloat16")], [("8,32", "BFloat16")], [("-1,32", "Float")]),
        logged("__myl_GathCast", "kgen", [("-1", "Int32")], [("9000,8", "BFloat16")], [("-1,8", "Half")]),
        logged("copy_d2h_1", "copy", [("1", "Int32")], outputs=[("1", "Int32")]),
        logged("cbr_1", "cjmp", [("1", "Int32")]),
    ]
    steps = read_steps("\n".join(lines))
    assert [step.bytes(rows=10) for step in steps[:2]] == [160 + 512 + 1280, 40 + 160 + 160]
    kinds = [(s.is_kernel, s.is_product, s.is_copy_to_host, s.is_jump) for s in steps]
    assert np.array(kinds, int).tolist() == [[1, 1, 0, 0], [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
    with pytest.raises(BuildError, match="does not list"):
        read_steps("Layers:")


def test_attention_counts_whole_tiles_of_only_the_keys_that_a_chunk_sees():
    mixer = Mixer("attention", 4, 2, 24, 24)  # whose heads are padded to 32
    step = dict(launches_of(mixer)[0].constants)["STEP"]
    keys = sum(-(-seen // step) * step for seen in (64, 70, 70 + 9, 70 + 64, 70 + 66))
    table = index_tables([(70, (9, 66))], 0).chunk_table
    assert count_mixer(mixer, table) == {"BF16 attention": 4 * 64 * keys * 2 * (32 + 32)}
    assert launch_bytes(mixer, launches_of(mixer)[0], table) == 145 * 2 * 24 * (4 + 2 + 2 + 4 + 4)


def test_the_delta_rules_carries_share_the_chunks_and_move_each_saved_state():
    mixer = Mixer("delta_rule", 3, 3, 16, 16, conv_width=4)
    table, buffers = index_tables([(70, (9, 66))], 4).chunk_table, buffers_of(mixer)
    chunk = sum(buffers[name].bytes for name in ("query_keys", "transforms", "scores", "factors"))
    token, state = 2 * 3 * 16 * 2, 3 * 16 * 16 * 4
    _, roots, forks = (launch_bytes(mixer, launch, table) for launch in launches_of(mixer))
    assert (roots, forks) == (2 * chunk + 70 * token + state, 3 * chunk + 75 * token + 2 * state)


def test_a_split_pass_multiplies_by_every_weight_and_has_no_loop(vela_bundle):
    short, long = costs(vela_bundle, "split", {"short": plain_sequence(100), "long": plain_sequence(256)})

    weights = {
        name: tensor.numel()
        for name, tensor in all_tensors(bundles.VELA).items()
        if name.startswith("backbone.layers.") and tensor.ndim == 2
    }
    in_fp32 = ("in_proj_a.weight", "in_proj_b.weight", "layers.0.linear_attn.in_proj_qkv.weight")
    in_bf16 = sum(size for name, size in weights.items() if not name.endswith(in_fp32))
    assert (short.padded_tokens, long.padded_tokens) == (128, 256)
    assert long.operations["BF16 weight products"] == 2 * 256 * in_bf16
    assert long.operations["FP32 products"] == 2 * 256 * (sum(weights.values()) - in_bf16)
    assert (long.jumps, long.host_copies) == (0, 0)
    assert short.kernels == long.kernels > 3 * len(vela_bundle.manifest.split_graphs)
    assert 2 * in_bf16 < short.bytes < long.bytes


def test_a_short_pass_is_one_graph_and_a_long_one_makes_only_its_launches(vela_bundle):
    one = read_json(bundles.FIXTURES.parent / "benchmarks/workloads/one.json", Json)
    requests = {"short": open_planner(vela_bundle).plan(one).trees, "long": [tree_of(2100, 9, 20)]}
    short, long = host_costs(vela_bundle, requests, runs=1).values()

    always = {"cuCtxPushCurrent": 1, "cuCtxPopCurrent": 1, "cudaMemcpyAsync": 2, "cudaStreamSynchronize": 1}
    assert short.warm_calls == always | {"cudaGraphLaunch": 1, "execute_async_v3": 1}  # the head
    graphs = vela_bundle.manifest.split_graphs
    launches = sum(len(launches_of(graph.mixer)) for graph in graphs if graph.mixer)
    engines = 1 + sum(graph.role == "split" for graph in graphs)
    assert long.warm_calls == always | {"cuLaunchKernel": launches, "execute_async_v3": engines}
    assert short.rebound_calls["set_input_shape"] < engines  # the bucket has contexts of its own
