import shutil

import pytest

import s1rt
from s1rt.engines.slim import slim
from s1rt.engines.verify.emulation import Bf16Emulation
from s1rt.runtime.bundle.bundle import Bundle
from tests.support import bundles

pytestmark = pytest.mark.slow


class Negated(Bf16Emulation):
    def run(self, program):
        return {name: -values for name, values in super().run(program).items()}


def test_a_bundle_that_fails_is_kept_apart_and_the_last_good_one_stays(vela_bundle, tmp_path, monkeypatch):
    output = shutil.copytree(vela_bundle.folder, tmp_path / "bundle")
    before = (output / "manifest.json").stat().st_ino
    monkeypatch.setattr("s1rt.engines.verify.targets.Bf16Emulation", Negated)
    verification = s1rt.compile(bundles.VELA, output, mode="fast", report=tmp_path / "report")

    failed = tmp_path / "bundle.failed"
    assert not verification.passed and verification.bundle == str(failed)
    assert (output / "manifest.json").stat().st_ino == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bundle", "bundle.failed", "report"]
    for use in (
        lambda: s1rt.load(failed, "cpu"),
        lambda: slim(Bundle.open(failed), tmp_path / "slim", "cpu"),
    ):
        with pytest.raises(s1rt.BundleError, match="failed verification"):
            use()
