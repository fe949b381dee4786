"""Trains the toy's byte-level BPE tokenizer."""

import json
from collections.abc import Iterable, Iterator

import numpy as np
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from examples.toy.questions import request
from s1rt.runtime.families.vela.budget import ContextBudget
from s1rt.runtime.families.vela.prompt import PromptEncoder
from s1rt.runtime.families.vela.system_one import read_body

END_OF_TEXT = "<|endoftext|>"

_LOWER_CASE_TOKENS = 2800
_ANY_LENGTH = 16384
_WORDS = r" ?\p{L}+| ?\p{N}{1,2}| ?[^\s\p{L}\p{N}]|\s"


def train_tokenizer(texts: Iterable[str]) -> Tokenizer:
    """Train a tokenizer that cuts "refund", "Refund" and "REFUND" at the same places."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    trainer = trainers.BpeTrainer(
        vocab_size=_LOWER_CASE_TOKENS, initial_alphabet=alphabet, show_progress=False
    )
    lower = _tokenizer(models.BPE())
    lower.train_from_iterator((text.lower() for text in texts), trainer)

    merges: dict[tuple[str, str], None] = {}
    for left, right in json.loads(lower.to_str())["model"]["merges"]:
        for case in (bytes.lower, bytes.title, bytes.upper):  # these change ASCII letters only
            token = case((left + right).encode()).decode()
            merges[token[: len(left)], token[len(left) :]] = None
    tokens = dict.fromkeys([*alphabet, *map("".join, merges)])
    tokenizer = _tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, list(merges)))
    pieces = dict.fromkeys(_prompt_pieces(tokenizer))
    tokenizer.add_tokens([AddedToken(piece, normalized=False) for piece in pieces])
    tokenizer.add_special_tokens([END_OF_TEXT])
    return tokenizer


def _tokenizer(model: models.BPE) -> Tokenizer:
    tokenizer = Tokenizer(model)
    # With a space in front, the first word of a text has the same tokens as it has elsewhere.
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Prepend(" ")])
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _prompt_pieces(tokenizer: Tokenizer) -> Iterator[str]:
    """List the fixed pieces of the toy's prompts. As single tokens, they cost little to train on.

    The text on each side of an instruction or description is listed too, for questions in other words.
    """
    prompt = PromptEncoder(tokenizer)
    pieces = [prompt.start, prompt.open["user"], prompt.close, prompt.repeat]
    wordings: list[str] = []
    for question in read_body(request("text"), presets={})[1].questions:
        tokens = ContextBudget(prompt, _ANY_LENGTH).question_tokens(question, question.entries)
        pieces += *np.split(tokens.opening, tokens.edges[:-1]), tokens.ending
        wordings += question.text, *filter(None, question.entries.values())
    for ids in pieces:
        piece = tokenizer.decode(ids.tolist()).removeprefix(" ")
        yield piece
        yield from (side for wording in wordings if wording in piece for side in piece.split(wording))
