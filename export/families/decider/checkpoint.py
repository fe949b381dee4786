"""Reads Decider: a Qwen3.5 text model with a decider_config.json."""

from dataclasses import replace

from s1rt.export.backbones.qwen35.letters import letters_graph
from s1rt.export.backbones.qwen35.lora import OUTPUT_MATRIX
from s1rt.export.backbones.qwen35.parts import Qwen35, backbone_graphs
from s1rt.export.backbones.qwen35.saved_model import LANGUAGE, QwenModel
from s1rt.export.backbones.reference import Reference
from s1rt.export.checkpoint.locate import Location
from s1rt.export.families.contract import CheckpointOptions, ExportableModel
from s1rt.export.families.decider.settings import SETTINGS, read_decider_settings
from s1rt.export.families.decider.tokenizer import read_vocabulary
from s1rt.runtime.errors import CheckpointError
from s1rt.runtime.families.decider.config import CONFIG, MAX_PROMPT_TOKENS, DeciderConfig
from s1rt.runtime.files.text import Json, read_settings
from s1rt.runtime.tokenizer import TOKENIZER

_SOFTCAP = "final_logit_softcapping"


def recognises(location: Location, options: CheckpointOptions) -> bool:
    return location.file(SETTINGS).is_file()


def read(location: Location, options: CheckpointOptions) -> ExportableModel:
    if options.max_pixels is not None or options.modality == "multimodal":
        raise CheckpointError(
            "s1rt does not implement images for Decider. Leave out --max-pixels and --modality."
        )
    qwen = QwenModel.open(location)
    _refuse_softcap(qwen)
    settings = read_decider_settings(location)
    vocabulary = read_vocabulary(location, qwen.config, settings.is_chat)
    config = DeciderConfig(settings.answering, vocabulary.label_ids, vocabulary.chat)
    if options.adapter:
        name = f"{config.settings.name}+{options.adapter.label}"
        config = replace(config, settings=replace(config.settings, name=name))
    backbone = backbone_graphs(qwen.config, LANGUAGE)
    adapter = qwen.check(backbone, options.adapter)

    weights = qwen.weights(backbone, adapter)
    head = letters_graph(weights[OUTPUT_MATRIX], config.label_ids)
    graphs = (*(part.bind(weights) for part in backbone), head)
    files = {TOKENIZER: vocabulary.tokenizer_file, CONFIG: config.encode()}

    def reference() -> Reference:
        from s1rt.export.backbones.qwen35.reference import LetterReference

        return LetterReference(qwen, weights, adapter, config.label_ids)

    return ExportableModel(Qwen35(qwen.config, MAX_PROMPT_TOKENS), graphs, {}, files, reference)


def _refuse_softcap(qwen: QwenModel) -> None:
    """The publisher's package would cap the logits of any model that has this setting of Gemma's."""
    path = qwen.location.folder / "config.json"
    if qwen.text_fields.get(_SOFTCAP) or read_settings(path, Json).get(_SOFTCAP):
        raise CheckpointError(
            f"{path} sets {_SOFTCAP}, which s1rt does not implement. Give a model without it."
        )
