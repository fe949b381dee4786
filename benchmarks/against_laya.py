"""Times s1rt and the package `laya` on the CPU, turn about, in one run.

    python -m benchmarks.against_laya write english build/laya
    s1rt export build/laya -o build/bundle --precision int8
    python -m benchmarks.against_laya time build/laya build/bundle banking77/test.csv

`write` makes a checkpoint with random weights at a published size, with ModernBERT's tokenizer. `time` asks
three questions about one text, and one question about each text of a file. The package gets the file in
batches of 16, sorted by length, which is its fastest way.
"""

import argparse
import random
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import laya
import torch
import transformers
from laya.common import DecisionModel
from laya.train import save_checkpoint
from rich.console import Console
from rich.table import Table

import s1rt
from benchmarks import public_data
from benchmarks.turns import Turns
from s1rt.runtime.backends.host import thread_count
from s1rt.runtime.benchmark.measuring import seconds_of
from s1rt.runtime.files.text import Json

_SIZES = {"english": (28, 1024, 16, 2624, 512, 192), "multilingual": (22, 768, 12, 1152, 1024, 256)}
"""Layers, width, heads, the MLP's width, max_len and head_max_len."""
_TEAMS = {
    "cards": "lost, late or declined cards",
    "transfers": "payments to others",
    "other": "anything else",
}
_TEAM: Json = {"team": {"type": "choice", "instructions": "Which team should own this?", "criteria": _TEAMS}}
_THREE: Json = _TEAM | {
    "refund": {"type": "noul", "instructions": "Does the customer ask for a refund?"},
    "urgency": {
        "type": "score",
        "instructions": "How urgent is it?",
        "criteria": ["can wait", "today", "now"],
    },
}


def write(size: str, folder: Path) -> None:
    layers, width, heads, inner, max_len, head_max_len = _SIZES[size]
    sizes = {"hidden_size": width, "num_attention_heads": heads, "intermediate_size": inner}
    config = transformers.AutoConfig.for_model("modernbert", num_hidden_layers=layers, **sizes)
    torch.manual_seed(0)
    model = DecisionModel(transformers.AutoModel.from_config(config))  # type: ignore[no-untyped-call]
    settings = {"encoder": size, "head_layers": 2, "max_len": max_len, "head_max_len": head_max_len}
    tokenizer = transformers.AutoTokenizer.from_pretrained("answerdotai/ModernBERT-base")
    save_checkpoint(model, tokenizer, settings | {"act_costs": {"escalate": 0.5}}, str(folder))


def compare(checkpoint: Path, bundle: Path, texts: list[str], turns: int) -> Table:
    torch.set_num_threads(thread_count())
    package = laya.Agent(str(checkpoint), device="cpu")
    models = {precision: s1rt.load(bundle, "cpu", precision=precision) for precision in ("fp32", "int8")}

    def answer(model: Any, states: list[str], questions: Json) -> None:
        plans = [model.planner.plan({"state": state, "questions": questions}) for state in states]
        for plan, logits in [(plan, model.submit(plan)) for plan in plans]:
            plan.respond(logits.result())

    table = Table("", "laya", *(f"{name}{part}" for name in models for part in ("", " speed-up")), box=None)
    for name, states, questions in (
        ("three questions", [" ".join(texts[:4])], _THREE),
        ("a file", texts, _TEAM),
    ):
        work: dict[str, Callable[[], object]] = {
            n: partial(answer, m, states, questions) for n, m in models.items()
        }
        work["laya"] = partial(package.predict_batch, states, questions, batch_size=16, sort_by_length=True)
        package.predict(states[0], questions)  # warms it up, as loading did ours
        taken = Turns.take({n: partial(seconds_of, each) for n, each in work.items()}, turns)
        ours = (cell for n in models for cell in (f"{taken.median(n):.2f} s", taken.ratio("laya", n)))
        table.add_row(name, f"{taken.median('laya'):.2f} s", *ours)
    return table


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    writing, timing = commands.add_parser("write"), commands.add_parser("time")
    writing.add_argument("size", choices=_SIZES)
    writing.add_argument("folder", type=Path)
    for name in ("checkpoint", "bundle", "texts"):
        timing.add_argument(name, type=Path)
    timing.add_argument("--rows", type=int, default=48, choices=range(4, 65), metavar="4..64")
    timing.add_argument("--turns", type=int, default=3)
    given = parser.parse_args()
    if given.command == "write":
        write(given.size, given.folder)
    else:
        texts = random.Random(0).sample([text for text, _ in public_data.intents(given.texts)], given.rows)
        Console(width=140).print(compare(given.checkpoint, given.bundle, texts, given.turns))


if __name__ == "__main__":
    main()
