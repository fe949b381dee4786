"""Loads a checkpoint's tokenizer as transformers does, and holds a tokenizer to the model's embeddings."""

import json
import tempfile
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from s1rt.export.checkpoint.locate import Location
from s1rt.runtime.errors import CheckpointError
from s1rt.runtime.files.text import as_utf8
from s1rt.runtime.tokenizer import TOKENIZER, read_tokenizer

REMEDY = "Save the model's own tokenizer beside it, with save_pretrained."

_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt")
_FILES = (
    *_VOCABULARIES,
    *("merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "config.json"),
)


def auto_tokenizer(location: Location) -> Any:
    """Load the tokenizer with `AutoTokenizer`. It is one that the `tokenizers` library runs."""
    from transformers import AutoTokenizer  # takes seconds, and some families do without it

    location.fetch(*_FILES)
    if not any((location.folder / name).exists() for name in _VOCABULARIES):
        raise CheckpointError(f"{location.folder / _VOCABULARIES[0]} is missing. {REMEDY}")
    # transformers reads only plain UTF-8. A copy also keeps it from any code that lies in the checkpoint.
    with tempfile.TemporaryDirectory() as folder:
        for name in _FILES:
            if (path := location.folder / name).exists():
                (Path(folder) / name).write_bytes(as_utf8(path, CheckpointError))
        try:
            tokenizer = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
        except Exception as error:  # tokenizers raises nothing narrower
            reason = first_line(error).replace(folder, location.name)
            raise CheckpointError(
                f"Cannot load the tokenizer of {location.name}: {reason}. {REMEDY}"
            ) from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise CheckpointError(
            f"{location.name} has a {type(tokenizer).__name__}, which only transformers can run. {REMEDY}"
        )
    return tokenizer


def require_embeddings(tokenizer: Tokenizer, vocab_size: int, source: str) -> None:
    """Fail if a token has no embedding, since a GPU would read past the table in silence."""
    highest = max(tokenizer.get_vocab().values(), default=0)
    if highest >= vocab_size:
        raise CheckpointError(
            f"{source} has token id {highest}, but the model has {vocab_size} embeddings. "
            "Take the tokenizer from the same checkpoint."
        )


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200].rstrip(".")


def tokenizer_without_specials(location: Location, auto: Any, vocab_size: int) -> bytes:
    """Make a tokenizer.json in which no text spells a special token.

    The checkpoint's own file is the authority, since transformers 5 rebuilds some normalisers differently.
    A Unigram model finds special tokens among its own pieces, whatever the tokenizer is told. So their
    spellings get a space, which no pre-tokenizer passes on. Their ids stay.
    """
    path = location.folder / TOKENIZER
    tokenizer: Tokenizer = read_tokenizer(path, CheckpointError) if path.exists() else auto.backend_tokenizer
    require_embeddings(tokenizer, vocab_size, f"The tokenizer of {location.name}")
    fields = json.loads(tokenizer.to_str())
    added, model = fields["added_tokens"], fields["model"]
    special = {*auto.all_special_tokens, *(token["content"] for token in added if token["special"])}

    def hidden(piece: str) -> str:
        return f"{piece} " if piece in special else piece

    for token in (token for token in added if token["content"] in special):
        token |= {"content": hidden(token["content"]), "special": True}
    if isinstance(model["vocab"], dict):
        model["vocab"] = {hidden(piece): id for piece, id in model["vocab"].items()}
        model["unk_token"] = hidden(model["unk_token"])
    else:
        model["vocab"] = [(hidden(piece), score) for piece, score in model["vocab"]]
    return json.dumps(fields, ensure_ascii=False).encode()
