"""Reads the public test sets that the benchmarks use: Banking77's CSV, and WNUT-17's CoNLL columns."""

import csv
from itertools import groupby
from pathlib import Path


def intents(path: Path) -> list[tuple[str, str]]:
    """Read each query, with its category."""
    with path.open(encoding="utf-8", newline="") as file:
        return [(row["text"], row["category"]) for row in csv.DictReader(file)]


def entities(path: Path) -> list[tuple[str, list[tuple[int, int, str]]]]:
    """Read each text, as its words with spaces between, and the start, end and label of its entities."""
    lines, texts = path.read_text(encoding="utf-8").split("\n"), []
    for rows in (rows for filled, rows in groupby(map(str.split, lines), bool) if filled):
        text, spans = "", list[tuple[int, int, str]]()
        for word, tag in rows:
            start, text = len(text), f"{text}{word} "
            if tag != "O":
                spans.append((spans.pop()[0] if tag[0] == "I" else start, len(text) - 1, tag[2:]))
        texts.append((text.rstrip(), spans))
    return texts


def texts(path: Path) -> list[str]:
    return [text for text, _ in (entities(path) if path.suffix == ".conll" else intents(path))]
