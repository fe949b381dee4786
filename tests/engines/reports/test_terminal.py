import pytest
from rich.cells import cell_len

from s1rt.engines.reports.document import Cell, Document, Table
from s1rt.engines.reports.formats import as_text

SCORES = [Cell("team", "choice"), Cell("0.934", "0.909 to 0.953"), Cell("0.800", "0.700 to 0.900")]


def table_lines(*rows):
    table = Table("Answers", ("Question", "Accuracy", "F1"), rows)
    return as_text(Document("", True, "", "", "", 0, "", {}, {}, tables=[table])).splitlines()[3:-2]


@pytest.mark.parametrize(
    ("width", "lines"),
    [
        (
            63,
            [
                "  Question       Accuracy                F1",
                "  team (choice)  0.934 (0.909 to 0.953)  0.800 (0.700 to 0.900)",
            ],
        ),
        (
            62,
            [
                "  Question  Accuracy          F1",
                "  team      0.934             0.800",
                "  (choice)  (0.909 to 0.953)  (0.700 to 0.900)",
            ],
        ),
        (
            45,
            [
                "  Question  Accuracy",
                "  team      0.934",
                "  (choice)  (0.909 to 0.953)",
                "",
                "  Question  F1",
                "  team      0.800",
                "  (choice)  (0.700 to 0.900)",
            ],
        ),
    ],
)
def test_a_table_fits_the_terminal_and_loses_nothing(monkeypatch, width, lines):
    monkeypatch.setenv("COLUMNS", str(width))
    assert table_lines(SCORES) == lines


def test_a_long_name_is_folded_and_starts_no_line_with_a_runners_command(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    lines = table_lines([Cell("\u65e5" * 19 + "::error::a"), *SCORES[1:]])
    assert max(map(cell_len, lines)) <= 80
    assert [line.split()[0] for line in lines] == ["Question", "\u65e5" * 19, r"\x3a:error::a"]
