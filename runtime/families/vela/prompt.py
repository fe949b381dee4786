"""The model's prompt format. Each piece is tokenised on its own, as in training."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from json.encoder import encode_basestring

import numpy as np
from tokenizers import Tokenizer

from s1rt.runtime.families.vela.request import ROLES, Question
from s1rt.scoring.arrays import Ints
from s1rt.scoring.vela.words import as_ranges

_SELECT_ONE = "\n\nSelect the single option best supported by the context and instructions.\nDecision:"
_ENDINGS = {
    "choice": _SELECT_ONE,
    "score": _SELECT_ONE,
    "set": "\n\nSelect every option supported by the context and instructions.\nDecision:",
    "span": "\n\nMark every span of the target text that carries one of the labels.\nSpans:",
}
_ABSTAIN = ("[ABS]", "None of the shown options applies.")

# Services ask the same questions of every text, so headings and entries are kept. Texts never are.
_CACHED_PIECES = 4096
_CACHED_CHARACTERS = 1024

SLICE_CHARACTERS = 2**18
"""The tokenizer needs hundreds of bytes per token, so longer texts reach it in slices."""
_WORD_END = re.compile(r"(?<=\w) ")


@dataclass(frozen=True, eq=False)
class QuestionTokens:
    opening: Ints
    """The heading and the entries."""
    edges: Ints
    """[entries + 1]: where each entry starts in `opening`, and where the last one ends."""
    ending: Ints

    @property
    def entries(self) -> int:
        return len(self.edges) - 1

    def __len__(self) -> int:
        return len(self.opening) + len(self.ending)


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._cached = lru_cache(_CACHED_PIECES)(self.encode)
        self.start = self.encode("Context:\n")
        self.open = {role: self.encode(f'<segment role="{role}">\n') for role in ROLES}
        self.close = self.encode("\n</segment>\n")
        self.repeat = self.encode("\n\nText:\n")

    def encode(self, text: str) -> Ints:
        return np.concatenate([self._encode_slice(piece) for piece in _slices(text)])

    def exceeds(self, text: str, tokens: int) -> bool:
        """Tell whether the text has more than so many tokens, reading no further than needed."""
        return any(total > tokens for total in accumulate(map(len, map(self._encode_slice, _slices(text)))))

    def encode_with_ranges(self, text: str) -> tuple[Ints, Ints]:
        """Return the ids, and the [tokens, 2] ranges of `text` that they stand for."""
        (encoding,) = self._tokenizer.encode_batch([text], add_special_tokens=False)
        return np.array(encoding.ids, np.int32), as_ranges(encoding.offsets)

    def prefix(self, parts: Mapping[str, Ints]) -> Ints:
        segments = (piece for role, ids in parts.items() for piece in (self.open[role], ids, self.close))
        return np.concatenate((self.start, *segments))

    def frame_tokens(self, role: str) -> int:
        """Count the tokens of the tags around a part."""
        return len(self.open[role]) + len(self.close)

    def question(self, question: Question, entries: Mapping[str, str | None]) -> QuestionTokens:
        tag, title = ("label", "Labels") if question.task == "span" else ("option", "Options")
        targets = ", ".join(question.targets)
        texts = [f"\n\nTask type: {question.task}\nTarget: {targets}\nQuestion:\n{question.text}\n{title}:"]
        for name, description in (*entries.items(), _ABSTAIN) if question.abstain else entries.items():
            described = "null" if description is None else encode_basestring(description)
            texts.append(
                f'\n<{tag}>\n{{"description":{described},"key":{encode_basestring(name)}}}\n</{tag}>'
            )
        pieces = [
            self._cached(text) if len(text) <= _CACHED_CHARACTERS else self.encode(text) for text in texts
        ]
        edges = np.fromiter(accumulate(map(len, pieces)), np.int32, len(pieces))
        return QuestionTokens(np.concatenate(pieces), edges, self._cached(_ENDINGS[question.task]))

    def span_block(self, question: QuestionTokens, role: str, target: Ints) -> tuple[Ints, int]:
        """Build a block that repeats the target after the labels. Also return where that copy starts."""
        before = (question.opening, self.repeat, self.open[role])
        return np.concatenate((*before, target, self.close, question.ending)), sum(map(len, before))

    def _encode_slice(self, text: str) -> Ints:
        # The batch calls release the GIL, and the fast one skips the offsets.
        (encoding,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)
        return np.array(encoding.ids, np.int32)


def _slices(text: str) -> Iterator[str]:
    """Cut a long text before a space that follows a word, where Qwen's tokenizer always starts a token.

    Text without one is cut anywhere. That is far past the context length, so it can change only the count
    of lost tokens.
    """
    start = 0
    while (end := start + SLICE_CHARACTERS) < len(text):
        if boundary := _WORD_END.search(text, end, end + SLICE_CHARACTERS // 4):
            end = boundary.start()
        yield text[start:end]
        start = end
    yield text[start:]
