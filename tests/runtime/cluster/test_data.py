import contextlib
import os
import pickle
import socket
from types import SimpleNamespace

import psutil
import pytest
from ray.exceptions import ActorDiedError

import s1rt
from s1rt.runtime.batch.model_choice import ModelChoice
from s1rt.runtime.batch.rows import InputRows
from s1rt.runtime.batch.run import run_batch
from s1rt.runtime.cluster import data
from s1rt.runtime.cluster.actors import Node
from s1rt.runtime.cluster.data import Answerer, RayCluster, _Parcel
from s1rt.store.shipping import push
from tests.support import batches

pytestmark = pytest.mark.slow


def answerers():
    children = psutil.Process().children(recursive=True)
    return [
        child for child in children if "Answerer" in " ".join(child.as_dict(["cmdline"])["cmdline"] or ())
    ]


def test_a_batch_resumes_on_two_actors_and_outlives_the_node_of_one(
    cluster, lose_a_worker, vela_bundle, tmp_path
):
    count, bad = 640, {2, 600}
    source, output = batches.write_requests(tmp_path / "in.jsonl", count, bad), tmp_path / "out.jsonl"

    def interrupt(done, _):
        if done == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_batch(
            ModelChoice(vela_bundle.folder, "cpu"), InputRows.open(source), output, on_progress=interrupt
        )
    with batches.start(vela_bundle.folder, source, "-o", output, "--ray", cluster.address) as run:
        batches.wait_for(lambda: len(answerers()) == 2 or run.poll() is not None)
        batches.wait_for_rows(run, output, 6)
        lose_a_worker()
        assert output.read_bytes().count(b"\n") < count
        log = run.communicate(timeout=300)[1]
    assert run.returncode == 1, log
    assert "Ray actors: 2. Backend: cpu. Threads each: 1." in log
    assert "Traceback" not in log
    with s1rt.load(vela_bundle.folder, "cpu") as model:
        assert f"Digest: {model.digest}" in log
        batches.assert_complete(output, model, count, bad)


def test_a_classifier_answers_on_an_actor_from_its_reference_as_it_does_here(cluster, tiny_encoder, tmp_path):
    (tmp_path / "rows.csv").write_text(f"id,text\n1,the card\n2,{'card ' * 400}\n")
    rows = InputRows.open(tmp_path / "rows.csv", {"q": {"preset": "labels"}})
    bundle = tiny_encoder("distilbert")[1]
    run_batch(ModelChoice(bundle.folder, "cpu"), rows, tmp_path / "here.jsonl")
    pushed = ModelChoice(str(push(bundle, str(tmp_path / "store"))), "cpu")
    run_batch(pushed, rows, tmp_path / "there.jsonl", RayCluster(cluster.address, actors=1))
    here, there = ((tmp_path / f"{name}.jsonl").read_text() for name in ("here", "there"))
    assert here == there and "probabilities" in here and "413" in here


class Fatal:
    """A row that ends the process that unpickles it."""

    def __reduce__(self):
        return os._exit, (1,)


def test_a_row_that_kills_every_actor_stops_the_run(cluster, vela_bundle, monkeypatch):
    monkeypatch.setattr(data, "ATTEMPTS", 1)  # each costs seconds, and the next test counts them
    parcel = _Parcel([pickle.dumps(Fatal())]).packed()
    monkeypatch.setattr(data, "_read", lambda *_: [parcel])
    with pytest.raises(s1rt.BackendError, match="attempts to answer from row 8 on"):
        list(RayCluster(cluster.address, actors=1)(ModelChoice(vela_bundle.folder), None, 7))


def test_losses_are_counted_afresh_after_progress_and_on_the_nodes_that_are_left(vela_bundle, monkeypatch):
    nodes, starts = [Node(1, 0)] * 9, []

    def pipeline(choice, rows, done, actors):
        def iter_rows():
            if len(starts) in (2, 4):
                yield _Parcel([b"line"]).packed()
            nodes.pop()
            raise ActorDiedError

        starts.append((done, actors.count))
        return SimpleNamespace(iter_rows=iter_rows)

    monkeypatch.setattr(data, "_connected", contextlib.nullcontext)
    monkeypatch.setattr(data, "_nodes", lambda: nodes)
    monkeypatch.setattr(data, "_pipeline", pipeline)
    with pytest.raises(s1rt.BackendError, match="from row 3 on"):
        list(RayCluster("auto", actors=9)(ModelChoice(vela_bundle.folder), None, 0))
    assert starts == [(0, 9), (0, 8), (1, 7), (1, 6), (2, 5), (2, 4)]


def test_a_node_with_another_model_stops_the_run(vela_bundle, cua_text_bundle):
    actor = Answerer(ModelChoice(cua_text_bundle.folder), ModelChoice(vela_bundle.folder).digest())
    assert "holds another model" in str(_Parcel.of(actor(_Parcel().packed())).failure)


def test_a_failing_backend_sends_back_its_failure_and_no_bad_rows(vela_bundle, tmp_path):
    choice = ModelChoice(vela_bundle.folder, "cpu")
    actor = Answerer(choice, choice.digest())
    actor._model.close()
    rows = InputRows.open(batches.write_requests(tmp_path / "in.jsonl", 3))
    reply = _Parcel.of(actor(_Parcel([pickle.dumps(row) for row in rows]).packed()))
    assert reply.contents == []
    assert isinstance(reply.failure, s1rt.BackendError)


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("local", "takes the HOST:PORT"),
        ("ray://127.0.0.1:{}", "takes the HOST:PORT"),
        ("127.0.0.1:{}", "Cannot join"),
    ],
)
def test_an_address_without_a_cluster_is_refused(address, message, vela_bundle, tmp_path):
    rows = InputRows.open(batches.write_requests(tmp_path / "in.jsonl", 1))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        runner = RayCluster(address.format(deaf.getsockname()[1]))
        with pytest.raises(s1rt.S1rtError, match=message):
            run_batch(ModelChoice(vela_bundle.folder), rows, tmp_path / "out.jsonl", runner)
