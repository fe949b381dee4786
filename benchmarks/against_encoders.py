"""Times a classifier in s1rt and in its peers on the CPU, turn about, and counts what INT8 changes in each.

    python -m benchmarks.against_encoders CHECKPOINT BUNDLE TEXTS

Compile the bundle with --precision int8, and run `pip install --no-deps openvino`. TEXTS is Banking77's CSV
or WNUT-17's CoNLL file. An NLI model is asked a choice of three.

s1rt is timed from the request to the response, and on a file through the code of `s1rt batch`. A peer is
timed from the texts to the logits alone, in batches of 32 sequences, which it may first sort by length.
"""

import argparse
import random
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from rich.console import Console
from rich.table import Table

import s1rt
from benchmarks import public_data
from benchmarks.encoder_peers import ORT, ORT_INT8, Peer, open_peers
from benchmarks.turns import Turns
from s1rt.runtime.backends.host import thread_count
from s1rt.runtime.batch.answering import IN_FLIGHT, answer_rows
from s1rt.runtime.batch.rows import Row
from s1rt.runtime.benchmark.measuring import seconds_of
from s1rt.runtime.families.classifier.readouts import TokenReadout
from s1rt.runtime.families.classifier.request import HYPOTHESIS
from s1rt.runtime.files.text import Json
from s1rt.runtime.plan import Plan, SpanDecision, Tree
from s1rt.scoring.arrays import Array, Floats

FP32, INT8 = "s1rt FP32", "s1rt INT8"
ONE, AS_THEY_COME, SORTED = "one text", "a file as it comes", "a file, sorted by the peer"
TARGETS = {ONE: 1.0, AS_THEY_COME: 2.0, SORTED: 1.2}
"""How many times as fast as the fastest peer of its precision s1rt is to be."""
_OPTIONS = ("a card", "a transfer", "an exchange rate")
_BATCH, _SINGLE_TEXTS = 32, 16
_SETTLE_SECONDS = 0.2
"""The last rival's threads spin for a while, which would be charged to the next."""


class Race:
    def __init__(self, checkpoint: str, models: Mapping[str, Any], folder: Path) -> None:
        self.models, self._planner = models, models[FP32].planner
        task = self._planner.config.task
        self._hypotheses = [HYPOTHESIS.format(option) for option in _OPTIONS if task == "nli"]
        self._question = (
            {"type": "choice", "criteria": _OPTIONS} if self._hypotheses else {"preset": "labels"}
        )
        self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(checkpoint)
        auto = getattr(
            transformers, f"AutoModelFor{'Token' if task == 'tokens' else 'Sequence'}Classification"
        )
        sample = self._padded(self._sequences(["A text.", "A somewhat longer text."]))
        self.peers = open_peers(auto.from_pretrained(checkpoint).eval(), sample, folder, thread_count())

    def time(self, workload: str, texts: Sequence[str], turns: int) -> Turns:
        texts = texts[:_SINGLE_TEXTS] if workload == ONE else texts
        rivals: dict[str, Callable[[], object]] = {
            **{name: partial(self._ours, model, workload, texts) for name, model in self.models.items()},
            **{name: partial(self._theirs, peer, workload, texts) for name, peer in self.peers.items()},
        }

        def seconds_per_text(name: str) -> float:
            time.sleep(_SETTLE_SECONDS)
            return seconds_of(rivals[name]) / len(texts)

        return Turns.take({name: partial(seconds_per_text, name) for name in rivals}, turns)

    def decisions(self, name: str, texts: Sequence[str]) -> Array:
        """List each text's choice or each word's label. Texts go one by one, as suits a scale per tensor."""
        plans = [self._planner.plan(self._request(text)) for text in texts]
        if name in self.models:
            return np.hstack([_decided(plan, self.models[name].submit(plan).result()) for plan in plans])
        return np.hstack([_decided(p, [self._logits(self.peers[name], t) for t in p.trees]) for p in plans])

    def _ours(self, model: Any, workload: str, texts: Sequence[str]) -> object:
        if workload == ONE:
            return [model.system_one_request(self._request(text)) for text in texts]
        return list(answer_rows(model, (Row(n, n, "null", self._request(t)) for n, t in enumerate(texts, 1))))

    def _theirs(self, peer: Peer, workload: str, texts: Sequence[str]) -> object:
        if workload == ONE:
            return [peer(self._padded(self._sequences([text]))) for text in texts]
        sequences = self._sequences(texts)
        if workload == SORTED:
            lengths = [*map(len, self._tokenizer(sequences)["input_ids"])]
            sequences = [sequences[index] for index in np.argsort(lengths)]
        return [peer(self._padded(sequences[at : at + _BATCH])) for at in range(0, len(sequences), _BATCH)]

    def _request(self, text: str) -> Json:
        return {"state": text, "questions": {"q": self._question}}

    def _sequences(self, texts: Sequence[str]) -> list[str | tuple[str, str]]:
        return [(text, each) for text in texts for each in self._hypotheses] or [*texts]

    def _padded(self, sequences: Sequence[str | tuple[str, str]]) -> dict[str, Array]:
        return dict(self._tokenizer(sequences, padding=True, return_tensors="np"))

    @staticmethod
    def _logits(peer: Peer, tree: Tree) -> Floats:
        ids, readout = tree.prefix[None].astype(np.int64), tree.blocks[0].readout
        batch = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        batch["token_type_ids"] = 0 * ids + (0 if tree.token_types is None else tree.token_types)
        logits: Floats = peer(batch)[0]
        return logits[readout.rows] if isinstance(readout, TokenReadout) else logits


def _decided(plan: Plan, logits: Sequence[Floats]) -> Array:
    (decision,) = plan.decisions(logits)
    if isinstance(decision, SpanDecision):
        labels: Array = np.where(decision.logits.max(axis=1) > 0, decision.logits.argmax(axis=1), -1)
        return labels
    return np.array([decision.probabilities.argmax()])


def _speeds(race: Race, texts: Sequence[str], turns: int) -> Table:
    names = [*race.models, *race.peers]
    table = Table("ms a text", *names, "FP32 speed-up", "INT8 speed-up", "target", box=None)
    race.time(AS_THEY_COME, texts[:_BATCH], turns=1)  # to warm up
    for workload, target in TARGETS.items():
        taken = race.time(workload, texts, turns)
        fastest = min(race.peers.keys() - {ORT_INT8}, key=taken.median)
        medians = (f"{taken.median(name) * 1e3:.2f}" for name in names)
        table.add_row(
            workload, *medians, taken.ratio(fastest, FP32), taken.ratio(ORT_INT8, INT8), f"{target:g}"
        )
    return table


def _changes(race: Race, texts: Sequence[str]) -> str:
    truth = race.decisions(FP32, texts)
    counts = (f"{name} {(race.decisions(name, texts) != truth).sum():,}" for name in (ORT, INT8, ORT_INT8))
    return f"Of {FP32}'s {len(truth):,} decisions, these change: {', '.join(counts)}."


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkpoint", help="a folder or a Hub id")
    parser.add_argument("bundle", type=Path)
    parser.add_argument("texts", type=Path)
    parser.add_argument("--timed", type=int, default=256, help="texts in the timed file")
    parser.add_argument("--counted", type=int, default=1000, help="texts whose decisions are compared")
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args(arguments)
    if min(options.timed, options.counted, options.runs) < 1:
        parser.error("--timed, --counted and --runs must be at least 1.")

    texts = public_data.texts(options.texts)
    random.Random(0).shuffle(texts)
    load = partial(s1rt.load, options.bundle, "cpu", max_queue=IN_FLIGHT)
    with (
        load(precision="fp32") as fp32,
        load(precision="int8") as int8,
        tempfile.TemporaryDirectory() as folder,
    ):
        race = Race(options.checkpoint, {FP32: fp32, INT8: int8}, Path(folder))
        speeds = _speeds(race, texts[: options.timed], options.runs)
        Console(width=170).print(f"{fp32.name} on {fp32.hardware}", speeds, markup=False)
        print(_changes(race, texts[: options.counted]))


if __name__ == "__main__":
    main()
