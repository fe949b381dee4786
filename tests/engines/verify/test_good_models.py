"""The gates must not reject a model that was exported correctly."""

import numpy as np
import pytest

from s1rt.engines.verify.verify import VerifyOptions, verify
from s1rt.store.frozen.read import read_frozen
from tests.support import bundles, checkpoints
from tests.support.checkpoints import FULL, LINEAR
from tests.support.tampering import copy_of, edit_weight, reseal

pytestmark = pytest.mark.slow

OUTLIERS = [3, 40, 77]


def assert_passes(verification):
    assert [check for check in verification.checks if not check.passed] == []
    assert verification.passed


@pytest.mark.parametrize("name", ["vela_bundle", "cua_text_bundle", "cua_image_bundle"])
def test_the_tiny_checkpoints_pass_on_every_variant(name, request):
    bundle = request.getfixturevalue(name)
    verification = verify(bundle.folder, VerifyOptions())
    assert_passes(verification)
    measured = {(check.target, check.place) for check in verification.checks if check.worst}
    assert measured >= {
        (v, graph.name) for graph in bundle.manifest.graphs for v in (*graph.variants, "stages")
    }


def test_24_layers_pass(tmp_path):
    checkpoint = checkpoints.random_vela(tmp_path / "checkpoint", [LINEAR, LINEAR, LINEAR, FULL] * 6)
    assert_passes(verify(bundles.exported(checkpoint, tmp_path / "bundle").folder, VerifyOptions()))


@pytest.fixture(scope="module")
def with_outliers(cache, tmp_path_factory):
    """As in trained models, an early layer writes huge values into a few channels, and the norms undo it."""
    checkpoint = checkpoints.random_vela(
        tmp_path_factory.mktemp("checkpoint"), [LINEAR, LINEAR, LINEAR, FULL] * 2
    )
    with checkpoints.edited_tensors(checkpoint / checkpoints.VELA_SHARD) as tensors:
        tensors["backbone.layers.1.mlp.down_proj.weight"][OUTLIERS] *= 8000
        later = [f"layers.{i}.{norm}_layernorm" for i in range(2, 8) for norm in ("input", "post_attention")]
        for norm in (*later, "norm"):
            tensors[f"backbone.{norm}.weight"] += 100
            tensors[f"backbone.{norm}.weight"][OUTLIERS] = -0.8
    return bundles.exported(checkpoint, tmp_path_factory.mktemp("bundle"))


def test_channels_a_thousand_times_larger_than_the_rest_pass(with_outliers):
    sizes = np.abs(read_frozen(with_outliers.folder / "frozen").cases[0].recordings["stage0"].values).mean(0)
    assert sizes[OUTLIERS].min() > 1000 * np.median(sizes)
    assert_passes(verify(with_outliers.folder, VerifyOptions()))


def test_such_channels_do_not_hide_a_fault_in_the_others(with_outliers, tmp_path):
    bundle = copy_of(with_outliers, tmp_path / "bundle")
    edit_weight(bundle, "stage0", "layers.3.mlp.down_proj.weight", lambda weight: 1.05 * weight)
    assert verify(reseal(bundle.folder).folder, VerifyOptions(mode="fast")).first_failure.place == "stage0"
