"""The load benchmark notices an answer that is lost, wrong, or another version's."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from benchmarks.live_server import Reply, get, started
from benchmarks.load import Traffic

OLD, NEW = ({"answers": {"q": {"noul": value}}, "spans": [1]} for value in (0.25, 0.75))


@pytest.mark.parametrize(
    ("status", "digest", "answer", "outcome"),
    [
        (200, "old", OLD | {"answers": {"q": {"noul": 0.250001}}}, "correct"),
        (200, "new", NEW, "correct"),
        (200, "new", OLD, "wrong"),
        (200, "unknown", OLD, "wrong"),
        (200, "old", OLD | {"answers": {}}, "wrong"),
        (200, "old", OLD | {"spans": [1, 1]}, "wrong"),
        (503, "old", OLD, "status 503"),
    ],
)
def test_an_answer_is_held_to_that_of_the_model_it_names(status, digest, answer, outcome):
    async def send(_):
        return Reply(status, digest, json.dumps(answer).encode())

    traffic = Traffic(SimpleNamespace(send=send), [b""], 1e-5, {("old", b""): OLD, ("new", b""): NEW})
    assert asyncio.run(traffic.ask(0)) == outcome


def test_the_benchmark_sees_the_server_start_and_reload(vela_bundle):
    with started(vela_bundle.folder, "cpu") as server:
        asyncio.run(server.reload(vela_bundle.folder))
        assert asyncio.run(server.send(get("/health"))).status == 200
