import pytest

from tests.support import bundles
from tests.support.checkpoints import FULL, LINEAR, random_vela


@pytest.fixture(scope="session")
def three_stages(cache, tmp_path_factory):
    """A Vela bundle without engines, which has a middle stage."""
    checkpoint = random_vela(tmp_path_factory.mktemp("checkpoint"), [LINEAR, LINEAR, LINEAR, FULL] * 3)
    return bundles.exported(checkpoint, tmp_path_factory.mktemp("three_stages"))
