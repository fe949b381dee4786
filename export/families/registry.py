"""Decides which family a checkpoint belongs to, and so how it is read and prompted."""

from collections.abc import Callable
from dataclasses import dataclass

from s1rt.export.backbones.encoder.saved_model import NAMES
from s1rt.export.checkpoint.locate import Location
from s1rt.export.families.classifier import checkpoint as classifier
from s1rt.export.families.contract import CheckpointOptions, ExportableModel
from s1rt.export.families.cua import checkpoint as cua
from s1rt.export.families.decider import checkpoint as decider
from s1rt.export.families.laya import checkpoint as laya
from s1rt.export.families.vela import checkpoint as vela
from s1rt.runtime.errors import CheckpointError


@dataclass(frozen=True)
class Reader:
    family: str
    model_types: tuple[str, ...]
    """Those in config.json that it can read. Several families may share one."""
    read: Callable[[Location, CheckpointOptions], ExportableModel]
    recognises: Callable[[Location, CheckpointOptions], bool] = lambda location, options: True
    """Whether the files themselves show that a checkpoint of a shared type is of this family."""


VELA = Reader("vela", ("vela2-decoder",), vela.read)
CUA = Reader("cua-s1", ("qwen3_5", "qwen3_5_text"), cua.read, cua.recognises)
DECIDER = Reader("decider", ("qwen3_5", "qwen3_5_text"), decider.read, decider.recognises)
CLASSIFIER = Reader("classifier", tuple(NAMES), classifier.read)
LAYA = Reader("laya", ("laya",), laya.read)
READERS = (VELA, CUA, DECIDER, CLASSIFIER, LAYA)


def choose_reader(
    location: Location, model_type: str, options: CheckpointOptions, family: str | None
) -> Reader:
    """Take the family that the user states, or else the one that recognises the checkpoint."""
    if family is not None and family not in (known := [reader.family for reader in READERS]):
        raise CheckpointError(f"There is no family {family!r}. Give one of {', '.join(known)}.")
    able = {reader.family: reader for reader in READERS if model_type in reader.model_types}
    if not able:
        supported = ", ".join(dict.fromkeys(name for reader in READERS for name in reader.model_types))
        raise CheckpointError(
            f"{location.name} has the model type {model_type!r}. "
            f"s1rt compiles dense Qwen3.5 decoders and BERT-like encoders ({supported}), "
            "and no Gemma or mixture-of-experts model."
        )
    choices = " or ".join(f"--family {name}" for name in able)
    if family is not None:
        if family not in able:
            raise CheckpointError(
                f"{location.name} has the model type {model_type!r}, which no {family} model has. "
                f"Give {choices}."
            )
        return able[family]
    for reader in able.values():
        if reader.recognises(location, options):
            return reader
    if options.adapter:
        raise CheckpointError(
            f"{options.adapter.name} is not a published adapter, and nothing says which prompt it was "
            f"trained on. Give {choices}."
        )
    raise CheckpointError(
        f"Nothing in {location.name} says which prompt it was trained on. Give {choices} if it is "
        "fine-tuned or has its adapter merged in, or --adapter if it is a base model."
    )
