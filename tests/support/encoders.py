"""Tiny encoders of each architecture, with random weights, and the trained ones that download."""

import string
from dataclasses import replace

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from s1rt.runtime.families.classifier.config import ClassifierConfig
from s1rt.runtime.families.classifier.planner import ClassifierPlanner
from s1rt.runtime.families.classifier.tokens import ClassifierTokenizer

CONTEXT = 300
"""Over one tile of the CPU's attention, and several chunks of the kernel's."""
TAGS = ("O", "B-PER", "I-PER", "B-LOC", "I-LOC")
NLI = ("contradiction", "entailment", "neutral")
TOPICS = ("billing", "shipping", "INJECTION")

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ENTITIES = "dslim/bert-base-NER"
ZERO_SHOT = "cross-encoder/nli-deberta-v3-small"

_WORDS = "the a and of to in is was that my card This text about Nora Lind parcel late on for".split()  # noqa: SIM905
_CHARACTERS = string.ascii_letters + string.digits + string.punctuation
SPECIAL = ("[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]")
_SIZES = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 48, "num_hidden_layers": 2}
_DEBERTA = _SIZES | {"relative_attention": True, "max_position_embeddings": CONTEXT, "pooler_hidden_size": 32}
_ROBERTA = _SIZES | {"max_position_embeddings": CONTEXT + 2, "type_vocab_size": 1, "pad_token_id": 1}
_IDS = {"pad_token_id": 1, "bos_token_id": 0, "cls_token_id": 0, "eos_token_id": 2, "sep_token_id": 2}

TINY = {
    "bert-tagger": ("bert", "wordpiece", TAGS, _SIZES | {"num_hidden_layers": 4}),
    "bert-nli": ("bert", "wordpiece", ("ENTAILMENT", "not_entailment"), _SIZES),
    "distilbert": (
        "distilbert",
        "wordpiece",
        TOPICS,
        {"dim": 32, "n_heads": 2, "hidden_dim": 48, "n_layers": 2},
    ),
    "roberta-tagger": ("roberta", "bpe", TAGS, _ROBERTA),
    "xlm-roberta": (
        "xlm-roberta",
        "unigram",
        TOPICS,
        _ROBERTA | {"problem_type": "multi_label_classification"},
    ),
    "modernbert": (
        "modernbert",
        "bpe",
        TOPICS,
        _SIZES | _IDS | {"num_hidden_layers": 4, "local_attention": 16, "classifier_pooling": "mean"},
    ),
    "deberta-v3": (
        "deberta-v2",
        "unigram",
        NLI,
        _DEBERTA
        | {"position_buckets": 16, "share_att_key": True, "pos_att_type": ["p2c", "c2p"]}
        | {"position_biased_input": False, "norm_rel_ebd": "layer_norm"},
    ),
    "deberta-v2": (
        "deberta-v2",
        "unigram",
        TAGS,
        _DEBERTA | {"max_relative_positions": 20, "pos_att_type": "c2p", "conv_kernel_size": 3},
    ),
}
"""By name: the model type, the kind of tokenizer, the labels, and the config."""


def write_tiny(name, folder, **changes):
    """Save a checkpoint whose norms and biases all matter, and whose attention is far from even."""
    import torch
    import transformers

    model_type, kind, labels, settings = TINY[name]
    tokenizer = for_transformers(kind)
    tokenizer.save_pretrained(folder)
    fields = {"vocab_size": len(tokenizer), "max_position_embeddings": CONTEXT, **settings, **changes}
    config = transformers.AutoConfig.for_model(model_type, **{**_labelled(labels), **fields})
    torch.manual_seed(0)
    model = _auto(labels).from_config(config)
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            spread = 0.1 if parameter.ndim == 1 else parameter.shape[1] ** -0.5
            parameter.normal_(float("norm" in key.lower() and key.endswith("weight")), spread)
    model.save_pretrained(folder)
    return folder


def planner_of(name, overflow="error", **changes):
    """Make a planner like that of a tiny checkpoint, without writing one."""
    _, kind, labels, _ = TINY[name]
    task = {TAGS: "tokens", TOPICS: "single_label"}.get(labels, "nli")
    config = replace(ClassifierConfig(name, task, labels, CONTEXT, False, True, 3), **changes)
    return ClassifierPlanner(config, ClassifierTokenizer(_tokenizer(kind), config), overflow)


def downloaded(repo):
    """Return the folder of a model from the Hub, or skip the test."""
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(
            repo, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="*/*"
        )
    except Exception as error:
        pytest.skip(f"{repo} did not download: {str(error).splitlines()[0]}")


def with_head(repo, labels, folder):
    """Save the first three layers of a trained backbone, which has no other kinds, with a seeded head."""
    import torch
    import transformers

    source = downloaded(repo)
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(source, **_labelled(labels))
    config.num_hidden_layers = 3
    if hasattr(config, "layer_types"):
        config.layer_types = config.layer_types[:3]
    _auto(labels).from_pretrained(source, config=config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return folder


def _labelled(labels):
    return {"id2label": dict(enumerate(labels)), "label2id": {label: n for n, label in enumerate(labels)}}


def _auto(labels):
    import transformers

    return getattr(transformers, f"AutoModelFor{'Token' if 'O' in labels else 'Sequence'}Classification")


def _tokenizer(kind):
    if kind == "wordpiece":
        pieces = dict.fromkeys([*SPECIAL, *_CHARACTERS, *(f"##{each}" for each in _CHARACTERS), *_WORDS])
        tokenizer = Tokenizer(models.WordPiece({p: n for n, p in enumerate(pieces)}, unk_token="[UNK]"))
        tokenizer.normalizer = normalizers.BertNormalizer(lowercase=False)
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    elif kind == "bpe":
        words = [f"\u0120{word}" for word in _WORDS]
        merges = list(dict.fromkeys((word[:n], word[n]) for word in words for n in range(1, len(word))))
        pieces = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
        tokenizer = Tokenizer(models.BPE({p: n for n, p in enumerate(pieces)}, merges))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
    else:
        pieces = ["\u2581", *_CHARACTERS, *(f"\u2581{word}" for word in _WORDS)]
        tokenizer = Tokenizer(models.Unigram([*((p, 0.0) for p in SPECIAL), *((p, -5.0) for p in pieces)], 3))
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 0), ("[SEP]", 2)]
    )
    return tokenizer


def for_transformers(kind):
    from transformers import PreTrainedTokenizerFast

    roles = dict(
        zip((f"{role}_token" for role in ("cls", "pad", "sep", "unk", "mask")), SPECIAL, strict=True)
    )
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * (kind == "wordpiece")]
    return PreTrainedTokenizerFast(
        tokenizer_object=_tokenizer(kind), model_max_length=CONTEXT, model_input_names=inputs, **roles
    )
