"""Encodes prompts with the checkpoint's tokenizer. Text that several prompts share is encoded once."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

import msgspec
import numpy as np
from tokenizers import AddedToken, Tokenizer

from s1rt.runtime.errors import BundleError
from s1rt.runtime.files.text import read_settings
from s1rt.runtime.files.tokenizer import CONTROL_TOKEN, disable_control_tokens, read_tokenizer
from s1rt.runtime.requests.tokens import TextEncoder
from s1rt.scoring.arrays import Ints

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")

_QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN_STEPS: tuple[dict[str, object], ...] = (
    {"type": "NFC"},
    {"type": "Split", "pattern": {"Regex": _QWEN_PATTERN}, "behavior": "Isolated", "invert": False},
    {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
)


@dataclass(frozen=True)
class _Added:
    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False
    special: bool = False


@dataclass(frozen=True)
class _Settings:
    added_tokens_decoder: dict[int, _Added] = field(default_factory=dict)


class _Control(str):
    """A control token that the prompt itself has. The same spelling in users' text is not one."""


def template(text: str) -> list[str]:
    """Split a piece of the prompt's own wording at its control tokens."""
    return [_Control(part) if n % 2 else part for n, part in enumerate(CONTROL_TOKEN.split(text)) if part]


class PromptTokenizer:
    def __init__(self, folder: Path, legacy: bool = False) -> None:
        self._path, settings = (folder / name for name in TOKENIZER_FILES)
        self._tokenizer = read_tokenizer(self._path, BundleError)
        for id, token in sorted(read_settings(settings, _Settings, BundleError).added_tokens_decoder.items()):
            self._tokenizer.add_tokens([AddedToken(**msgspec.to_builtins(token))])
            if (given := self.id_of(token.content)) != id:
                raise BundleError(
                    f"{settings} gives {token.content} the id {id}, but {self._path.name} makes it {given}. "
                    "Take both files from the same checkpoint."
                )
        self._shortcuts = _is_qwen_pipeline(self._tokenizer)
        self._encoder = TextEncoder(self._tokenizer)
        self._added = {token.content for token in self._tokenizer.get_added_tokens_decoder().values()}
        if not legacy:
            disable_control_tokens(self._tokenizer)

    def id_of(self, token: str) -> int:
        id: int | None = self._tokenizer.token_to_id(token)
        if id is None:
            raise BundleError(f"{self._path} has no token {token}, so it is not a Cua-S1 base's tokenizer.")
        return id

    def encode(self, prompts: Iterable[Sequence[str]], limit: int) -> Iterator[Ints | None]:
        """Yield the ids of each prompt, given as parts; None for a prompt of more than `limit` tokens.

        Parts must meet where a letter follows a line feed or an added token. No token of Qwen's spans such a
        place, so a part that several prompts have is encoded once. Other tokenizers get
        all the text between control tokens at once.
        """
        known: dict[str, Ints | None] = {}
        for prompt in prompts:
            pieces: list[Ints | None] = []
            for control, parts in groupby(
                prompt, lambda part: isinstance(part, _Control) and part in self._added
            ):
                for part in parts if control or self._shortcuts else ["".join(parts)]:
                    if not control and part not in known:
                        known[part] = self._encoder.encode_within(part, limit)
                    pieces.append(np.array([self.id_of(part)], np.int32) if control else known[part])
            fitting = [ids for ids in pieces if ids is not None]
            fits = len(fitting) == len(pieces) and sum(map(len, fitting)) <= limit
            yield np.concatenate(fitting) if fits else None


def _is_qwen_pipeline(tokenizer: Tokenizer) -> bool:
    if tokenizer.normalizer is None or tokenizer.pre_tokenizer is None:
        return False
    steps = [
        msgspec.json.decode(tokenizer.normalizer.__getstate__()),
        *msgspec.json.decode(tokenizer.pre_tokenizer.__getstate__()).get("pretokenizers", []),
    ]
    return (
        len(steps) == len(_QWEN_STEPS)
        and all(wanted.items() <= step.items() for wanted, step in zip(_QWEN_STEPS, steps, strict=True))
        and not any(
            token.lstrip or token.rstrip or token.single_word or "\n" in token.content
            for token in tokenizer.get_added_tokens_decoder().values()
        )
    )
