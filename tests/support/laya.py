"""Tiny Layas, which the package itself makes and saves."""

import shutil

from tests.support.encoders import TINY, for_transformers

_MODERN = TINY["modernbert"][3] | {"hidden_size": 128, "num_hidden_layers": 3}
_BUCKETS = {"choice:3-5": 1.76, "choice:11+": 0.1, "noul:2": 1.98, "score:2": "none"}
LAYOUTS = {
    "english": (
        "modernbert",
        "bpe",
        _MODERN,
        {"temperature": [1.6, 1.25, 7], "temperature_by_options": _BUCKETS},
    ),
    "typed-decisions": (
        "modernbert",
        "bpe",
        _MODERN,
        {"head_max_len": 120, "temperature": [1.01, 1.04, 1.06]},
    ),
    # Its config has another CLS than its tokenizer, and its heads are narrower than those on top.
    "multilingual": (
        "modernbert",
        "unigram",
        _MODERN
        | {"hidden_size": 32, "num_hidden_layers": 2, "cls_token_id": 1, "local_rope_theta": 160_000.0},
        {"head_layers": 1, "act_costs": {"escalate": 0.5, "ask": 0.2}},
    ),
    "bert": ("bert", "wordpiece", TINY["bert-nli"][3], {"head_layers": 0}),
}
"""By name: the model type, the kind of tokenizer, the encoder's config, and changes to Laya's own."""


def write_laya(name, folder, **changes):
    import torch
    import transformers
    from laya.common import DecisionModel
    from laya.train import save_checkpoint

    model_type, kind, sizes, own = LAYOUTS[name]
    settings = {"encoder": "a/name", "head_layers": 2, "max_len": 256, "head_max_len": 160}
    settings |= {"act_costs": {"escalate": 0.5}, **own, **changes}
    tokenizer = for_transformers(kind)
    tokenizer.backend_tokenizer.enable_truncation(48)  # as training leaves it
    encoder = transformers.AutoModel.from_config(
        transformers.AutoConfig.for_model(model_type, vocab_size=len(tokenizer), **sizes)
    )
    torch.manual_seed(0)
    model = DecisionModel(encoder, settings["head_layers"], len(settings["act_costs"]) + 1)
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            scales = ("norm" in key.lower() or "scorer.0" in key) and key.endswith("weight")
            parameter.normal_(float(scales), 0.1 if parameter.ndim == 1 else parameter.shape[1] ** -0.5)
        model.act_head[0].weight[:, -4:] *= 20  # so that each feature shows in the probability
    save_checkpoint(model, tokenizer, settings, str(folder))
    return folder


def package_on(checkpoint, copy):
    """Load the package's own model. That may rewrite a file, so it gets a copy."""
    import laya

    return laya.Agent(str(shutil.copytree(checkpoint, copy)), device="cpu")
