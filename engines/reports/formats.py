"""A document as an HTML page, a Markdown summary, JUnit XML and plain text.

In each, users' text stays text.
"""

import re
import shutil
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from rich.cells import cell_len, chop_cells, set_cell_size

from s1rt.engines.reports.document import FORMAT, PAGE, Cell, Document, Table
from s1rt.engines.reports.text import counted, duration, excerpt, printable, split_commands
from s1rt.evaluate.results import number

# GitHub drops a summary of more than 1 MiB.
_MOST_ROWS, _MOST_ITEMS, _MOST_CHARACTERS = 50, 10, 500

_MARKUP = re.compile(r"[\\`*_\[\]<>|~&$#]|:(?=\S)|(?<=www)\.|^[-+]|(?<=\d)[.)](?= |$)", re.IGNORECASE)
_RUNNER_COMMAND = re.compile(r"^:(?=:)|#(?=#\[)")

_JUNIT_WIDTH = 200
_GAP = "  "
_Column = Sequence[Sequence[str]]
"""The lines of each cell."""


def as_page(document: Document) -> str:
    """Render one page that needs no script and no other file."""
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(
        {each.__name__: each for each in (counted, duration, excerpt, number, split_commands)}
    )
    template = templates.get_template(f"{document.template}.html.jinja")
    return printable(template.render(format=FORMAT, report=document, **document.details))


def as_markdown(document: Document) -> str:
    lists = {"Notes on the verdict": document.notes, **document.lists}
    blocks = [
        f'<!-- "{FORMAT}" -->',
        f"## {document.headline}: {_prose(document.subject)}",
        _prose(document.verdict),
        document.readable_date,
        *map(_prose, document.remarks),
        *map(_markdown_table, document.tables),
        *(_markdown_list(title, items) for title, items in lists.items() if items),
    ]
    return "\n\n".join(blocks) + "\n"


def _markdown_table(table: Table) -> str:
    def cell(value: Cell) -> str:
        text = f"**{_prose(value.text)}**" if value.tone == "failed" else _prose(value.text)
        return f"{text} <sub>{_prose(value.aside)}</sub>" if value.aside else text

    rows = (table.header, ["---"] * len(table.header), *(map(cell, row) for row in table.rows[:_MOST_ROWS]))
    lines, more = "\n".join(f"| {' | '.join(row)} |" for row in rows), len(table.rows) - _MOST_ROWS
    return f"### {table.title}\n\n{lines}" + f"\n\nand {more:,} more, in {PAGE}" * (more > 0)


def _markdown_list(title: str, items: Sequence[str]) -> str:
    lines, more = [f"- {_prose(item)}" for item in items[:_MOST_ITEMS]], len(items) - _MOST_ITEMS
    return "\n".join([f"### {title}", "", *lines]) + f"\n- and {more:,} more, in {PAGE}" * (more > 0)


def _prose(text: str) -> str:
    """Escape a sentence for Markdown. Only our own commands in it become code."""
    line = " ".join(printable(text).split())
    parts = split_commands(line if len(line) <= _MOST_CHARACTERS else line[:_MOST_CHARACTERS] + "…")
    # No backslash keeps GitHub from linking an address or a user's name, but a comment inside it does.
    return "".join(
        f"`{part}`" if index % 2 else _MARKUP.sub(r"\\\g<0>", part).replace("@", "@<!---->")
        for index, part in enumerate(parts)
    )


def as_junit(document: Document) -> str:
    """The verdict is a test too, since a CI takes a file with no failed test for a pass."""
    root = Element("testsuites", name=FORMAT, timestamp=document.date, time=f"{document.seconds:.3f}")
    verdict = _add(_add(root, "testsuite", name="verdict"), "testcase", classname="s1rt", name="verdict")
    if not document.passed:
        _add(verdict, "failure", message=" ".join([document.verdict, *document.remarks]))
    _add(verdict, "system-out", as_text(document, private=False, width=_JUNIT_WIDTH))
    suites = {
        name: _add(root, "testsuite", name=name) for name in dict.fromkeys(t.suite for t in document.tests)
    }
    for test in document.tests:
        case = _add(suites[test.suite], "testcase", classname=test.classname, name=test.name)
        if test.skipped is not None:
            _add(case, "skipped", message=test.skipped)
        elif test.failure is not None:
            _add(case, "failure", test.output, message=test.failure)
        elif test.output:
            _add(case, "system-out", test.output)
    for element in (root, *root):
        for attribute, tag in (("tests", "testcase"), ("failures", "failure"), ("skipped", "skipped")):
            element.set(attribute, str(len(element.findall(f".//{tag}"))))
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def _add(parent: Element, tag: str, text: str = "", **attributes: str) -> Element:
    element = SubElement(parent, tag, {name: printable(value) for name, value in attributes.items()})
    element.text = printable(text)
    return element


def as_text(document: Document, private: bool = True, width: int | None = None) -> str:
    """Lay out the tables and notes, ending with the verdict. Tables fit `width`, or else the terminal."""
    width = width or shutil.get_terminal_size().columns
    heading = _one_line(f"{document.subject}, {document.readable_date}")
    tables = (f"{each.title}\n{_text_table(each, width)}" for each in document.tables)
    notes = [*document.remarks, *(document.private if private else ()), *document.notes]
    closing = map(_one_line, [*notes, f"{document.headline.upper()}: {document.verdict}"])
    return "\n\n".join([heading, *tables, "\n".join(closing)])


def _text_table(table: Table, width: int) -> str:
    """Fit a table to a width: give a cell two lines if need be, and then continue its columns below."""
    rows = [[Cell(name) for name in table.header], *table.rows]
    columns = [[_cell_lines(cell) for cell in column] for column in zip(*rows, strict=True)]
    if sum(map(_column_width, columns)) > width:
        most = max(width // 2 - len(_GAP), 8)
        columns = [[_cell_lines(cell, most) for cell in column] for column in zip(*rows, strict=True)]
    first, *others = columns
    parts = [[first]]
    for column in others:
        if len(parts[-1]) > 1 and sum(map(_column_width, (*parts[-1], column))) > width:
            parts.append([first])
        parts[-1].append(column)
    return "\n\n".join("\n".join(_aligned(part)) for part in parts)


def _cell_lines(cell: Cell, most: int | None = None) -> list[str]:
    """Write a cell on one line or, with its aside below it, on lines of at most `most` columns."""
    texts = [cell.text, f"({cell.aside})"] if cell.aside else [cell.text]
    if most is None:
        return [_one_line(" ".join(texts))]
    return [_one_line(line) for text in texts for line in chop_cells(_one_line(text), most)] or [""]


def _column_width(column: _Column) -> int:
    return max(cell_len(_GAP + line) for cell in column for line in cell)


def _aligned(columns: Sequence[_Column]) -> Iterator[str]:
    widths = list(map(_column_width, columns))
    for row in zip(*columns, strict=True):
        for line in zip_longest(*row, fillvalue=""):
            cells = (set_cell_size(_GAP + text, width) for text, width in zip(line, widths, strict=True))
            yield "".join(cells).rstrip()


def _one_line(text: str) -> str:
    """Fold text into one line, which an Actions runner does not take for one of its commands."""
    line = " ".join(printable(text).split())
    return _RUNNER_COMMAND.sub(lambda match: f"\\x{ord(match[0]):x}", line)
