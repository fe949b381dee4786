import pytest

from s1rt import RequestError, S1rtError
from s1rt.runtime.families.vela.planner import VelaApi
from s1rt.runtime.http.keys import ApiKeys
from tests.support.vela_cases import planner_for


def place_of(key, keys):
    try:
        return keys.check({"authorization": f"Bearer {key}"})
    except RequestError:
        return 0


def test_options_win_over_our_variables_and_those_over_the_familys(monkeypatch):
    def places(*given):
        return [place_of(key, ApiKeys(given, None, [None, "f"])) for key in ("f", "a,b", "a", "c", "d", "g")]

    assert places() == [1, 0, 0, 0, 0, 0]
    monkeypatch.setenv("S1RT_API_KEY", "a,b")
    monkeypatch.setenv("S1RT_API_KEYS", "c, d")
    assert places() == [0, 1, 0, 2, 3, 0]
    assert places("g", "c") == [0, 0, 0, 2, 0, 1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_again_and_an_empty_one_never_opens_the_server(tmp_path, encoding):
    (file := tmp_path / "keys").write_text("old \r\n\r\n# the next\r\nnew", encoding)
    keys = ApiKeys((), file, ())
    assert [place_of(key, keys) for key in ("old", "new", "", "# the next")] == [1, 2, 0, 0]
    file.write_text("new\n")
    keys.read_again()
    file.write_text("\n")
    with pytest.raises(S1rtError, match="no API key"):
        keys.read_again()
    assert [place_of(key, keys) for key in ("old", "new", "")] == [0, 1, 0]


@pytest.mark.parametrize("variable", ["S1RT_API_KEY", "S1RT_API_KEYS", "VELA2_API_KEY"])
@pytest.mark.parametrize("blank", ["", " "])
def test_a_missing_secret_is_an_error(monkeypatch, variable, blank):
    monkeypatch.setenv(variable, blank)
    with pytest.raises(S1rtError, match="blank"):
        ApiKeys((), None, [VelaApi(planner_for(), None).api_key])


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1"])
def test_only_loopback_is_served_without_a_key(host):
    with pytest.raises(S1rtError, match="--no-auth"):
        ApiKeys((), None, ()).require_beyond_loopback(host)
    ApiKeys(["key"], None, ()).require_beyond_loopback(host)
    ApiKeys((), None, ()).require_beyond_loopback("::1")


def test_only_the_whole_key_opens():
    keys = ApiKeys(["secret"], None, ())
    assert [place_of(key, keys) for key in ("secret", "secrets", "secre", "xsecret", "SECRET")] == [
        1,
        0,
        0,
        0,
        0,
    ]
