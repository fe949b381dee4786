"""Chooses the columns of a table that hold the text and the id."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from s1rt.runtime.api.files import EXPECTED, ID, folded
from s1rt.runtime.errors import S1rtError
from s1rt.runtime.files.text import Json

_WHOLE_STATE = ("state", "text", "image")
_TEXTS = (
    *("title", "subject", "message", "body", "content", "comment", "description", "review", "sentence"),
    *("request", "user", "prompt", "query", "question", "input", "answer", "response", "output"),
    *("source", "context", "document"),
)
USUAL_NAMES = frozenset((ID, *_WHOLE_STATE, *_TEXTS))


def listed(names: Iterable[str]) -> str:
    text = ", ".join(repr(name.strip()) for name in names)
    return text if len(text) <= 300 else f"{text[:300]}..."


def require_columns(names: Sequence[str], wanted: Iterable[str]) -> None:
    for name in wanted:
        if folded(name) not in map(folded, names):
            raise S1rtError(f"The input has no column {name!r}. Its columns: {listed(names)}.")


@dataclass(frozen=True)
class Columns:
    id: str
    """The name of the id column, which the input need not have."""
    texts: tuple[str, ...]
    """Spelt as the model sees them."""
    keyed: bool
    """The state is an object by column, rather than the one column's value."""

    @classmethod
    def choose(
        cls,
        names: Sequence[str],
        texts: Sequence[str],
        id: str | None,
        asked: Collection[str],
        labels: Collection[str],
    ) -> "Columns":
        """Choose the columns from the user's `texts` and `id`, or else by their names.

        `asked` are the fields that the questions name. `labels` are not taken for the text.
        """
        require_columns(names, [*texts, id] if id else texts)
        present = [folded(name) for name in names]
        id = id or ID
        if not texts:
            spelling = {folded(name): name for name in asked}
            apart = {folded(id)} | ({EXPECTED, *map(folded, labels)} - spelling.keys())
            others = [name for name in dict.fromkeys(present) if name not in apart]
            usual = (
                [name for name in _WHOLE_STATE if name in others][:1]
                or [name for name in others if name in _TEXTS]
                or others
            )
            texts = [spelling.get(name, name) for name in others if name in usual or name in spelling]
        if not texts:
            raise S1rtError(f"The input has no column of text. Its columns: {listed(names) or 'none'}.")
        for name in (*texts, id):
            if present.count(folded(name)) > 1:
                raise S1rtError(f"The input has more than one column named {name!r}. Rename the others.")
        return cls(id, tuple(texts), len(texts) > 1 or texts[0] == "image" or texts[0] in asked)

    def state(self, values: Json) -> Any:
        """Return a row's state, or None if it has no text."""
        cells = {folded(name): value for name, value in values.items()}
        state = {name: value for name in self.texts if (value := cells.get(folded(name))) is not None}
        if all(isinstance(value, str) and not value.strip() for value in state.values()):
            return None
        return state if self.keyed else state[self.texts[0]]
