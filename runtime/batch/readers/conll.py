"""Reads CoNLL: a word and its tag on each line, and an empty line after each text."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from s1rt.runtime.batch.readers.records import Record
from s1rt.runtime.batch.readers.text_file import TextFile
from s1rt.runtime.errors import S1rtError
from s1rt.runtime.files.text import Json


@dataclass(frozen=True)
class Conll:
    """Its columns are `text`, the words with spaces between, and `label`, the spans."""

    file: TextFile

    @property
    def spelling(self) -> str:
        return self.file.encoding

    def records(self) -> Iterator[Record]:
        lines = ((number, line.split()) for number, line in enumerate(self.file.lines(), 1))
        for is_text, group in groupby(lines, lambda line: line[1][:1] not in ([], ["-DOCSTART-"])):
            if is_text:
                yield self._record(list(group))

    def _record(self, lines: list[tuple[int, list[str]]]) -> Record:
        words, spans, start, open_label = [], list[Json](), 0, None
        for number, (word, *tags) in lines:
            place, _, label = "".join(tags[-1:]).partition("-")
            if place != "O" and not (place in tuple("BIESLU") and label):
                raise S1rtError(f"Line {number} of {self.file.path} must end in a tag, such as O or B-PER.")
            if place in "IEL" and label == open_label:
                spans[-1]["end"] = start + len(word)
            elif label:
                spans.append({"start": start, "end": start + len(word), "label": label})
            words.append(word)
            start, open_label = start + len(word) + 1, label if place in "BI" else None
        return Record(lines[0][0], {"text": " ".join(words), "label": spans})
