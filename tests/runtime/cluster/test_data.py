import pickle
import socket

import psutil
import pytest

import s1rt
from s1rt.runtime.batch.model_choice import ModelChoice
from s1rt.runtime.batch.rows import InputRows
from s1rt.runtime.batch.run import run_batch
from s1rt.runtime.cluster.data import Answerer, RayCluster, _Parcel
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
        batches.assert_complete(output, model, count, bad)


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
