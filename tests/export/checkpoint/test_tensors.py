import pytest
import torch
from safetensors.torch import save_file

from s1rt.export.checkpoint import tensors
from s1rt.export.checkpoint.locate import locate
from s1rt.export.checkpoint.tensors import SelectedRows, model_tensors, require_exactly, tensors_in
from tests.support.checkpoints import INDEX, VELA_SHARD, copy_of, edited_json, refused

TABLE = torch.arange(70.0).view(10, 7)


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Saves a tensor, which is then read three rows of seven at a time."""
    monkeypatch.setattr(tensors, "_SLAB_VALUES", 21)

    def store(tensor):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.safetensors"
        save_file({"t": tensor}, path)
        return tensors_in(path)["t"]

    return store


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("tensor", [TABLE, TABLE.view(2, 5, 7), TABLE[0], TABLE[1, 1]], ids=lambda t: t.ndim)
def test_a_tensor_of_any_rank_reads_back_in_fp32(stored, tensor, dtype):
    weight = stored(tensor.to(dtype))
    torch.testing.assert_close(weight.read(), tensor, rtol=0, atol=0)
    assert weight.is_bf16 == (dtype == torch.bfloat16)


def test_a_large_tensor_comes_in_slabs_and_its_rows_in_the_order_asked(stored):
    assert [len(slab) for slab in stored(TABLE).slabs()] == [3, 3, 3, 1]
    assert torch.equal(SelectedRows(stored(TABLE), (9, 0, 3, 2)).read(), TABLE[[9, 0, 3, 2]])


def test_the_digest_follows_values_shape_and_precision_but_not_the_file(stored):
    changed = TABLE.clone()
    changed[-1, -1] += 1
    variants = TABLE, TABLE.clone(), changed, TABLE.view(7, 10), TABLE.bfloat16()
    first, same, *others = (stored(tensor).digest for tensor in variants)
    assert first == same and len({first, *others}) == 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_one_value_that_is_not_finite_is_found_in_any_slab(stored, value, dtype):
    for row in (0, 4, 9):
        tensor = TABLE.to(dtype, copy=True)
        tensor[row, 3] = value
        with refused("Tensor t ", "NaN or an infinity"):
            require_exactly({"t": stored(tensor)}, {"t": (10, 7)}, "the model")


def test_all_faults_are_told_at_once_and_long_lists_are_cut(stored):
    found = {"extra": stored(TABLE), "turned": stored(TABLE), "quantised": stored(TABLE.char())}
    expected = {"turned": (7, 10), "quantised": (10, 7)} | {f"lost{n}": () for n in range(300)}
    with refused(
        "missing: lost0", "and 296 more", "unknown: extra", "turned ([10, 7], not [7, 10])", "quantised"
    ):
        require_exactly(found, expected, "the model")


def test_a_single_file_needs_no_index(vela):
    names = model_tensors(locate(str(vela))).keys()
    (vela / INDEX).unlink()
    with refused("neither", INDEX):
        model_tensors(locate(str(vela)))
    (vela / VELA_SHARD).rename(vela / "model.safetensors")
    assert model_tensors(locate(str(vela))).keys() == names


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda content: content[:-1], "truncated"),
        (lambda content: content[:100], "truncated"),
        (lambda content: b"", "truncated"),
        (lambda content: b"<!DOCTYPE html><title>Sign in</title>", "damaged"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
    ],
    ids=["last byte", "header", "empty", "web page", "LFS"],
)
def test_a_shard_that_is_not_whole_is_named(vela, change, cause):
    (vela / VELA_SHARD).write_bytes(change((vela / VELA_SHARD).read_bytes()))
    with refused(VELA_SHARD, cause):
        model_tensors(locate(str(vela)))


@pytest.mark.parametrize(
    ("entry", "causes"),
    [
        ({"a": "absent.safetensors"}, ["absent.safetensors", "No such file"]),
        ({"a": f"../other/{VELA_SHARD}"}, ["outside its folder"]),
        ({"a": VELA_SHARD}, ["missing from its shards: a"]),
        ({"set_bias": "second.safetensors"}, ["More than one shard", "set_bias"]),
    ],
)
def test_an_index_that_disagrees_with_the_shards_is_refused(vela, entry, causes):
    copy_of(vela, vela.with_name("other"))
    save_file({"set_bias": torch.tensor(0.0)}, vela / "second.safetensors")
    with edited_json(vela / INDEX) as index:
        index["weight_map"] |= entry
    with refused(*causes):
        model_tensors(locate(str(vela)))
