"""Writes held-out tickets as the labelled lines that `s1rt eval` reads."""

from itertools import islice
from pathlib import Path

from examples.toy.questions import request
from examples.toy.tickets import Ticket, tickets
from examples.toy.values import Split
from s1rt.runtime.files.text import encode_json

_SIZES: dict[Split, int] = {"validation": 800, "test": 500}


def held_out(split: Split, seed: int) -> list[Ticket]:
    return list(islice(tickets(split, seed), _SIZES[split]))


def write_labelled(folder: Path, seed: int) -> None:
    """Write `validation.jsonl` and `test.jsonl`."""
    folder.mkdir(parents=True, exist_ok=True)
    for split in _SIZES:
        with (folder / f"{split}.jsonl").open("wb") as file:
            for number, ticket in enumerate(held_out(split, seed), 1):
                expected = {"team": ticket.team, "injection": ticket.injection, "pii": ticket.spans}
                line = {"id": f"{split}-{number}", **request(ticket.text), "expected": expected}
                file.write(encode_json(line) + b"\n")
