"""Reads a tokenizer.json."""

import re
from pathlib import Path

from tokenizers import Tokenizer

from s1rt.runtime.errors import S1rtError
from s1rt.runtime.files.text import read_text

CONTROL_TOKEN = re.compile(r"(<\|\w+\|>|</?(?:think|tool_call|tool_response)>)")


def read_tokenizer(path: Path, error: type[S1rtError]) -> Tokenizer:
    """Load a tokenizer that neither pads nor truncates, whatever its file says."""
    text = read_text(path, error)
    try:
        tokenizer: Tokenizer = Tokenizer.from_str(text)
    except Exception as cause:  # tokenizers raises nothing narrower
        raise error(f"{path} is not a valid tokenizer: {cause}. Download it again.") from cause
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def disable_control_tokens(tokenizer: Tokenizer) -> None:
    """Make the spelling of special tokens ordinary text, and of Qwen's control tokens that are not marked so.

    Other added tokens stay, since a fine-tune may have been trained to find its own in users' text.
    """
    added = [token for token in tokenizer.get_added_tokens_decoder().values() if not token.special]
    tokenizer.add_special_tokens([token.content for token in added if CONTROL_TOKEN.fullmatch(token.content)])
    tokenizer.encode_special_tokens = True
