"""Writes new temperatures and thresholds into Vela's calibration.

A temperature is named after its task, and a threshold by its key in `calibration.json`. The broad head has
one of each, and the rules for PII count as one threshold.
"""

import json
from pathlib import Path

import msgspec

from s1rt.runtime.families.contract import FittedSettings
from s1rt.runtime.families.vela.config import CALIBRATION, read_calibration
from s1rt.runtime.files.text import Json, read_settings
from s1rt.scoring.probabilities import rescaled
from s1rt.scoring.vela.calibration import Calibration

BROAD, PII = "broad", "pii"


def write_settings(folder: Path, settings: FittedSettings) -> None:
    """Edit `calibration.json`, in the form that the published runtime reads.

    A threshold that gets no new value moves with its temperature, so that it selects what it did before.
    """
    old, blocks = read_calibration(folder), read_settings(folder / CALIBRATION, Json)
    for name, temperature in settings.temperatures.items():
        if name == BROAD:
            assert old.broad_head
            threshold = rescaled(old.broad_head.threshold, old.broad_head.temperature / temperature)
            blocks["broad_head"] |= {"temperature": temperature, "threshold": threshold}
        else:
            blocks["temperature"] = (blocks.get("temperature") or {}) | {name: temperature}
            _move_thresholds(blocks, old, name, getattr(old.temperature, name) / temperature)
    for name, threshold in settings.thresholds.items():
        if name == BROAD:
            blocks["broad_head"]["threshold"] = threshold
        elif name == PII and name in settings.lengths:
            _move_pii_threshold(blocks, threshold, *settings.lengths[name])
        elif name == PII:  # verify replays stored records, of which some name no lengths
            blocks["pii_length_rule"] = {"anchors": [{"n_tokens": 1, "threshold": threshold}]}
            blocks.pop("pii_sparse_gate", None)
        else:
            blocks["thresholds"][name] = threshold
    (folder / CALIBRATION).write_text(json.dumps(blocks, indent=2) + "\n", "ascii")


def _move_pii_threshold(blocks: Json, threshold: float, shortest: int, longest: int) -> None:
    """Give texts of these lengths a threshold. Those under half or over twice as long keep theirs."""
    old = msgspec.convert(blocks, Calibration)
    if rule := old.pii_length_rule:
        anchors: dict[float, float] = {
            edge: rule.threshold(edge) for edge in (shortest // 2 or 1, 2 * longest)
        }
        anchors |= {anchor.n_tokens: anchor.threshold for anchor in rule.anchors}
        anchors |= {n: threshold for n in (*anchors, shortest, longest) if shortest <= n <= longest}
        blocks["pii_length_rule"]["anchors"] = [
            {"n_tokens": n, "threshold": anchors[n]} for n in sorted(anchors)
        ]
    else:
        buckets = blocks["pii_buckets"]
        before = [each | {"max_tokens": min(each["max_tokens"], shortest - 1)} for each in buckets]
        fitted = {"name": "fitted", "max_tokens": longest, "threshold": threshold}
        blocks["pii_buckets"] = [*before, fitted, *buckets]  # the first that holds a text counts
    if sparse := old.pii_sparse_gate:
        blocks["pii_sparse_gate"]["x_off_for_tokens"] = [*sparse.x_off_for_tokens, (shortest, longest)]


def _move_thresholds(blocks: Json, old: Calibration, task: str, factor: float) -> None:
    def move(holder: Json, key: str, value: float) -> None:
        holder[key] = rescaled(value, factor)

    for key, value in old.thresholds.items():
        if key.startswith(f"{task}:"):
            move(blocks["thresholds"], key, value)
    if task != "span":
        return
    if rule := old.pii_length_rule:
        for holder, anchor in zip(blocks["pii_length_rule"]["anchors"], rule.anchors, strict=True):
            move(holder, "threshold", anchor.threshold)
    for index, bucket in enumerate(old.pii_buckets):
        move(blocks["pii_buckets"][index], "threshold", bucket.threshold)
    if sparse := old.pii_sparse_gate:
        move(blocks["pii_sparse_gate"], "t_sparse", sparse.t_sparse)
        move(blocks["pii_sparse_gate"], "probe_threshold", sparse.probe_threshold)
