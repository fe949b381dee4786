"""Reads JSON Lines and JSON arrays."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from s1rt.runtime.api.files import parse_file_json
from s1rt.runtime.api.json_checks import is_unicode
from s1rt.runtime.batch.readers.records import Record
from s1rt.runtime.batch.readers.text_file import TextFile
from s1rt.runtime.errors import S1rtError
from s1rt.runtime.files.text import Json

MAX_ARRAY_BYTES = 2**28
"""An array is parsed whole, which takes several times its size."""


@dataclass(frozen=True)
class JsonRows:
    file: TextFile
    by_line: bool

    @property
    def spelling(self) -> str:
        return self.file.encoding

    def records(self) -> Iterator[Record]:
        if self.by_line:
            lines = ((number, line.strip()) for number, line in enumerate(self.file.lines(), 1))
            return (record for number, line in lines if line for record in self._of_line(number, line))
        if (path := self.file.path).stat().st_size > MAX_ARRAY_BYTES:
            raise S1rtError(f"{path} is one JSON value of over 256 MiB. Make it JSON Lines: `jq -c '.[]'`.")
        value = parse_file_json("".join(self.file.lines(MAX_ARRAY_BYTES)), path)
        rows: Sequence[object] = value if isinstance(value, list) else _transposed(value) or [value]
        return (_record(number, row) for number, row in enumerate(rows, 1))

    def _of_line(self, number: int, line: str) -> list[Record]:
        if not is_unicode(line):
            return [Record(number, fault=self.file.undecodable)]
        try:
            value = parse_file_json(line, "The line")
        except S1rtError as error:
            return [Record(number, fault=str(error))]
        return [_record(number, row) for row in _transposed(value)] or [_record(number, value, line)]


def _record(line: int, row: object, source: str = "") -> Record:
    if not isinstance(row, dict):
        return Record(line, fault="The row is not a JSON object.")
    if isinstance(row.get("data"), dict) and isinstance(row.get("annotations"), list):
        return _label_studio_task(line, row)
    return Record(line, row, source=source)


def _transposed(value: object) -> list[Json]:
    """Turn what pandas writes by default, each column as an object by row number, into rows."""
    columns = value.values() if isinstance(value, dict) else ()
    if not isinstance(value, dict) or not all(
        isinstance(c, dict) and all(map(str.isdecimal, c)) for c in columns
    ):
        return []
    numbers = dict.fromkeys(number for column in columns for number in column)
    return [{name: column.get(number) for name, column in value.items()} for number in numbers]


def _label_studio_task(line: int, task: Json) -> Record:
    """Give a task the columns of Label Studio's short export: its data, and a list for each control."""
    values = {"id": task.get("id")} | task["data"]
    try:
        done = [each for each in task["annotations"] if not each.get("was_cancelled")]
        labels = []
        for annotation in [each for each in done if each.get("ground_truth")] or done:
            labels.append(own := dict[str, list[object]]())
            for result in (result for result in annotation["result"] if "value" in result):
                own.setdefault(result["from_name"], []).append(result["value"])
    except (AttributeError, KeyError, TypeError):
        return Record(line, values, "The row's annotations are not in Label Studio's form.")
    if any(each != labels[0] for each in labels):
        return Record(
            line, values, "The task's annotations differ. Mark one as ground truth, or delete the rest."
        )
    return Record(line, values | (labels[0] or {"label": []} if labels else {}))
