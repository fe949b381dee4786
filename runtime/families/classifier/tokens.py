"""Tokenises texts for an encoder, finds their words, and puts the model's special tokens around them."""

import unicodedata
from dataclasses import dataclass

import numpy as np
from tokenizers import Encoding, Tokenizer

from s1rt.runtime.families.classifier.config import ClassifierConfig
from s1rt.scoring.arrays import Ints

_LONG_TEXT = 2048
"""Characters from which it pays to release the GIL, as only the tokenizer's batch calls do."""
_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")


@dataclass(frozen=True, eq=False)
class Words:
    ids: Ints
    """All the text's tokens."""
    firsts: Ints
    """Each word's first token."""
    ranges: Ints
    """[words, 2], in code points."""


class Template:
    """The special tokens around one text or a pair, learnt from how the tokenizer treats a sample."""

    def __init__(self, sample: Encoding) -> None:
        owners = sample.sequence_ids
        places = [at for at, owner in enumerate(owners) if owner is None or owner not in owners[:at]]
        self._parts = [(owners[at], np.array(sample.ids[at : at + 1], np.int32)) for at in places]
        self._types = np.array([sample.type_ids[at] for at in places], np.int32)
        self.first = owners.index(0)
        """Where the first text starts."""
        self.size = owners.count(None)

    def ids(self, *texts: Ints) -> Ints:
        return np.concatenate([special if owner is None else texts[owner] for owner, special in self._parts])

    def types(self, *texts: Ints) -> Ints:
        return self._types.repeat([1 if owner is None else len(texts[owner]) for owner, _ in self._parts])


class ClassifierTokenizer:
    def __init__(self, tokenizer: Tokenizer, config: ClassifierConfig) -> None:
        tokenizer.encode_special_tokens = True  # which means that their spelling is ordinary text
        self.tokenizer, self._unknown = tokenizer, config.unknown_id
        self.single, self.pair = Template(tokenizer.encode("a")), Template(tokenizer.encode("a", "a"))
        self._subword_mark = getattr(tokenizer.model, "continuing_subword_prefix", None)

    def ids(self, text: str) -> Ints:
        return np.array(self._encode(text).ids, np.int32)

    def words(self, text: str, at_punctuation: bool) -> Words:
        """Find the words as transformers' pipeline does: by WordPiece's marks, or else at spaces alone.

        There, `at_punctuation` also parts words at line ends, at punctuation, and in scripts with no spaces.
        """
        encoding = self._encode(text)
        ids, offsets = encoding.ids, encoding.offsets
        if self._subword_mark:
            starts = [not token.startswith(self._subword_mark) for token in encoding.tokens]
        else:
            starts = [
                id == self._unknown
                or " " in text[max(start - 1, 0) : start + 1]
                or (at_punctuation and start >= before and _is_edge(text[max(start - 1, 0) : start + 1]))
                or not start
                for id, (start, _), (_, before) in zip(ids, offsets, [(0, 0), *offsets], strict=False)
            ]
        starts[:1] = [True] * bool(ids)
        firsts, places = np.flatnonzero(starts), np.array(offsets, np.int32).reshape(-1, 2)
        lasts = np.append(firsts, len(ids))[1:] - 1
        ranges = np.stack([places[firsts, 0], places[lasts, 1]], axis=1)
        return Words(np.array(ids, np.int32), firsts.astype(np.int32), ranges)

    def _encode(self, text: str) -> Encoding:
        if len(text) < _LONG_TEXT:
            return self.tokenizer.encode(text, add_special_tokens=False)
        encodings: list[Encoding] = self.tokenizer.encode_batch([text], add_special_tokens=False)
        return encodings[0]


def _is_edge(pair: str) -> bool:
    """Tell whether a word may end between two characters. Marks and invisible characters stay in theirs."""
    kinds = [unicodedata.category(character) for character in pair]
    if kinds[-1][0] == "M" or "Cf" in kinds:
        return False
    spaced = not any(unicodedata.name(character, "").startswith(_UNSPACED) for character in pair)
    return not (spaced and all(kind[0] in "LNM" for kind in kinds))
