"""Reads JSON Lines."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from s1rt.runtime.batch.records import SAMPLE, Record
from s1rt.runtime.batch.text_file import MAX_LINE, Line, TextFile
from s1rt.runtime.errors import S1rtError
from s1rt.runtime.requests.files import parse_json
from s1rt.runtime.requests.json_checks import is_unicode, json_fault


@dataclass(frozen=True)
class JsonLines:
    file: TextFile
    names: tuple[str, ...]

    @classmethod
    def open(cls, file: TextFile) -> "JsonLines":
        start = next((line.text.strip() for line in file.lines() if line.text.strip()), "")
        if start in ("{", "[") or start.replace(" ", "").startswith("[{"):
            raise S1rtError(
                f"{file.path} is a JSON array or indented JSON, not JSON Lines. Put one object on each line, "
                "as `jq -c '.[]'` does for an array and `jq -c .` for objects."
            )
        sample = islice(cls(file, ()).records(), SAMPLE)
        return cls(file, tuple(dict.fromkeys(name for record in sample for name in record.values)))

    def records(self) -> Iterator[Record]:
        return (self._record(line) for line in self.file.lines() if line.too_long or line.text.strip())

    def _record(self, line: Line) -> Record:
        if line.too_long:
            return Record(line.number, fault=f"The line has more than {MAX_LINE:,} characters.")
        fault = None if is_unicode(line.text) else self.file.undecodable
        source = line.text.strip()
        try:
            value = parse_json(source, "The line")
        except S1rtError as error:
            return Record(line.number, fault=fault or str(error))
        if not isinstance(value, dict):
            return Record(line.number, fault="The line is not a JSON object.")
        if not fault and (found := json_fault(value)):
            fault = f"The line is not a valid request: {found.message}."
        return Record(line.number, value, fault, source)
