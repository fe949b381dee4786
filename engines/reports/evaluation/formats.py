"""A document as an HTML page, a Markdown summary, JUnit XML and plain text.

CI publishes the summary and the XML, so those quote nothing from the rows.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from rich.cells import cell_len

from s1rt.engines.reports.evaluation.document import INTERVALS, Cell, Document, Quotes, Table
from s1rt.engines.reports.parts import junit
from s1rt.engines.reports.parts.files import write_files
from s1rt.engines.reports.parts.markdown import code, prose, section, summary, table
from s1rt.engines.reports.parts.page import render
from s1rt.engines.reports.parts.text import printable

# GitHub drops a summary of more than 1 MiB.
_MOST_ROWS = 50

_RUNNER_COMMAND = re.compile(r"^:(?=:)|#(?=#\[)")


def write_report(document: Document, folder: Path) -> None:
    """Write every file of a report, into a folder that `clear_folder` made ready."""
    write_files(
        folder,
        page=as_page(document),
        summary=as_markdown(document),
        junit=as_junit(document),
        data=document.data,
    )


def as_page(document: Document) -> str:
    return render("evaluation/page.html.jinja", {}, report=document, intervals=INTERVALS)


def as_markdown(document: Document) -> str:
    quoted = [(each.name, each.quotes) for each in document.sections if each.quotes and each.quotes.examples]
    return summary(
        [
            f"## {document.headline}: {code(document.subject)}",
            prose(document.verdict),
            *map(_markdown_table, document.overview),
            INTERVALS,
            section("Notes on the verdict", [*map(prose, document.notes)]),
            section("Rows to look at, in report.html", [_lines_of(name, each) for name, each in quoted]),
        ]
    )


def _markdown_table(shown: Table) -> str:
    def cell(value: Cell) -> str:
        text = f"**{prose(value.text)}**" if value.tone == "failed" else prose(value.text)
        return f"{text} <sub>{prose(value.aside)}</sub>" if value.aside else text

    more = len(shown.rows) - _MOST_ROWS
    rows = table(shown.header, ([*map(cell, row)] for row in shown.rows[:_MOST_ROWS]))
    return f"### {shown.title}\n\n{rows}" + f"\n\nand {more:,} more, in report.html" * (more > 0)


def _lines_of(question: str, quotes: Quotes) -> str:
    return (
        f"{quotes.title} in {code(question)}: lines {', '.join(str(each.line) for each in quotes.examples)}"
    )


def as_junit(document: Document) -> str:
    """Make a test of each limit."""
    seconds = sum(run.load_seconds + run.seconds for run in document.runs.values())
    root = junit.start(
        seconds, None if document.passed else document.verdict, as_text(document, causes=False)
    )
    suite = junit.add(root, "testsuite", name="limits")
    for limit in document.limits:
        name = f"{limit.name}: {limit.bound} {limit.limit:g}"
        test = junit.add(suite, "testcase", classname=f"s1rt.{document.command}", name=name)
        if not limit.passed:
            value = "undefined" if limit.value is None else f"{limit.value:g}"
            junit.add(test, "failure", message=f"It is {value}.")
    return junit.finish(root)


def as_text(document: Document, causes: bool = True) -> str:
    """Lay out the overview for a terminal, ending with the verdict."""
    blocks = ["\n".join(_text_table(each)) for each in document.overview]
    closing = [
        *(document.causes if causes else ()),
        *document.notes,
        f"{document.headline.upper()}: {document.verdict}",
    ]
    return "\n\n".join([*blocks, "\n".join(map(_one_line, closing))])


def _text_table(shown: Table) -> Iterator[str]:
    rows = [[_one_line(f"{c.text} ({c.aside})" if c.aside else c.text) for c in row] for row in shown.rows]
    widths = [max(map(cell_len, column)) for column in zip(shown.header, *rows, strict=True)]
    yield shown.title
    for row in (shown.header, *rows):
        cells = (text + " " * (width - cell_len(text)) for text, width in zip(row, widths, strict=True))
        yield f"  {'  '.join(cells)}".rstrip()


def _one_line(text: str) -> str:
    """Fold text into one line, which an Actions runner does not take for one of its commands."""
    line = " ".join(printable(text).split())
    return _RUNNER_COMMAND.sub(lambda match: f"\\x{ord(match[0]):x}", line)
