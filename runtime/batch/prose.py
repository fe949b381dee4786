"""Tells from a table's cells whether the columns that their names suggest are plainly not its text.

A column named `state` may hold "open", and one named `user` may hold "bob". Texts can be as short as that,
so such columns are doubted only beside an unread one that holds sentences.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice
from statistics import fmean

from s1rt.runtime.api.files import ID, folded
from s1rt.runtime.batch.columns import USUAL_NAMES, Columns, listed
from s1rt.runtime.batch.records import SAMPLE, Record
from s1rt.runtime.errors import S1rtError

_SURE_NAMES = frozenset(
    ("text", "image", "message", "body", "comment", "sentence", "prompt", "query", "question")
)
"""Columns with these names seldom hold anything but the text, however short it is."""
_PROSE_NAMES = (USUAL_NAMES - {ID, "user", "source", "state"}) | {"tweet", "post", "summary", "feedback"}
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
"""Thai, Lao, Burmese, Khmer, Japanese and Chinese, in which a word is about two characters."""
_SENTENCE_MARK = re.compile('[?!.\u3002\uff01\uff1f]$|^[{["]')
_FLAG = re.compile(r"[-+]?[\d.,]{1,5}|true|false", re.IGNORECASE)
_STRUCTURE = "{...}"
_LONGEST_CATEGORY = 8
"""Words, as in "Waiting for a reply from the customer"."""
_LOOKED_AT = 400
"""The characters at the start of a cell that decide what it is."""


def require_text(columns: Columns, records: Iterable[Record], others: Sequence[str]) -> None:
    """Refuse guessed columns that hold only labels, if one of the `others` holds sentences."""
    if not others:
        return
    filled = (record for record in records if not record.fault and columns.state(record.values) is not None)
    rows = [
        {folded(name): _start_of(value) for name, value in record.values.items()}
        for record in islice(filled, SAMPLE)
    ]

    def cells(name: str) -> list[str]:
        return [cell for row in rows if (cell := row.get(folded(name)))]

    rivals = [name for name in others if _holds_prose(name, cells(name))]
    chosen = {name: found for name in columns.texts if (found := cells(name))}
    named = [name for name in rivals if _is_named_for_prose(name)]
    variety = max((len(set(cells(name))) for name in named), default=0)
    if rivals and chosen and all(_holds_labels(name, found, variety) for name, found in chosen.items()):
        name, found = next(iter(chosen.items()))
        raise S1rtError(
            f"Cannot tell which column holds the text. By its name it is {name!r}, but that holds values "
            f"such as {found[0][:40]!r}, and there are sentences in {listed(named or rivals)}. "
            "Name the column with --text, or repeat --text for several."
        )


def _start_of(value: object) -> str:
    """Return the start of a cell as text. All that matters about an object or an array is that it is one."""
    if isinstance(value, dict | list):
        return _STRUCTURE
    return "" if value is None else str(value).strip()[:_LOOKED_AT]


def _words(cell: str) -> float:
    spaced, unspaced_characters = _UNSPACED.subn(" ", cell)
    return sum(any(map(str.isalpha, word)) for word in spaced.split()) + unspaced_characters / 2


def _is_named_for_prose(name: str) -> bool:
    return not _PROSE_NAMES.isdisjoint(re.findall("[a-z]+", folded(name)))


def _holds_prose(name: str, cells: Sequence[str]) -> bool:
    if not cells:
        return False
    if _is_named_for_prose(name):
        return fmean(map(_words, cells)) >= 2
    return fmean(0 if cell.istitle() else _words(cell) for cell in cells) >= 3  # not names or addresses


def _holds_labels(name: str, cells: Sequence[str], variety: int) -> bool:
    """Tell whether a column holds flags, numbers, categories or names, as opposed to short texts.

    `variety` is the number of different cells in an unread column that is named for prose, or 0.
    """
    if folded(name) in _SURE_NAMES:
        return len(cells) > 1 and all(map(_FLAG.fullmatch, cells))
    counts = Counter(cells)
    few_values = not _is_named_for_prose(name) and 3 * len(counts) <= min(len(cells), variety)

    def is_label(cell: str) -> bool:
        words = _words(cell)
        if cell == _STRUCTURE:
            return folded(name) == "user" and variety > 0  # an account, as exports of posts give it
        if words > (_LONGEST_CATEGORY if few_values else 3) or _SENTENCE_MARK.search(cell):
            return False
        return words < 2 or counts[cell] > 1 or cell.istitle() or variety > 0

    return fmean(map(is_label, cells)) >= 0.75
