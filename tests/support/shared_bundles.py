"""The bundles that many tests read. Each is compiled once per run, by whichever worker comes first."""

import contextlib
from functools import partial

from filelock import FileLock, Timeout

from s1rt.runtime.bundle.bundle import Bundle
from tests.support.bundles import CUA_ADAPTERS, CUA_BASE, TOY, VELA, compiled, exported
from tests.support.checkpoints import FULL, LINEAR, random_vela
from tests.support.encoders import write_tiny


def _three_stages(output):
    return exported(
        random_vela(output.with_suffix(".checkpoint"), [LINEAR, LINEAR, LINEAR, FULL] * 3), output
    )


RECIPES = {
    "three_stages": _three_stages,
    "vela_bundle": partial(compiled, VELA),
    "toy_bundle": partial(exported, TOY),
    "cua_text_bundle": partial(compiled, CUA_BASE, adapter=CUA_ADAPTERS / "text"),
    "cua_image_bundle": partial(compiled, CUA_BASE, adapter=CUA_ADAPTERS / "multimodal"),
}


class SharedBundles:
    def __init__(self, folder, wanted):
        """`wanted` names the fixtures that the run's tests ask for."""
        self._folder = folder
        self._wanted = [name for name in RECIPES if name in wanted]

    def get(self, name):
        """Return a bundle. While another worker is compiling it, compile the others rather than wait."""
        for other in self._wanted:
            with contextlib.suppress(Timeout):
                return self._make(name, timeout=0)
            with contextlib.suppress(Timeout):
                self._make(other, timeout=0)
        return self._make(name, timeout=-1)

    def encoder(self, name):
        checkpoint, output = self._folder / name, self._folder / f"{name}.bundle"
        with FileLock(self._folder / f"{name}.lock"):
            if not output.exists():
                exported(write_tiny(name, checkpoint), output, precision="int8")
        return checkpoint, Bundle.open(output)

    def _make(self, name, timeout):
        output = self._folder / name
        with FileLock(self._folder / f"{name}.lock", timeout=timeout):
            return Bundle.open(output) if output.exists() else RECIPES[name](output)
