import pytest

from tests.support import bundles
from tests.support.checkpoints import copy_of


@pytest.fixture
def vela(tmp_path):
    """A copy of the tiny Vela checkpoint."""
    return copy_of(bundles.VELA, tmp_path / "vela")


@pytest.fixture
def cua(tmp_path):
    """A copy of `base` and `adapter`, without the list of digests that would catch every change first."""
    folder = copy_of(bundles.CUA_BASE.parent, tmp_path / "cua")
    (folder / "weights.lock.json").unlink()
    return folder
