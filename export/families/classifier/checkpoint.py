"""Reads an encoder with a head for sequence or token classification."""

from collections import Counter
from typing import Any

import msgspec
import torch

from s1rt.export.backbones.contract import unbound_graphs
from s1rt.export.backbones.encoder.model import Encoder
from s1rt.export.backbones.encoder.saved_model import SavedEncoder, stock_config
from s1rt.export.backbones.reference import Reference
from s1rt.export.checkpoint.graphs import UnboundGraph
from s1rt.export.checkpoint.locate import Location
from s1rt.export.checkpoint.tensors import model_tensors
from s1rt.export.checkpoint.tokenizer import REMEDY, auto_tokenizer, tokenizer_without_specials
from s1rt.export.families.classifier.head import Head, head_of
from s1rt.export.families.contract import CheckpointOptions, ExportableModel
from s1rt.runtime.errors import CheckpointError
from s1rt.runtime.families.classifier.config import CONFIG, HEAD, ClassifierConfig, Task, entailment_of
from s1rt.runtime.tokenizer import TOKENIZER


def read(location: Location, options: CheckpointOptions) -> ExportableModel:
    options.require_none()
    stock = stock_config(location)
    task, labels = _task(location, stock)
    auto = auto_tokenizer(location)
    if not auto.backend_tokenizer.num_special_tokens_to_add(False):
        raise CheckpointError(f"The tokenizer of {location.name} adds no special tokens to a text. {REMEDY}")
    saved = SavedEncoder.open(location, stock, int(auto.model_max_length))
    try:
        head, head_names = head_of(stock, task == "tokens")
    except msgspec.ValidationError as cause:
        raise CheckpointError(f"{location.name} has a head that s1rt cannot run: {cause}.") from cause
    config = ClassifierConfig(
        name=location.label,
        task=task,
        labels=labels,
        max_tokens=saved.config.max_tokens,
        averages=head.averages,
        token_types="token_type_ids" in auto.model_input_names and saved.config.token_types > 1,
        unknown_id=auto.unk_token_id,
    )
    files = {
        CONFIG: config.encode(),
        TOKENIZER: tokenizer_without_specials(location, auto, saved.config.vocab_size),
    }

    encoder = Encoder(saved.config)
    with torch.device("meta"):
        parts = [
            *unbound_graphs(encoder),
            UnboundGraph(HEAD, "head", Head(saved.config, head), "head.".__add__),
        ]
    weights = saved.weights(parts, head_names, model_tensors(location))

    def reference() -> Reference:
        from s1rt.export.families.classifier.reference import ClassifierReference

        return ClassifierReference(saved, task == "tokens")

    return ExportableModel(encoder, tuple(part.bind(weights) for part in parts), {}, files, reference)


def _task(location: Location, stock: Any) -> tuple[Task, tuple[str, ...]]:
    """Tell from the config what the model does, and name its labels."""
    saved_as = str((stock.architectures or ["a bare encoder"])[0])
    if not saved_as.endswith(("ForSequenceClassification", "ForTokenClassification")):
        raise CheckpointError(
            f"{location.name} has no task head that s1rt runs: it was saved as {saved_as}. "
            "Give a model that was fine-tuned for sequence or token classification."
        )
    labels = tuple(str(stock.id2label.get(index, "")) for index in range(stock.num_labels))
    if not labels or not all(labels) or max(Counter(labels).values()) > 1:
        raise CheckpointError(
            f"The id2label of {location.name} is not usable. Give each id from 0 a name of its own."
        )
    if saved_as.endswith("ForTokenClassification"):
        return "tokens", labels
    if stock.problem_type == "multi_label_classification":
        return "multi_label", labels
    if stock.problem_type == "regression" or len(labels) == 1:
        raise CheckpointError(
            f"{location.name} has a regression head, whose output is no probability. Give a classifier. If "
            'it was trained with a sigmoid, set "problem_type": "multi_label_classification" in its config.'
        )
    return "single_label" if entailment_of(labels) is None else "nli", labels
