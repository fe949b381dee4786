"""A few steps of the training script."""

import numpy as np
import pytest

from examples.toy import labelled
from examples.toy.__main__ import make_toy
from examples.toy.questions import QUESTIONS, TEAMS
from examples.toy.training import Stage, example_of, predict
from s1rt.export.families.open import open_checkpoint
from s1rt.export.reference.run import ReferenceRun, paths_of
from s1rt.runtime.families.registry import VELA
from s1rt.runtime.progress import Timeline
from tests.support import bundles

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(labelled._SIZES, "validation", 16)
        return folder, make_toy(folder, [Stage(4, 5e-3, decoys=True)])


def test_all_but_the_weights_and_calibration_is_as_committed(trained):
    folder, _ = trained
    written = {path.name for path in folder.iterdir()}
    assert written == {path.name for path in bundles.TOY.iterdir()} - {"README.md"}
    for name in written - {"calibration.json", "model-00001-of-00001.safetensors"}:
        assert (folder / name).read_bytes() == (bundles.TOY / name).read_bytes(), name


def test_every_layers_parameters_get_a_gradient(trained):
    _, network = trained
    assert all(parameter.grad.abs().max() > 0 for parameter in network.layers.parameters())


def test_transformers_computes_from_the_checkpoint_what_was_trained(trained):
    folder, network = trained
    planner = VELA.open_planner(folder, ())
    fewer = QUESTIONS | {"team": QUESTIONS["team"] | {"criteria": dict.fromkeys(list(TEAMS)[:2])}}
    first, second = labelled.held_out("validation", seed=0)[:2]
    examples = [example_of(planner, first), example_of(planner, second, fewer)]  # so that all is padded

    paths = paths_of([tree for example in examples for tree in example.plan.trees])
    run = ReferenceRun(open_checkpoint(str(folder)).model, paths, Timeline(), keep=False)
    *_, (_, states) = run.graphs()
    ours = [logits for blocks in predict(network, examples) for logits in blocks]
    for path, logits in zip(paths, ours, strict=True):
        np.testing.assert_allclose(logits, run.logits(path, states[path]).fp32, atol=2e-5)
