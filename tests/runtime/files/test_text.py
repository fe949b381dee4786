import codecs
from dataclasses import dataclass

import pytest

from s1rt.runtime.errors import BundleError
from s1rt.runtime.files.text import encode_json, read_json, write_json

TEXT = '\r\n{"name": "Zoë 保存 😀",\r\n\r\n "other": 1}\r\n'


@dataclass(frozen=True)
class Named:
    name: str


@pytest.mark.parametrize(
    "raw",
    [
        *(TEXT.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        codecs.BOM_UTF32_BE + TEXT.encode("utf-32-be"),
    ],
    ids=lambda raw: raw[:4].hex(),
)
def test_a_file_reads_the_same_however_it_was_saved(raw, tmp_path):
    (tmp_path / "a.json").write_bytes(raw)
    assert read_json(tmp_path / "a.json", Named) == Named("Zoë 保存 😀")


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (None, r"No such file.*\. Check"),
        (b"", r"is not valid.*\. Correct"),
        (b'{"name": "cut', "is not valid"),
        (b'{"name": 3}', r"Expected `str`.*\$\.name"),
        (b"{}", "missing required field `name`"),
        (b'{"other": ' + b"[" * 100_000, "is not valid"),
        ('{\n"name": "Zoë"}'.encode("latin-1"), r"\(line 2\)\. Save it as UTF-8"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer.*git lfs pull"),
    ],
    ids=["absent", "empty", "cut", "wrong type", "missing key", "deep", "latin-1", "LFS"],
)
def test_a_bad_file_raises_the_callers_error_with_its_path(raw, message, tmp_path):
    path = tmp_path / "a.json"
    if raw is not None:
        path.write_bytes(raw)
    with pytest.raises(BundleError, match=message) as refusal:
        read_json(path, Named, BundleError)
    assert str(path) in str(refusal.value)


def test_written_files_are_utf8_and_keep_the_order_of_keys(tmp_path):
    write_json(tmp_path / "new/a.json", {"b": Named("é"), "a": 1})
    assert (tmp_path / "new/a.json").read_bytes() == '{\n "b": {\n  "name": "é"\n },\n "a": 1\n}\n'.encode()


def test_json_holds_file_names_that_the_locale_could_not_decode():
    names = [raw.decode("ascii", "surrogateescape") for raw in ("café".encode(), b"caf\xe9")]
    assert encode_json({names[0]: tuple(names)}).decode() == r'{"café":["café","caf\\xe9"]}'
