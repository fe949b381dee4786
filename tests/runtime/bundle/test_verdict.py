import shutil
from datetime import UTC, datetime

from s1rt.engines.slim import slim
from s1rt.engines.verify.verify import VerifyOptions, verify
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.bundle.verdict import read_verdict
from s1rt.runtime.families.contract import FittedSettings
from s1rt.store.recalibration import write_recalibrated
from tests.support import commands
from tests.support.bundles import FIXTURES


def test_the_last_verdict_is_recorded_shown_and_kept_by_slim_while_the_files_are_the_same(tmp_path, capfd):
    bundle = Bundle.open(shutil.copytree(FIXTURES / "format-1", tmp_path / "bundle"))
    assert "none recorded" in commands.run(capfd, "inspect", bundle.folder).out
    verify(bundle.folder, VerifyOptions("cpu", "fast", tighten=1e-9))
    assert str(read_verdict(bundle)).startswith("FAILED; fast mode, --tighten 1e-09; ")

    verify(bundle.folder, VerifyOptions("cpu", "fast"))
    verdict = read_verdict(small := slim(bundle, tmp_path / "small", "cpu"))
    assert (
        verdict == read_verdict(bundle)
        and (datetime.now(UTC) - datetime.fromisoformat(verdict.date)).days == 0
    )
    assert "passed, checked on the CPU; fast mode" in commands.run(capfd, "inspect", small.folder).out

    changed = write_recalibrated(bundle, FittedSettings({"choice": 2.0}), tmp_path / "changed")
    shutil.copy(bundle.folder / "verdict.json", changed.folder)
    assert read_verdict(changed) is None
