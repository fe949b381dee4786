from dataclasses import replace
from itertools import accumulate

import pytest

from s1rt import S1rtError
from s1rt.runtime.batch.formats import CsvFormat, JsonLinesFormat, Layout
from s1rt.runtime.batch.model_choice import ModelIdentity
from s1rt.runtime.batch.output import OutputFile, RunDigests
from s1rt.runtime.bundle.precision import Precision

DIGESTS = RunDigests("model", "questions", "input")
FP32 = ModelIdentity("a" * 64, Precision.FP32)
JSONL = JsonLinesFormat()
LINES = [
    b'{"row":1,"id":null,"error":{"message":"bad","line":4}}\n',
    b'{"row":2,"id":"a\\n3,\\"\\r\\n"}\n',
    b'{"row":3,"id":"b"}\n',
]


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)


@pytest.fixture
def path(tmp_path):
    finish(tmp_path / "out.jsonl")
    return tmp_path / "out.jsonl"


def finish(path, digests=DIGESTS, overwrite=False, format=JSONL, model=FP32):
    """The number of rows that were already there."""
    with OutputFile.open(path, format, digests, overwrite) as output:
        done = output.tally.rows
        if model:
            output.admit(model)
        for line in LINES[done:]:
            output.write(line)
    assert path.read_bytes() == format.header + b"".join(map(format.record, LINES))
    assert (output.tally.rows, output.tally.bad, output.tally.first_error.line) == (3, 1, 4)
    return done


@pytest.mark.parametrize(
    "format", [JSONL, CsvFormat(Layout(["two\nlines"], {"team": ["confidence"]}), ";")], ids=["jsonl", "csv"]
)
def test_a_run_resumes_from_any_byte_of_its_output(tmp_path, format):
    finish(path := tmp_path / "out", format=format)
    whole = path.read_bytes()
    ends = list(accumulate((len(format.record(line)) for line in LINES), initial=len(format.header)))[1:]
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size])
        assert finish(path, format=format) == sum(end <= size for end in ends)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (ModelIdentity("b" * 64, Precision.FP32), "digest a{64}.*--overwrite"),
        (ModelIdentity("b" * 64, Precision.INT8), "fp32, not int8.*--precision fp32"),
    ],
)
def test_a_model_with_another_digest_does_not_resume(path, other, message):
    with pytest.raises(S1rtError, match=message):
        finish(path, model=other)
    assert finish(path, model=other, overwrite=True) == 0
    assert finish(path, model=other) == 3


def test_a_run_moves_to_a_gpu_with_a_warning(path, s1rt_log):
    assert finish(path, model=ModelIdentity("b" * 64, Precision.BF16)) == 3
    assert "earlier rows are in fp32, and the rest in bf16" in s1rt_log.text


def test_a_journal_without_a_models_digest_resumes_in_any_precision_of_its_time(tmp_path):
    finish(path := tmp_path / "out", model=None)
    assert finish(path, model=ModelIdentity("b", Precision.BF16)) == 3
    with pytest.raises(S1rtError, match="not int8"):
        finish(path, model=ModelIdentity("b", Precision.INT8))


def test_rows_that_a_power_cut_kept_from_the_journal_are_done_again(path):
    journal = path.with_name("out.jsonl.journal")
    journal.write_bytes(journal.read_bytes()[:-12])
    assert finish(path) == 1
    assert finish(path) == 3


@pytest.mark.parametrize("part", ["model", "questions", "input", "layout"])
def test_another_job_is_not_resumed(path, part):
    other = replace(DIGESTS, **{part: "other"})
    with pytest.raises(S1rtError, match=f"other {part}"):
        finish(path, other)
    assert finish(path, other, overwrite=True) == 0
    assert finish(path, other) == 3


@pytest.mark.parametrize(
    "content", [b"notes", b"notes\n", LINES[0] + b'{"row":2,"id":"c"}\n', b"".join(LINES) + b"mine\n"]
)
@pytest.mark.parametrize("name", ["out.jsonl", "without-journal.jsonl"])
def test_a_file_that_is_not_its_own_output_is_left_alone(path, name, content):
    (target := path.with_name(name)).write_bytes(content)
    with pytest.raises(S1rtError, match="--overwrite"):
        finish(target)
    assert target.read_bytes() == content


def test_a_file_in_the_journals_place_is_left_alone(tmp_path):
    (tmp_path / "out.journal").write_text("Dear diary")
    with pytest.raises(S1rtError, match="not its journal"):
        finish(tmp_path / "out", overwrite=True)
    assert (tmp_path / "out.journal").read_text() == "Dear diary"


def test_overwriting_destroys_nothing_before_the_first_answer(path):
    with OutputFile.open(path, JSONL, replace(DIGESTS, model="other"), overwrite=True):
        pass
    assert finish(path) == 3


def test_a_second_run_on_the_same_output_is_refused(path):
    with (
        OutputFile.open(path, JSONL, DIGESTS, overwrite=False),
        pytest.raises(S1rtError, match="Another run"),
    ):
        finish(path, overwrite=True)
