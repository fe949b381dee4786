import csv
import datetime
import gzip
import io
import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

from s1rt import S1rtError
from s1rt.runtime.api.types import as_text, unmarked
from s1rt.runtime.batch.readers import text_file
from s1rt.runtime.batch.rows import InputRows
from tests.support.batches import QUESTIONS

CLEAN = 'id,text\n007,"Café; closed, again"\n008,"Two\n""lines"""\n'
CYRILLIC = b"text\n" + "Жизнь".encode("cp1251")
EXPECTED = [(1, '"007"', "Café; closed, again"), (2, '"008"', 'Two\n"lines"')]


def state_of(row):
    return unmarked(row.request["state"])


@pytest.fixture
def read(tmp_path, caplog, monkeypatch):
    """Each row's number, id, and state or fault."""
    monkeypatch.setattr("logging.Logger.callHandlers", lambda _, record: caplog.handler.handle(record))

    def read(content, name="in.csv", questions=QUESTIONS, **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return [
            (row.number, row.id, row.request if isinstance(row.request, str) else state_of(row))
            for row in InputRows.open(path, questions, **options)
        ]

    return read


def delimited(delimiter):
    return CLEAN.replace("id,", f"id{delimiter}").replace(',"', f'{delimiter}"')


SAVED = {
    "clean": CLEAN,
    "semicolons": delimited(";"),
    "tabs": delimited("\t"),
    "pipes": delimited("|"),
    "spaces after commas": delimited(", "),
    "declared": "sep=:\n" + delimited(":"),
    "bom": CLEAN.encode("utf-8-sig"),
    "unicode text": delimited("\t").replace("\n0", "\r\n0").encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "windows-1252": CLEAN.encode("cp1252"),
    "crlf": CLEAN.replace("\n0", "\r\n0"),
    "cr": CLEAN.replace("\n0", "\r0"),
    "no last line end": CLEAN[:-1],
    "title": "Tickets, March, by text\nSource;Helpdesk\n;\n" + delimited(";"),
    "empty rows": "\n,\n" + CLEAN.replace("\n008", '\n\n , \n"",""\n008') + ",\n\n",
    "empty columns": ',id,text,,\n,007,"Café; closed, again",,\n,008,"Two\n""lines""",,,\n',
    "padded header": CLEAN.replace("id,text", ' ID ,"Text\u00a0"'),
    "wrapped header": CLEAN.replace("id,", '"Opened\non",id,').replace("\n00", "\ntoday,00"),
    "joined in another order": 'id,text\n007,"Café; closed, again"\nText,ID\n"Two\n""lines""",008\n',
    "in a Markdown fence": f"```csv\n{CLEAN}```\n",
    "joined files": CLEAN.replace("\n008", "\n\ufeffid,text\n008"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(read, name):
    assert read(SAVED[name]) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_lines_read_as_the_same_table(read, encoding):
    lines = [json.dumps({"ID": json.loads(id), "Text": text}, ensure_ascii=False) for _, id, text in EXPECTED]
    assert read("\r\n \r\n".join(lines).encode(encoding), "in.txt") == EXPECTED


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.text('a é,;\t"\r\n|', min_size=1).filter(str.strip), min_size=1), st.sampled_from(",;\t"))
def test_whatever_a_csv_writer_writes_comes_back(tmp_path_factory, texts, delimiter):
    content = io.StringIO()
    csv.writer(content, delimiter=delimiter).writerows([("id", "text"), *enumerate(texts)])
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(content.getvalue().encode())
    assert [state_of(row) for row in InputRows.open(path, QUESTIONS, encoding="utf-8")] == texts


@pytest.mark.parametrize(
    ("content", "options", "id", "state"),
    [
        ("id,label,text\n1,spam,Hi\n", {}, '"1"', "Hi"),
        ("id;text\n1;Hi, text, you\n", {}, '"1"', "Hi, text, you"),
        ("id,state,text\n1,CA,Hi\n", {}, '"1"', "Hi"),
        ("id,Team,comment\n1,billing,Hi\n", {}, '"1"', "Hi"),
        (",comment\n0,Hi\n", {}, "null", "Hi"),
        ('comment\n"Hi, you"\n', {}, "null", "Hi, you"),
        (
            "id,Comment,comment\n1,Hi,Bye\n",
            {"texts": ["Comment"]},
            '"1"',
            {"Comment": "Hi", "comment (2)": "Bye"},
        ),
        (
            '{"n": {"id": 1.10}, "Ticket": {"body": "Hi"}}',
            {"texts": ["ticket.body"], "id": "n.id"},
            "1.10",
            "Hi",
        ),
        ('{"id": 1, "text": "Hi", "score": NaN}', {"carried": ["score"]}, "1", "Hi"),
        ('{"state": ["Hi", "Ho"]}', {}, "null", ["Hi", "Ho"]),
        ('id\ttext\n1\t"Broken" is what it says.\n', {}, '"1"', '"Broken" is what it says.'),
        (
            "id,date,Request,ANSWER\n1,today,Hi,Bye\n",
            {"legacy": True},
            '"1"',
            {"request": "Hi", "answer": "Bye"},
        ),
        ('id,text\r\n1,"Hi\r\nHo"\r\n', {"legacy": True}, '"1"', "Hi\nHo"),
        ("id,Wortlaut\n1,Hi\n", {}, '"1"', "Hi"),
        ("id,image\n1,data:x\n", {}, '"1"', {"image": "data:x"}),
        ("Notes\ntext\nHi, you; all\n", {}, "null", "Hi, you; all"),
        ("Source;Helpdesk;March\nid;text;day\n1;Hi;2\n", {}, '"1"', "Hi"),
        ("Team;Helpdesk\nid;Wortlaut;label\n1;Hi;2\n", {}, '"1"', "Hi"),
        ("Nr;Wortlaut;text\n01;Hi;no\n", {"texts": ["wortlaut"], "id": "nr"}, '"01"', "Hi"),
        (
            "id,text,note\n1,Hi,Bye\n",
            {"questions": {"q": {"over": "Note"}}},
            '"1"',
            {"text": "Hi", "Note": "Bye"},
        ),
        (CYRILLIC, {"encoding": "cp1251"}, "null", "Жизнь"),
    ],
)
def test_columns_are_chosen_by_name(read, content, options, id, state):
    assert read(content, **options) == [(1, id, state)]


@pytest.mark.parametrize(
    ("header", "values", "options"),
    [
        ("text,kind,channel", "question,message", {}),
        ("text,kind,channel", "text,message", {"texts": ["text"]}),
        ("content,role,kind", "user,question", {"texts": ["content"]}),
    ],
)
def test_a_row_whose_values_read_like_column_names_is_not_the_header(read, header, values, options):
    rows = read(f"{header}\nOne,a,b\nTwo,{values}\nThree,a,b\n", **options)
    assert [state for _, _, state in rows] == ["One", "Two", "Three"]


@pytest.mark.parametrize("questions", [None, QUESTIONS])
def test_labels_go_with_a_row_and_are_no_part_of_its_request(tmp_path, questions):
    own = {"wording": "Hi"} if questions else {"state": "Hi", "questions": QUESTIONS}
    line = {"id": 1, **own, "Answer": "billing", "expected": {"team": "billing"}}
    (path := tmp_path / "in.jsonl").write_text("\n" + json.dumps(line))
    [row] = InputRows.open(path, questions, labels=["answer", "absent"])
    assert (row.line, row.expected, row.cells) == (2, {"team": "billing"}, {"answer": "billing"})
    assert row.request == {"state": as_text("Hi") if questions else "Hi", "questions": QUESTIONS}


def test_space_around_a_line_of_json_does_not_hide_its_id(read):
    assert read('{"id": 1.10, "text": "Hi"}\u00a0\n') == [(1, "1.10", "Hi")]


@pytest.mark.parametrize(
    "id", ['"007"', '" a "', "7", "1.10", "1E3", "123456789012345678901234567890", '["a", 1]']
)
def test_an_id_stays_as_it_was_written(read, id):
    assert read(f'{{"id": {id}, "state": "Hi", "questions": {{}}}}', questions=None) == [(1, id, "Hi")]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"PK\x03\x04\x14\x00", {}, "workbook"),
        (gzip.compress(CLEAN.encode(), mtime=0), {}, "unpack it"),
        ("\n", {}, "is empty"),
        ("1,Hello\n2,Bye\n", {}, "--text"),
        ("nr,wording,kind\n1,Hello,comment\n2,Bye,other\n", {}, "--text"),
        ("content,role,kind\nHello,user,question\nBye,agent,other\n", {}, "--text"),
        (CLEAN, {"texts": ["txt"]}, "no column 'txt'. Its columns: 'id', 'text'"),
        (CLEAN, {"id": "key"}, "no column 'key'"),
        (CLEAN, {"questions": None}, "--questions"),
        (CLEAN, {"encoding": "utf-9"}, "Cannot read"),
        ("id,text\n", {}, "no rows"),
        ("id,image,comment\n1,a.png,Hi\n", {}, "'id', 'image', 'comment'. Name it, as in --text comment"),
        ("Summary,Description\nHi,\n", {}, "'Summary', 'Description'.*--text"),
        ("Tickets\nsubject,body\nHi,Bye\n", {}, "'subject', 'body'"),
        ("Hello there\nBye\n", {}, "add a header"),
        ('{"subject": "Hi"}\n' * 200 + '{"subject": "Hi", "body": "Ho"}', {}, "'subject', 'body'"),
        (CLEAN, {"sheet": "Tickets"}, "not a workbook"),
        (b"PAR1\x15", {}, "as Parquet"),
        ('{"id": 1, "text": "Hi"}', {"questions": None}, "--questions"),
        ("id,text,ID\n1,a,b\n", {}, "more than one column"),
        ("id\n1\n", {}, "which column holds the text"),
        ('id,text\n1,a\n2,"open\n3,b\n', {}, "quote in the row on line 3"),
        ('id,text\n1,"open\n2,"b"\n', {}, "quote in the row on line 2"),
        ('[["id", "text"], [1, "Hi"]]', {"name": "in.json"}, "not a JSON object"),
        (CLEAN, {"carried": ["team"]}, "no column 'team'"),
    ],
)
def test_an_unusable_file_is_refused_with_its_cause(read, content, options, message):
    with pytest.raises(S1rtError, match=message):
        read(content, **options)


ROWS = [{"id": json.loads(id), "text": text} for _, id, text in EXPECTED]


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2).encode("utf-16"),
        json.dumps({name: {str(n): row[name] for n, row in enumerate(ROWS)} for name in ROWS[0]}),
    ],
    ids=["an array", "indented", "by columns, as pandas writes"],
)
def test_other_forms_of_json_read_as_the_same_table(read, content):
    assert read(content, "in.json") == EXPECTED


def workbook(**sheets):
    with xlsxwriter.Workbook(content := io.BytesIO(), {"default_date_format": "yyyy-mm-dd"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(rows, 2):
                sheet.write_row(number, 1, row)
    return content.getvalue()


def test_a_workbook_is_read_from_the_sheet_that_has_the_table(read, tmp_path):
    table = [
        ["Tickets"],
        [],
        ["ID", "Text", "day"],
        *([*row.values(), datetime.date(2026, 1, 2)] for row in ROWS),
    ]
    assert read(workbook(Empty=[], Notes=[["Made in March"]], Tickets=table), "in.xlsx") == EXPECTED
    rows = InputRows.open(tmp_path / "in.xlsx", QUESTIONS, carried=["*"])
    assert [(row.line, row.cells["day"]) for row in rows] == [(6, "2026-01-02"), (7, "2026-01-02")]
    both = workbook(March=table, April=[["id", "text"], [7, 12]])
    assert read(both, sheet="april") == [(1, "7", "12")]
    for sheet, message in ((None, "'March', 'April'. Choose one with --sheet"), ("May", "no sheet 'May'")):
        with pytest.raises(S1rtError, match=message):
            read(both, sheet=sheet)


def test_parquet_reads_as_the_same_table(read):
    rows = [{"id": row["id"], "ticket": {"body": row["text"]}, "score": float("nan")} for row in ROWS]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), content := io.BytesIO())
    assert read(content.getvalue(), "in.parquet", texts=["ticket.body"], carried=["*"]) == EXPECTED


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1250", "Michał Wałęsa czeka na paczkę już tydzień."),
        ("cp1251", "Посылка опять задерживается."),
        ("cp932", "荷物がまだ届いていません。"),
        ("cp1252", "Die Rückgabe für „März“ fehlt."),
    ],
)
def test_a_code_page_keeps_its_letters(read, caplog, encoding, text):
    caplog.set_level("INFO", "s1rt")
    assert read(f"id;text\r\n1;{text}\r\n".encode(encoding)) == [(1, '"1"', text)]
    assert f"Encoding: {encoding}" in caplog.text


@pytest.mark.parametrize("table", [{"data": [{"text": "Hi"}, {"text": "Ho"}]}, {"text": ["Hi", "Ho"]}])
def test_a_whole_table_in_one_cell_is_not_taken_for_a_text(read, table):
    assert "name it with --text" in read(json.dumps(table))[0][2]


@pytest.mark.parametrize("options", [{}, {"texts": ["text"], "id": "id"}])
def test_values_that_are_column_names_do_not_make_a_second_header(read, options):
    rows = read("id,text,lang,type\nxkq,Halo,id,text\nabc,Hi,en,text\n", **options)
    assert rows == [(1, '"xkq"', "Halo"), (2, '"abc"', "Hi")]


def test_repeated_and_unnamed_columns_are_all_kept(tmp_path):
    (path := tmp_path / "in.csv").write_text("id,Labels,,Labels,text\n1,refund,x,urgent,Hi\n")
    cells = [next(iter(InputRows.open(path, QUESTIONS, carried=[name]))).cells for name in ("Labels", "*")]
    assert cells[0] == {"Labels": "refund", "Labels (2)": "urgent"}
    assert cells[1] == cells[0] | {"column 3": "x", "text": "Hi"}


def test_stray_quotes_join_no_lines_of_tsv_and_are_announced_in_csv(read, caplog):
    assert [row[2] for row in read('id\ttext\n1\t"open\n2\tb\n3\t12"\n')] == ['"open', "b", '12"']
    assert (
        len(read('id,text\n1,"open\n2,b\n3,12"\n')) == 1 and "line 2 holds what look like rows" in caplog.text
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [(b"2,caf\xe9", "not UTF-8"), (b"2,one, two", "more cells"), (b"2, ", "no text"), (b"2", "no text")],
)
def test_a_bad_row_of_csv_keeps_its_id_and_spares_the_others(read, line, message):
    first, bad, last = read("id,text\n1,é\n".encode() + line + b"\n3,c\n", encoding="utf-8")
    assert (first, bad[:2], last) == ((1, '"1"', "é"), (2, '"2"'), (3, '"3"', "c"))
    assert message in bad[2]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "\xff"}', "not UTF-8"),
        (b'{"text": ', "not JSON"),
        (b"[1]", "not a JSON object"),
        (b'{"text": NaN}', "no text"),
        (b'{"text": "b", "Text": "c"}', "only in their case"),
        (b'{"id": "\\ud800", "text": "b"}', "surrogate"),
        (b'{"label": "b"}', "no text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_of_json_spares_the_others(read, line, message):
    first, bad, last = read(b'{"text": "a"}\n' + line + b'\n{"text": "c"}\n')
    assert (first, bad[:2], last) == ((1, "null", "a"), (2, "null"), (3, "null", "c"))
    assert message in bad[2]


def test_an_endless_line_is_refused(tmp_path):
    (path := tmp_path / "in.csv").write_text(f"text\n{'a' * 999}\n")
    with pytest.raises(S1rtError, match=r"Line 2 of .* has over 200 characters"):
        list(text_file.TextFile(path, "utf-8").lines(longest=200))


def test_a_cell_may_be_longer_than_pythons_default_limit(read):
    assert read(f"text\n{'a' * 200_000}\n") == [(1, "null", "a" * 200_000)]


def test_a_file_that_changes_while_it_is_read_stops_the_run(tmp_path):
    (path := tmp_path / "in.csv").write_text(CLEAN)
    rows = iter(InputRows.open(path, QUESTIONS))
    next(rows)
    path.write_text(CLEAN + "009,More\n")
    with pytest.raises(S1rtError, match="changed during the run"):
        next(rows)


def test_memory_does_not_grow_with_the_file(tmp_path):
    (path := tmp_path / "in.csv").write_text("id,text\n" + f"1,{'a' * 2000}\n" * 4000)
    tracemalloc.start()
    try:
        assert sum(1 for _ in InputRows.open(path, QUESTIONS, encoding="utf-8")) == 4000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 4
    finally:
        tracemalloc.stop()
