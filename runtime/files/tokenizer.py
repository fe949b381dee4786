"""Reads a tokenizer.json."""

from pathlib import Path

from tokenizers import Tokenizer

from s1rt.runtime.errors import S1rtError
from s1rt.runtime.files.text import read_text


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
