"""The model's prompt format. Each piece is tokenised on its own, as in training."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from json.encoder import encode_basestring

import numpy as np
from tokenizers import Tokenizer

from s1rt.runtime.families.vela.request import ROLES, VelaQuestion
from s1rt.runtime.tokenizer import TextEncoder, disable_control_tokens
from s1rt.scoring.arrays import Ints

_SELECT_ONE = "\n\nSelect the single option best supported by the context and instructions.\nDecision:"
_ENDINGS = {
    "choice": _SELECT_ONE,
    "score": _SELECT_ONE,
    "set": "\n\nSelect every option supported by the context and instructions.\nDecision:",
    "span": "\n\nMark every span of the target text that carries one of the labels.\nSpans:",
}
_TAG = re.compile(r"<(?=/?(segment\b|option>|label>))", re.IGNORECASE)
_ABSTAIN = ("[ABS]", "None of the shown options applies.")

# Services ask the same questions of every text, so headings and entries are kept. Texts never are.
_CACHED_PIECES = 4096
_CACHED_CHARACTERS = 1024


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
    def __init__(self, tokenizer: Tokenizer, legacy: bool = False) -> None:
        if not legacy:
            disable_control_tokens(tokenizer)
        self._legacy = legacy
        self.text = TextEncoder(tokenizer)
        encode = self.text.encode
        self._cached = lru_cache(_CACHED_PIECES)(encode)
        self.start = encode("Context:\n")
        self.open = {role: encode(f'<segment role="{role}">\n') for role in ROLES}
        self.close = encode("\n</segment>\n")
        self.repeat = encode("\n\nText:\n")

    def escaped(self, text: str) -> str:
        """Replace the bracket of each tag of the prompt's own by one that looks like it. Offsets stay."""
        return text if self._legacy else _TAG.sub("\u2039", text)

    def prefix(self, parts: Mapping[str, Ints]) -> Ints:
        segments = (piece for role, ids in parts.items() for piece in (self.open[role], ids, self.close))
        return np.concatenate((self.start, *segments))

    def frame_tokens(self, role: str) -> int:
        """Count the tokens of the tags around a part."""
        return len(self.open[role]) + len(self.close)

    def question(
        self, question: VelaQuestion, entries: Mapping[str, str | None], limit: int
    ) -> QuestionTokens | None:
        """Tokenise a question, or return None once its heading and entries pass `limit` tokens."""
        tag, title = ("label", "Labels") if question.task == "span" else ("option", "Options")
        targets = ", ".join(question.targets)
        asked = self.escaped(question.text)
        texts = [f"\n\nTask type: {question.task}\nTarget: {targets}\nQuestion:\n{asked}\n{title}:"]
        for name, description in (*entries.items(), _ABSTAIN) if question.abstain else entries.items():
            described = "null" if description is None else encode_basestring(description)
            entry = self.escaped(f'{{"description":{described},"key":{encode_basestring(name)}}}')
            texts.append(f"\n<{tag}>\n{entry}\n</{tag}>")
        pieces = []
        for text in texts:
            ids = (
                self._cached(text)
                if len(text) <= _CACHED_CHARACTERS
                else self.text.encode_within(text, limit)
            )
            if ids is None or (limit := limit - len(ids)) < 0:
                return None
            pieces.append(ids)
        edges = np.fromiter(accumulate(map(len, pieces)), np.int32, len(pieces))
        return QuestionTokens(np.concatenate(pieces), edges, self._cached(_ENDINGS[question.task]))

    def span_block(self, question: QuestionTokens, role: str, target: Ints) -> tuple[Ints, int]:
        """Build a block that repeats the target after the labels. Also return where that copy starts."""
        before = (question.opening, self.repeat, self.open[role])
        return np.concatenate((*before, target, self.close, question.ending)), sum(map(len, before))
