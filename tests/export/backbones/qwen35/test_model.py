import numpy as np
import pytest
import torch
from transformers.models.qwen3_5 import Qwen3_5TextConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5TextRotaryEmbedding

from s1rt.runtime.backends.contract import Step
from s1rt.runtime.backends.ort.cpu import CpuBackend
from tests.support import bundles, checkpoints
from tests.support.checkpoints import FULL

pytestmark = pytest.mark.slow


def test_the_rotary_angles_are_those_of_transformers_up_to_the_last_position(tmp_path):
    """With a real model's 32 frequencies, of which a folded power would miss some in the last bit."""
    rope = {
        "mrope_section": [11, 11, 10],
        "partial_rotary_factor": 1.0,
        "rope_theta": 1e7,
        "rope_type": "default",
    }
    checkpoint = checkpoints.random_vela(tmp_path / "checkpoint", [FULL], rope_parameters=rope)
    backend = CpuBackend(bundles.exported(checkpoint, tmp_path / "bundle"))
    positions = np.random.default_rng(0).integers(16_000, 16_384, (50, 3), np.int32)
    zeros = np.zeros(50, np.int32)
    inputs = {"token_ids": zeros, "feature_row": zeros, "features": np.zeros((1, 96), np.float32)}
    rotary = backend.run(Step("input", inputs | {"positions": positions}, "out").alone({}))["out"][:, 96:]

    stock = Qwen3_5TextRotaryEmbedding(Qwen3_5TextConfig(head_dim=64, rope_parameters=rope))
    cos, sin = stock(torch.empty(0), torch.tensor(positions.T[:, None]))
    np.testing.assert_allclose(rotary, torch.cat([cos[0, :, :32], sin[0, :, :32]], 1), rtol=0, atol=1e-6)
