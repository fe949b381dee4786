import csv
import io
import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from s1rt import S1rtError
from s1rt.runtime.api.types import as_text, unmarked
from s1rt.runtime.batch import text_file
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
    "unicode text": delimited("\t").replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "windows-1252": CLEAN.encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN[:-1],
    "title": "Tickets, March, by text\nSource;Helpdesk\n;\n" + delimited(";"),
    "empty rows": "\n,\n" + CLEAN.replace("\n008", '\n\n , \n"",""\n008') + ",\n\n",
    "empty columns": ',id,text,,\n,007,"Café; closed, again",,\n,008,"Two\n""lines""",,,\n',
    "padded header": CLEAN.replace("id,text", ' ID ,"Text\u00a0"'),
    "wrapped header": CLEAN.replace("id,", '"Opened\non",id,').replace("\n00", "\ntoday,00"),
    "joined in another order": 'id,text\n007,"Café; closed, again"\nText,ID\n"Two\n""lines""",008\n',
    "joined with another column": CLEAN.replace("\n008", "\nlang,id,text\nen,008"),
    "joined with other columns": CLEAN.replace("id,", "day,id,")
    .replace("\n007", "\n1,007")
    .replace("\n008", "\nid,lang,text\n008,en"),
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
@given(st.lists(st.text('a é,;\t"\n|', min_size=1).filter(str.strip), min_size=1), st.sampled_from(",;\t"))
def test_whatever_a_csv_writer_writes_comes_back(tmp_path_factory, texts, delimiter):
    content = io.StringIO()
    csv.writer(content, delimiter=delimiter).writerows([("id", "text"), *enumerate(texts)])
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(content.getvalue().encode())
    assert [state_of(row) for row in InputRows.open(path, QUESTIONS)] == texts


@pytest.mark.parametrize(
    ("content", "options", "id", "state"),
    [
        ("id,label,text\n1,spam,Hi\n", {}, '"1"', "Hi"),
        ("id,date,Request,ANSWER\n1,today,Hi,Bye\n", {}, '"1"', {"request": "Hi", "answer": "Bye"}),
        ("id,Wortlaut\n1,Hi\n", {}, '"1"', "Hi"),
        ("id,image\n1,data:x\n", {}, '"1"', {"image": "data:x"}),
        ("Notes\ntext\nHi, you; all\n", {}, "null", "Hi, you; all"),
        ("Source;Helpdesk;March\nid;text;day\n1;Hi;2\n", {}, '"1"', "Hi"),
        ("Source;Helpdesk\nsubject;body\nHi;Bye\n", {}, "null", {"subject": "Hi", "body": "Bye"}),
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
        (b"\x1f\x8b\x08\x00", {}, "gzip"),
        ("\n", {}, "is empty"),
        ("1,Hello\n2,Bye\n", {}, "--text"),
        ("nr,wording,kind\n1,Hello,comment\n2,Bye,other\n", {}, "--text"),
        ("content,role,kind\nHello,user,question\nBye,agent,other\n", {}, "--text"),
        (CLEAN, {"texts": ["txt"]}, "no column 'txt'. Its columns: 'id', 'text'"),
        (CLEAN, {"id": "key"}, "no column 'key'"),
        (CLEAN, {"questions": None}, "--questions"),
        (CLEAN, {"encoding": "utf-9"}, "Cannot read"),
        ('{"id": 1, "text": "Hi"}', {"questions": None}, "--questions"),
        ("id,text,Text\n1,a,b\n", {}, "more than one column"),
        ("id\n1\n", {}, "no column of text"),
        ('id,text\n1,a\n2,"open\n3,b\n', {}, "quote in the row on line 3"),
        ('id,text\n1,"open\n2,"b"\n', {}, "quote in the row on line 2"),
        (CYRILLIC, {}, "--encoding"),
        ('[{"text": "Hi"}]', {"name": "in.json"}, "JSON array"),
        ('{\n "text": "Hi"\n}', {}, "indented JSON"),
        ('[["id", "text"], [1, "Hi"]]', {"name": "in.json"}, "JSON array"),
        (CLEAN, {"carried": ["team"]}, "no column 'team'"),
    ],
)
def test_an_unusable_file_is_refused_with_its_cause(read, content, options, message):
    with pytest.raises(S1rtError, match=message):
        read(content, **options)


def numbered(row):
    return "".join(f"{number},{row.format(number)}\n" for number in range(3))


@pytest.mark.parametrize(
    ("content", "guess", "prose"),
    [
        ("id,title,body,state\n1,Crash,It stops at once,open\n", "state", "body"),
        ("id,body,state\n1,It stops,in progress\n2,It is slow,closed\n", "state", "body"),
        ("id,user,tweet\n1,bob,hello world\n", "user", "tweet"),
        ("id,user,Wortlaut\n1,Bob Smith,Das Paket ist weg\n2,a@b.se,Wo bleibt es denn\n", "user", "Wortlaut"),
        ("id,user,微博\n1,张三,我的包裹到现在还没有到\n", "user", "微博"),
        ("id,source,subject,essay\n1,web,math,Two and two make four\n", "source", "essay"),
        ("id,comment,remarks\n1,1,The parcel is late\n2,0,It came on time\n", "comment", "remarks"),
        ("id,state,remarks\n" + "1,,\n" * 150 + "2,CA,The parcel is late\n", "state", "remarks"),
        ('{"id": 1, "user": 77, "full_text": "The parcel is late"}', "user", "full_text"),
        ('{"id": 1, "user": {"name": "Bob"}, "full_text": "The parcel is late"}', "user", "full_text"),
        ("id,state,body\n" + numbered("Waiting for the customer,Parcel {} is late"), "state", "body"),
        ("id,source,tweet\n" + numbered("<a href=x>Twitter for iPhone</a>,Off to {} now"), "source", "tweet"),
    ],
    ids=range(12),
)
def test_a_guess_that_is_plainly_not_the_text_is_refused(read, content, guess, prose):
    with pytest.raises(S1rtError, match=f"it is '{guess}'.* sentences in '{prose}'.*--text"):
        read(content)
    assert read(content, texts=[guess])


@pytest.mark.parametrize(
    ("content", "state"),
    [
        ("id,text,note\n1,ok,Checked by the night shift\n2,ok,Checked by the day shift\n", "ok"),
        ("id,query,note\n1,shoes,Checked by the night shift\n", "shoes"),
        ("id,state,note\n1,Refund please,Checked by the night shift\n", "Refund please"),
        ("id,state,note\n1,Why?,Checked by the night shift\n", "Why?"),
        ("id,state,note\n1,我要退款,Checked by the night shift\n", "我要退款"),
        ("id|state|label\n1|Hi|greeting\n", "Hi"),
        ("id,user,firm,time\n1,Hi,Acme Holding Group,2024-01-02 10:00:00 +01\n", "Hi"),
        (
            "id,text,note\n1,4111111111111111,Checked by the night shift\n2,,Left empty by them\n",
            "4111111111111111",
        ),
        ("id,user,message,note\n1,bob,Hi,Checked by the night shift\n", {"user": "bob", "message": "Hi"}),
        ('{"state": {"user": "Hi"}, "note": "Checked by the night shift"}', {"user": "Hi"}),
        ('{"state": ["Hi", "Ho"]}', ["Hi", "Ho"]),
        ('{"messages": [{"role": "user", "content": "Hi"}]}', [{"role": "user", "content": "Hi"}]),
        ('{"id": 0, "body": "Hi", "replies": [{"body": "Ho"}]}', "Hi"),
        ('{"body": "Hi", "tags": ["a"], "files": [{"size": 1}]}', "Hi"),
        (
            "id,state,comment\n" + numbered("My parcel {} is late,Checked by shift {{}}"),
            "My parcel 0 is late",
        ),
        ("id,state,comment\n" + numbered("My parcel is late.,Checked by shift {}"), "My parcel is late."),
        ('{"id": 1, "state": {"x_text": "Hi"}}', "Hi"),
    ],
    ids=range(17),
)
def test_short_texts_and_single_rows_are_not_doubted(read, content, state):
    assert read(content)[0][2] == state


@pytest.mark.parametrize(
    "table",
    [
        {"data": [{"tweet": "Hi"}, {"tweet": "Ho"}]},
        {"message": "ok", "result": {"rows": [{"id": 1, "text": "Hi"}]}},
        {"text": ["Hi", "Ho"]},
        {"id": {"0": 1, "1": 2}, "text": {"0": "Hi", "1": "Ho"}},
        {"0": {"text": "Hi"}, "1": {"text": "Ho"}},
        {"columns": ["id", "text"], "data": [[1, "Hi"], [2, "Ho"]]},
    ],
)
def test_a_whole_table_on_one_line_is_refused(read, table):
    with pytest.raises(S1rtError, match="whole table on one line"):
        read(json.dumps(table))


def test_stray_quotes_in_a_single_column_are_announced(read, caplog):
    assert len(read('text\n"Well, it broke\nIt is late\nI need a 12"\nThanks\n')) == 2
    assert "stray quote on line 2 (to line 4)" in caplog.text


def test_values_that_are_column_names_do_not_make_a_second_header(read):
    assert read("id,text,lang,type\n1,Halo,id,text\n") == [(1, '"1"', "Halo")]


def test_guesses_are_announced(read, caplog):
    assert len(read('id,text\n1,"open\n2,café\n3,12"\n'.encode("cp1252"))) == 1
    assert "stray quote on line 2" in caplog.text
    assert "read as Windows-1252" in caplog.text


@pytest.mark.parametrize(
    ("line", "message"),
    [(b"2,caf\xe9", "not UTF-8"), (b"2,one, two", "more cells"), (b"2, ", "no text"), (b"2", "no text")],
)
def test_a_bad_row_of_csv_keeps_its_id_and_spares_the_others(read, line, message):
    first, bad, last = read("id,text\n1,é\n".encode() + line + b"\n3,c\n")
    assert (first, bad[:2], last) == ((1, '"1"', "é"), (2, '"2"'), (3, '"3"', "c"))
    assert message in bad[2]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "\xff"}', "not UTF-8"),
        (b'{"text": ', "not JSON"),
        (b"[1]", "not a JSON object"),
        (b'{"id": NaN, "text": "b"}', "finite"),
        (b'{"id": "\\ud800", "text": "b"}', "surrogate"),
        (b'{"text": ' + b"[" * 70 + b"]" * 70 + b"}", "nested"),
        (b'{"label": "b"}', "no text"),
        (b'{"text": "' + b"b" * 999 + b'"}', "characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_of_json_spares_the_others(read, monkeypatch, line, message):
    monkeypatch.setattr(text_file, "MAX_LINE", 200)
    first, bad, last = read(b'{"text": "a"}\n' + line + b'\n{"text": "c"}\n')
    assert (first, bad[:2], last) == ((1, "null", "a"), (2, "null"), (3, "null", "c"))
    assert message in bad[2]


def test_damaged_utf_16_costs_one_row(read):
    rows = read("id,text\n1,\ud800a\n2,b\n".encode("utf-16", "surrogatepass"))
    assert "not UTF-16" in rows[0][2]
    assert rows[1] == (2, '"2"', "b")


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
        assert sum(1 for _ in InputRows.open(path, QUESTIONS)) == 4000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 4
    finally:
        tracemalloc.stop()
