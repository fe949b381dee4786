import pytest

from s1rt.runtime.families.contract import FittedSettings
from s1rt.runtime.families.vela.config import read_calibration
from s1rt.runtime.families.vela.settings import write_settings
from tests.support.vela_cases import write_model_files


@pytest.mark.parametrize("without", [[], ["pii_length_rule"]], ids=["anchors", "buckets"])
def test_a_fitted_pii_threshold_leaves_other_lengths_alone(tmp_path, without):
    def rules(*lengths):
        found = (read_calibration(tmp_path).router_threshold("pii", [], length) for length in lengths)
        return [(pytest.approx(each.value), each.sparse is not None) for each in found]

    write_model_files(tmp_path, {"calibration_without": without})
    before = rules(1, 10, 160, 1000, 100_000)
    write_settings(tmp_path, FittedSettings(thresholds={"pii": 0.003}, lengths={"pii": (20, 80)}))
    assert rules(20, 50, 80) == [(0.003, False)] * 3
    assert rules(1, 10, 160, 1000, 100_000) == before and any(sparse for _, sparse in before)
