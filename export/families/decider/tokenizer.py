"""Takes all that Decider's prompts need from its tokenizer, so that a service needs no transformers.

The publisher loads it with AutoTokenizer, and so must we: the class that tokenizer_config.json names brings
its own rule for splitting words, in place of the one in tokenizer.json, and may add tokens.
"""

import tempfile
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from s1rt.export.checkpoint.locate import Location
from s1rt.export.qwen35.config import BackboneConfig
from s1rt.export.qwen35.parts import require_embeddings
from s1rt.runtime.errors import CheckpointError
from s1rt.runtime.families.decider.config import MAX_OPTIONS, ChatTemplate
from s1rt.runtime.files.text import as_utf8

_VOCABULARIES = ("tokenizer.json", "vocab.json")
_FILES = (
    *_VOCABULARIES,
    *("merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "config.json"),
)
_REMEDY = "Save the model's own tokenizer beside it, with save_pretrained."
_USER_TEXT = "@@s1rt: the user's text@@"


@dataclass(frozen=True)
class Vocabulary:
    tokenizer_file: bytes
    label_ids: tuple[int, ...]
    chat: ChatTemplate | None


def read_vocabulary(location: Location, config: BackboneConfig, is_chat: bool) -> Vocabulary:
    tokenizer = _load(location)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise CheckpointError(f"{location.name} has a {type(tokenizer).__name__}, not Qwen's. {_REMEDY}")
    if tokenizer.split_special_tokens:
        raise CheckpointError(
            f"The tokenizer of {location.name} sets split_special_tokens, which s1rt does not implement. "
            f"{_REMEDY}"
        )
    require_embeddings(tokenizer.backend_tokenizer, config, f"The tokenizer of {location.name}")
    return Vocabulary(
        tokenizer.backend_tokenizer.to_str().encode(),
        _label_ids(tokenizer, location),
        _chat_template(tokenizer, location) if is_chat else None,
    )


def _load(location: Location) -> Any:
    from transformers import AutoTokenizer  # takes seconds, and the other families do without it

    location.fetch(*_FILES)
    if not any((location.folder / name).exists() for name in _VOCABULARIES):
        raise CheckpointError(f"{location.folder / _VOCABULARIES[0]} is missing. {_REMEDY}")
    # transformers reads only plain UTF-8. A copy also keeps it from any code that lies in the checkpoint.
    with tempfile.TemporaryDirectory() as folder:
        for name in _FILES:
            if (path := location.folder / name).exists():
                (Path(folder) / name).write_bytes(as_utf8(path, CheckpointError))
        try:
            return AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
        except Exception as error:  # tokenizers raises nothing narrower
            reason = _first_line(error).replace(folder, location.name)
            raise CheckpointError(
                f"Cannot load the tokenizer of {location.name}: {reason}. {_REMEDY}"
            ) from error


def _label_ids(tokenizer: Any, location: Location) -> tuple[int, ...]:
    """Find the tokens that name the options: A to Z, and then those of AA, AB, ... that are one token."""
    names = [*ascii_uppercase, *map("".join, product(ascii_uppercase, repeat=2))]
    encoded = (tokenizer.encode(name, add_special_tokens=False) for name in names)
    labels = tuple(islice((ids[0] for ids in encoded if len(ids) == 1), MAX_OPTIONS))
    if len(set(labels)) < MAX_OPTIONS:
        raise CheckpointError(
            f"The tokenizer of {location.name} has {len(set(labels))} tokens of one or two capitals, "
            f"and Decider needs {MAX_OPTIONS} to label its options. {_REMEDY}"
        )
    return labels


def _chat_template(tokenizer: Any, location: Location) -> ChatTemplate:
    """Render what surrounds one user turn, with thinking switched off."""
    try:
        text = tokenizer.apply_chat_template(
            [{"role": "user", "content": _USER_TEXT}],
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=False,
        )
        head, tail = text.split(_USER_TEXT)
    except Exception as error:  # a template may raise anything
        raise CheckpointError(
            f"{location.name} has the chat layout, but no chat template that holds the user's text once "
            f"({_first_line(error)}). {_REMEDY}"
        ) from error
    left_open = tail.endswith(("<think>", "<think>\n"))  # by a template that has no such switch
    return ChatTemplate(head, f"{tail}</think>\n\n" if left_open else tail)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200].rstrip(".")
