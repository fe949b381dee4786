"""Checks a recalibrated bundle's new settings, and gives the other checks those that were frozen."""

import json
from collections.abc import Generator, Iterator
from functools import partial, reduce

import numpy as np

from s1rt.engines.verify import targets
from s1rt.engines.verify.cases import PlannedCase, plan_cases
from s1rt.engines.verify.compare import differences
from s1rt.engines.verify.results import Check, Finding, Note
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.families.contract import FittedSettings
from s1rt.runtime.families.registry import family_named
from s1rt.runtime.files.text import decode_text
from s1rt.runtime.loading import open_planner
from s1rt.runtime.plan import Planner, SpanDecision
from s1rt.scoring.probabilities import sigmoid
from s1rt.store.frozen.format import Frozen
from s1rt.store.recalibration import (
    Files,
    Recalibration,
    model_files,
    planner_of,
    read_recalibration,
    with_settings,
)

_ROUNDING = 1e-6


def frozen_planner(bundle: Bundle, frozen: Frozen) -> Generator[Finding, None, Planner]:
    """Return the planner that gave the frozen responses. If the bundle's own differs, check that one."""
    options = family_named(bundle.manifest.family).frozen_options
    served = open_planner(bundle, frozen.legacy, **options)
    if not (record := read_recalibration(bundle)):
        return served
    files = model_files(bundle)
    original = planner_of(bundle, record.restore(files), frozen.legacy, **options)
    faults = list(_unrecorded_edits(bundle, record, files))
    before, _ = plan_cases(frozen.cases, original, bundle.manifest)  # the check of the tokens says why not
    after, unplanned = plan_cases([case.frozen for case in before], served, bundle.manifest)
    faults += unplanned or [
        f for pair in zip(before, after, strict=True) for f in _wrong_answers(record, *pair)
    ]
    yield Check.from_faults(targets.BUNDLE.name, "structure", "new calibration", faults)
    yield Note(
        "This bundle was calibrated after its tensors were frozen. Its answers were held to the gates "
        "under the original calibration, and the new one to the record that `s1rt calibrate` left."
    )
    return original


def _unrecorded_edits(bundle: Bundle, record: Recalibration, files: Files) -> Iterator[str]:
    expected = reduce(partial(with_settings, bundle), record.steps, record.restore(files))
    for name in (name for name in files if files[name] != expected[name]):
        wanted, found = (json.loads(decode_text(each[name], name)) for each in (expected, files))
        for fault in differences(wanted, found, _ROUNDING):
            yield f"{name} is not as `s1rt calibrate` wrote it: {fault}."


def _wrong_answers(record: Recalibration, before: PlannedCase, after: PlannedCase) -> Iterator[str]:
    """Hold the new decisions to the original ones at the recorded temperatures, whatever the files say."""
    temperatures = {name: value for step in record.steps for name, value in step.temperatures.items()}
    last = record.steps[-1] if record.steps else FittedSettings()
    logits = before.frozen.logits
    for old, new in zip(before.plan.decisions(logits), after.plan.decisions(logits), strict=True):
        place = f"In {before.name}, question {old.question}"
        if scaling := old.scaling:
            expected = scaling.probabilities(temperatures.get(scaling.setting, scaling.temperature))
            found = sigmoid(new.logits) if isinstance(new, SpanDecision) else new.probabilities
            if not np.allclose(found, expected, rtol=0, atol=_ROUNDING):
                yield f"{place} is not answered at the recorded temperature."
        recorded = last.thresholds.get(setting := old.threshold_setting or "")
        if isinstance(new, SpanDecision) and (covered := last.lengths.get(setting)):
            recorded = recorded if covered[0] <= new.tokens <= covered[1] else None
        if recorded is not None and (new.threshold is None or abs(new.threshold - recorded) > _ROUNDING):
            yield f"{place} is not answered at the recorded threshold."
