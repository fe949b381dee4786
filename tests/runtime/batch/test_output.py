from dataclasses import replace

import pytest

from s1rt import S1rtError
from s1rt.runtime.batch.output import OutputFile, RunDigests

DIGESTS = RunDigests("model", "questions", "input")
LINES = [b'{"row":1,"error":{"message":"bad","line":4}}\n', b'{"row":2,"id":"a"}\n', b'{"row":3,"id":"b"}\n']


@pytest.fixture
def path(tmp_path):
    finish(tmp_path / "out.jsonl")
    return tmp_path / "out.jsonl"


def finish(path, digests=DIGESTS, overwrite=False):
    """The number of rows that were already there."""
    with OutputFile.open(path, digests, overwrite) as output:
        done = output.tally.rows
        for line in LINES[done:]:
            output.write(line)
    assert path.read_bytes() == b"".join(LINES)
    assert (output.tally.rows, output.tally.bad, output.tally.first_error.line) == (3, 1, 4)
    return done


def test_a_run_resumes_from_any_byte_of_its_output(path):
    whole = path.read_bytes()
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size])
        assert finish(path) == whole[:size].count(b"\n")


def test_rows_that_a_power_cut_kept_from_the_journal_are_done_again(path):
    journal = path.with_name("out.jsonl.journal")
    journal.write_bytes(journal.read_bytes()[:-12])
    assert finish(path) == 1
    assert finish(path) == 3


@pytest.mark.parametrize("part", ["model", "questions", "input"])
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
    with OutputFile.open(path, replace(DIGESTS, model="other"), overwrite=True):
        pass
    assert finish(path) == 3


def test_a_second_run_on_the_same_output_is_refused(path):
    with OutputFile.open(path, DIGESTS, overwrite=False), pytest.raises(S1rtError, match="Another run"):
        finish(path, overwrite=True)
