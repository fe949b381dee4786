"""Fine-tunes an encoder on a labelled table, with transformers' Trainer.

    python examples/train_classifier.py tickets.csv work --label category

The table needs a column of texts and one of labels. This writes into the folder:

    model/                         the checkpoint, for `s1rt compile`
    calibration.csv and test.csv   rows that training never saw, with the columns text and label
    zero-shot.json                 the same choice as a question for an NLI model
"""

import argparse
import csv
import json
from collections import Counter
from pathlib import Path

from sklearn.model_selection import train_test_split
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    set_seed,
)

from s1rt import S1rtError
from s1rt.runtime.batch.rows import InputRows


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("table", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--text", default="text", help="the column of texts")
    parser.add_argument("--label", default="label", help="the column of labels")
    parser.add_argument("--base", default="answerdotai/ModernBERT-base")
    parser.add_argument("--epochs", type=float, default=2)
    parser.add_argument("--rate", type=float, default=1e-4, help="the learning rate")
    given = parser.parse_args()

    try:
        table = InputRows.open(given.table, {"labels": {}}, texts=[given.text], carried=[given.label])
        # A text that came twice could land on both sides, and flatter the test.
        labelled = {str(row.state): str(row.cells.get(given.label) or "").strip() for row in table}
    except S1rtError as error:
        parser.error(str(error))
    rows = [(text, label) for text, label in labelled.items() if text.strip() and label]
    counts = Counter(label for _, label in rows)
    if len(counts) < 2 or min(counts.values()) < 8:
        parser.error(
            f"Give two or more labels, each with 8 or more rows. The rarest: {counts.most_common()[-3:]}."
        )
    training, unseen = train_test_split(
        rows, test_size=0.3, stratify=[label for _, label in rows], random_state=0
    )
    calibration, test = train_test_split(
        unseen, test_size=0.5, stratify=[label for _, label in unseen], random_state=0
    )

    set_seed(0)
    ids = {label: id for id, label in enumerate(sorted(counts))}
    tokenizer = AutoTokenizer.from_pretrained(given.base)
    model = AutoModelForSequenceClassification.from_pretrained(
        given.base, label2id=ids, id2label=dict(enumerate(ids)), ignore_mismatched_sizes=True
    )

    def encoded(some: list[tuple[str, str]]) -> list[dict[str, object]]:
        return [{**tokenizer(text, truncation=True), "labels": ids[label]} for text, label in some]

    settings = TrainingArguments(
        str(given.folder / "model"),
        num_train_epochs=given.epochs,
        learning_rate=given.rate,
        warmup_steps=0.1,
        per_device_train_batch_size=16,
        train_sampling_strategy="group_by_length",
        save_strategy="no",
        report_to="none",
    )
    trainer = Trainer(model, settings, train_dataset=encoded(training), processing_class=tokenizer)
    trainer.train()
    trainer.save_model()

    for name, some in (("calibration", calibration), ("test", test)):
        with (given.folder / f"{name}.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *some])
    hypotheses = {label: f"This text is about {label.replace('_', ' ')}." for label in ids}
    (given.folder / "zero-shot.json").write_text(
        json.dumps({"labels": {"type": "choice", "criteria": hypotheses}})
    )
    predicted = trainer.predict(encoded(test))
    accuracy = (predicted.predictions.argmax(axis=1) == predicted.label_ids).mean()
    print(f"Accuracy in transformers, on {len(test)} test rows: {accuracy:.4f}")


if __name__ == "__main__":
    main()
