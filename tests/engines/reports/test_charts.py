from dataclasses import replace

import pytest

from s1rt.engines.build.memory import RESERVE_BYTES
from s1rt.engines.reports.charts import LogAxis, drift_chart, memory_chart
from s1rt.engines.verify.results import Check, Measure
from tests.support.verifications import BUILD, passing


def test_each_decade_takes_the_same_width():
    axis = LogAxis.around([Measure(2e-6, 3e-4)])
    assert [exponent for exponent, _ in axis.ticks] == [-3, -4, -5, -6]
    low, middle, high = map(axis.position, (2e-6, 2e-5, 2e-4))
    assert middle - low == pytest.approx(high - middle, abs=0.02)


@pytest.mark.parametrize("values", [[0.0], [0.0, 1e-6], [1e-4, 1e-3], [0.0, 1e-6, 1e-4, 3e38]])
def test_any_errors_lie_in_order_on_an_axis_with_few_ticks(values):
    axis = LogAxis.around([Measure(value, 1e-4) for value in values])
    positions = [0, *map(axis.position, values), 100]
    assert positions == sorted(set(positions))
    assert 2 <= len(axis.ticks) <= 5


def test_a_negligible_error_stands_with_zero_and_leaves_the_axis_to_the_rest():
    axis = LogAxis.around([Measure(2e-9, 0.01), Measure(0.004, 0.3)])
    assert axis == LogAxis(-3, 0, has_zero=True)
    assert axis.position(2e-9) == axis.position(0) < axis.position(1e-3)


def test_the_rotary_table_stands_outside_the_chain_of_stages():
    chart = drift_chart([Check("cpu", "states", place, True) for place in ("input", "rotary", "stage0")])
    assert [stage.place for stage in chart.stages] == ["rotary", "input", "stage0"]
    assert [chart.feeds_next(row) for row in (0, 1)] == [False, True]


def test_a_stage_with_nothing_to_measure_keeps_its_row():
    chart = drift_chart([*passing().checks[:3], Check("fp32", "states", "stage2", False, "NaN")])
    assert [stage.place for stage in chart.stages] == ["stage0", "stage1", "stage2"]
    assert chart.axis == LogAxis(-6, -3, has_zero=True)
    assert drift_chart(passing().checks[:1]) is None


def test_memory_is_split_at_the_largest_profile():
    parts = memory_chart(BUILD).parts
    assert parts == {"weights": 8e9, "activations": 2e9, "buffers": 5e8, "reserve": RESERVE_BYTES}
    assert memory_chart(replace(BUILD, gpu="a later card")) is None
