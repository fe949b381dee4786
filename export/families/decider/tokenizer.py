"""Takes all that Decider's prompts need from its tokenizer, so that a service needs no transformers.

The publisher loads it with AutoTokenizer, and so must we: the class that tokenizer_config.json names brings
its own rule for splitting words, in place of the one in tokenizer.json, and may add tokens.
"""

from dataclasses import dataclass
from itertools import islice, product
from string import ascii_uppercase
from typing import Any

from s1rt.export.backbones.qwen35.config import BackboneConfig
from s1rt.export.checkpoint.locate import Location
from s1rt.export.checkpoint.tokenizer import REMEDY, auto_tokenizer, first_line, require_embeddings
from s1rt.runtime.api.request import MAX_OPTIONS
from s1rt.runtime.errors import CheckpointError
from s1rt.runtime.families.decider.config import ChatTemplate

_USER_TEXT = "@@s1rt: the user's text@@"


@dataclass(frozen=True)
class Vocabulary:
    tokenizer_file: bytes
    label_ids: tuple[int, ...]
    chat: ChatTemplate | None


def read_vocabulary(location: Location, config: BackboneConfig, is_chat: bool) -> Vocabulary:
    tokenizer = auto_tokenizer(location)
    if tokenizer.split_special_tokens:
        raise CheckpointError(
            f"The tokenizer of {location.name} sets split_special_tokens, which s1rt does not implement. "
            f"{REMEDY}"
        )
    require_embeddings(tokenizer.backend_tokenizer, config.vocab_size, f"The tokenizer of {location.name}")
    return Vocabulary(
        tokenizer.backend_tokenizer.to_str().encode(),
        _label_ids(tokenizer, location),
        _chat_template(tokenizer, location) if is_chat else None,
    )


def _label_ids(tokenizer: Any, location: Location) -> tuple[int, ...]:
    """Find the tokens that name the options: A to Z, and then those of AA, AB, ... that are one token."""
    names = [*ascii_uppercase, *map("".join, product(ascii_uppercase, repeat=2))]
    encoded = (tokenizer.encode(name, add_special_tokens=False) for name in names)
    labels = tuple(islice((ids[0] for ids in encoded if len(ids) == 1), MAX_OPTIONS))
    if len(set(labels)) < MAX_OPTIONS:
        raise CheckpointError(
            f"The tokenizer of {location.name} has {len(set(labels))} tokens of one or two capitals, "
            f"and Decider needs {MAX_OPTIONS} to label its options. {REMEDY}"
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
            f"({first_line(error)}). {REMEDY}"
        ) from error
    left_open = tail.endswith(("<think>", "<think>\n"))  # by a template that has no such switch
    return ChatTemplate(head, f"{tail}</think>\n\n" if left_open else tail)
