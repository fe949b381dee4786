"""Other projects' real clients, against live servers."""

import subprocess
import sys
from pathlib import Path

import pytest
import typesafe_sdk as sdk

import s1rt
from tests.support.servers import serving, url_of
from tests.support.traffic import CHOICE, request_for


def sdk_client(client, key="unused"):
    return sdk.TypeSafeClient(api_key=key, base_url=url_of(client))


@pytest.mark.parametrize("name", ["vela", "text"])
@pytest.mark.parametrize(("repeats", "encoding"), [(1, None), (80, "zstd")])
def test_the_sdk_gets_the_librarys_answer_with_or_without_compression(request, name, repeats, encoding):
    model, state = request.getfixturevalue(f"{name}_model"), "The parcel is late. " * repeats
    expected = model.system_one_request(request_for(model, state))
    with sdk_client(request.getfixturevalue(name)) as client:
        reply = client.system_one(state=state, questions={"team": CHOICE})
        assert [card.name for card in client.models.list().models] == [model.name]
    assert reply.raw_http_response.request.headers.get("content-encoding") == encoding
    assert reply.model == expected["model"] and reply.request_id
    assert reply.answers["team"].probabilities == expected["answers"]["team"]["probabilities"]


def test_the_sdks_own_question_types_work_on_vela(vela):
    questions = {
        "late": sdk.Noul(instructions="Is it late?"),
        "urgency": sdk.Score(instructions="How urgent?", criteria=["low", "high"]),
    }
    with sdk_client(vela) as client:
        answers = client.system_one(state={"user": "Where is it?"}, questions=questions).answers
    assert 0 < answers["late"].noul < 1 and 0 < answers["urgency"].score < 1


@pytest.mark.parametrize("name", ["vela", "text"])
def test_the_sdk_raises_its_own_errors_with_our_messages(request, name):
    with serving(s1rt.create_app(request.getfixturevalue(f"{name}_model"), api_key="right")) as live:
        with (
            sdk_client(live, "wrong") as client,
            pytest.raises(sdk.TypeSafeAuthenticationError, match="API key"),
        ):
            client.system_one(state="Hello.", questions={"team": CHOICE})
        with (
            sdk_client(live, "right") as client,
            pytest.raises(sdk.TypeSafeUnprocessableEntityError, match="odel"),
        ):
            client.system_one(state="Hello.", questions={"team": CHOICE}, model="another")


def test_jevcompat_finds_vela_conformant(vela_model, tmp_path):
    with serving(s1rt.create_app(vela_model, api_key="secret")) as client:
        command = [Path(sys.executable).with_name("jevcompat"), "test", url_of(client), "--key", "secret"]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
