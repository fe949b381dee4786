"""Tokenises the parts of a request, and finds the words of those that span questions read."""

from dataclasses import dataclass

from s1rt.runtime.api.refusals import too_long
from s1rt.runtime.families.vela.answers import Words
from s1rt.runtime.families.vela.prompt import PromptEncoder
from s1rt.runtime.families.vela.request import VelaRequest, too_many_tokens
from s1rt.runtime.tokenizer import MAX_UNBROKEN_BYTES, UnbrokenTextError
from s1rt.scoring.arrays import Ints
from s1rt.scoring.vela.windows import WINDOW_ABOVE
from s1rt.scoring.vela.words import align_words, split_words, units_of


@dataclass(frozen=True, eq=False)
class Part:
    ids: Ints
    words: Words | None = None
    """None unless a span question reads it."""

    @property
    def count(self) -> int:
        return len(self.ids)


@dataclass(frozen=True)
class PartEncoder:
    request: VelaRequest
    prompt: PromptEncoder
    max_tokens: int
    """The limit on the tokens that the request computes."""

    def parts(self) -> dict[str, Part]:
        """Tokenise the request's parts, by role."""
        return {role: self._part(role, text) for role, text in self.request.parts.items()}

    def own_part(self) -> Part | None:
        """Tokenise the text that some span questions read in place of the parts, if there is one."""
        texts = [q.reading.own_text for q in self.request.questions if q.reading.own_text is not None]
        return self._span_target(texts[0], len(texts)) if texts else None

    def _part(self, role: str, text: str) -> Part:
        asking = [q for q in self.request.questions if role in q.targets and q.reading.own_text is None]
        if spans := sum(question.task == "span" for question in asking):
            return self._span_target(text, spans)
        text = self.prompt.escaped(text)
        # Only a text that may be cut is counted to its end, however long it is.
        if any(q.may_cut for q in self.request.questions) and not any(q.window for q in asking):
            return Part(self.prompt.text.encode(text))
        if (ids := self.prompt.text.encode_within(text, self.max_tokens)) is None:
            raise too_many_tokens(self.max_tokens)
        return Part(ids)

    def _span_target(self, text: str, questions: int) -> Part:
        # The target is computed once in a prefix, and once more in the block of each question.
        limit = max(self.max_tokens // (1 + questions), WINDOW_ABOVE)
        try:
            encoded = self.prompt.text.encode_with_ranges(self.prompt.escaped(text), limit)
        except UnbrokenTextError:
            message = (
                f"a span question's text may run for {MAX_UNBROKEN_BYTES:,} bytes without a word that ends "
                "in a space or punctuation; send it in pieces"
            )
            raise too_long((self.request.parts_key,), message) from None
        if encoded is None:
            raise too_many_tokens(self.max_tokens)
        ids, token_ranges = encoded
        ranges, firsts = align_words(split_words(text), token_ranges)
        return Part(ids, Words(text, ranges, firsts, units_of(text, ranges)))
