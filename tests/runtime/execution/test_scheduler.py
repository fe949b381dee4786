import contextlib
import threading
from collections import deque
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from s1rt import BackendError, DeviceLostError, RequestError
from s1rt.runtime.backends.ort.cpu import CpuBackend
from s1rt.runtime.bundle.shapes import SHORT_TOKENS
from s1rt.runtime.execution.jobs import Job, JobQueue
from s1rt.runtime.execution.packing import Size
from s1rt.runtime.execution.scheduler import Scheduler
from s1rt.runtime.loading import open_planner
from tests.support.servers import PATIENCE
from tests.support.traffic import CHOICE, held_passes, request_for
from tests.support.trees import tree_of


@pytest.fixture(scope="module")
def planner(vela_bundle):
    return open_planner(vela_bundle)


@pytest.fixture
def scheduler(vela_bundle):
    with contextlib.closing(Scheduler(CpuBackend(vela_bundle), vela_bundle.manifest, max_queue=8)) as started:
        yield started


@pytest.fixture
def trees(planner):
    return lambda *state, **questions: list(planner.plan(request_for(planner, *state, **questions)).trees)


@contextlib.contextmanager
def busy(scheduler, trees):
    """Whatever is submitted in the block waits behind one pass."""
    with held_passes() as passes:
        scheduler.submit(trees("first in line"))
        passes.wait_for_one()
        yield passes


def assert_same_logits(actual, expected):
    np.testing.assert_allclose(np.concatenate(actual), np.concatenate(expected), atol=1e-4, rtol=0)


def test_an_equal_prefix_is_computed_once_and_each_block_gets_its_own_logits(scheduler):
    first, other = tree_of(70, 5, 9), tree_of(70, 3, seed=1)
    second = replace(tree_of(70, 66, seed=2), prefix=first.prefix.copy())
    moved = replace(first, positions=np.tile(2 * np.arange(70, dtype=np.int32), (3, 1)))
    together = first, other, second, moved
    alone = [logits for tree in together for logits in scheduler.run([tree])]
    before = scheduler.counters.tokens
    assert_same_logits(scheduler.run(together), alone)
    assert scheduler.counters.tokens - before == 3 * 70 + 14 + 3 + 66 + 14


def test_requests_that_wait_share_one_pass_and_get_their_own_logits(scheduler, trees):
    requests = [trees(f"Parcel {number} is late." * number) for number in range(1, 7)]
    alone = [scheduler.run(request) for request in requests]
    with busy(scheduler, trees) as passes:
        futures = [scheduler.submit(request) for request in requests]
        passes.release()
        for future, expected in zip(futures, alone, strict=True):
            assert_same_logits(future.result(PATIENCE), expected)
        assert passes.started == 2


def test_a_shared_pass_keeps_to_the_token_budget(scheduler, trees):
    request, sizes = trees(" a" * (SHORT_TOKENS // 3)), []
    with busy(scheduler, trees) as passes:
        passes.before = lambda _: sizes.append(scheduler.counters.tokens)
        futures = [scheduler.submit(request) for _ in range(5)]
        passes.release()
        [future.result(PATIENCE) for future in futures]
    shared = np.diff([*sizes, scheduler.counters.tokens])[1:]
    assert len(shared) == 3 and shared.max() <= SHORT_TOKENS


def test_a_full_queue_refuses_with_429_until_a_request_is_cancelled(scheduler, trees):
    with busy(scheduler, trees):
        futures = [scheduler.submit(trees()) for _ in range(8)]
        with pytest.raises(RequestError) as refusal:
            scheduler.submit(trees())
        assert refusal.value.status == 429
        futures[3].cancel()
        assert scheduler.queued == 7
        last = scheduler.submit(trees())
    assert last.result(PATIENCE)


def test_a_cancelled_request_costs_no_pass(scheduler, trees):
    with busy(scheduler, trees) as passes:
        assert scheduler.submit(trees()).cancel()
        passes.release()
        scheduler.close()
        assert passes.started == 1


def test_a_request_cancelled_during_a_pass_runs_no_more_of_them(scheduler, trees):
    with held_passes() as passes:
        future = scheduler.submit(trees(" a" * (SHORT_TOKENS * 2 // 3)) * 4)
        passes.wait_for_one()
        assert future.cancel()
        passes.release()
        scheduler.close()
        assert passes.started == 1


def test_a_long_request_delays_a_short_one_by_one_pass(scheduler, trees):
    finished_after = []
    with held_passes() as passes:
        long = scheduler.submit(trees(" a" * SHORT_TOKENS) * 4)
        passes.wait_for_one()
        scheduler.submit(trees()).add_done_callback(lambda _: finished_after.append(passes.started))
        passes.release()
        assert len(long.result(PATIENCE)) == 4
        assert (finished_after, passes.started) == ([2], 5)


def test_many_long_requests_delay_a_short_one_by_one_pass(scheduler, trees):
    finished_after = []
    with held_passes() as passes:
        long = [scheduler.submit(trees(" a" * SHORT_TOKENS)) for _ in range(3)]
        passes.wait_for_one()
        scheduler.submit(trees()).add_done_callback(lambda _: finished_after.append(passes.started))
        passes.release()
        assert all(future.result(PATIENCE) for future in long) and finished_after == [2]


def test_a_long_request_that_may_overlap_delays_no_short_one(scheduler, trees):
    request, let_go = trees(" a" * SHORT_TOKENS), threading.Event()
    expected = scheduler.run(request)
    with held_passes() as passes:
        passes.before = lambda _: threading.current_thread().name == "s1rt-long" and let_go.wait(PATIENCE)
        passes.release()
        long = scheduler.enqueue(scheduler.prepare(request), overlap=True)
        passes.wait_for_one()
        assert (
            scheduler.enqueue(scheduler.prepare(trees()), overlap=True).result(PATIENCE) and not long.done()
        )
        let_go.set()
        scheduler.close()
    assert_same_logits(long.result(0), expected)


def test_a_stream_of_short_requests_does_not_starve_a_long_one(scheduler, trees):
    with busy(scheduler, trees) as passes:
        scheduler.submit(trees())
        long = scheduler.submit(trees(" a" * SHORT_TOKENS))
        passes.before = lambda _: long.done() or passes.started > 20 or scheduler.submit(trees())
        passes.release()
        long.result(PATIENCE)
        assert passes.started <= 4


def test_a_request_that_breaks_its_pass_fails_alone(scheduler, trees):
    [tree] = trees()
    outside_the_vocabulary = replace(tree, prefix=np.full_like(tree.prefix, 2**30))
    expected = scheduler.run([tree])
    with busy(scheduler, trees):
        before, bad, after = (scheduler.submit([each]) for each in (tree, outside_the_vocabulary, tree))
    assert isinstance(bad.exception(PATIENCE), BackendError)
    assert_same_logits(before.result(PATIENCE), expected)
    assert_same_logits(after.result(PATIENCE), expected)
    assert scheduler.healthy


def test_logits_that_are_not_finite_are_an_error(scheduler, trees, monkeypatch):
    run = scheduler.backend.run
    monkeypatch.setattr(scheduler.backend, "run", lambda p: {k: v * np.nan for k, v in run(p).items()})
    with pytest.raises(BackendError, match="not finite"):
        scheduler.run(trees())


def test_a_device_lost_while_a_shared_pass_is_retried_gets_no_more_work(scheduler, trees):
    faults = {2: BackendError("out of memory"), 3: DeviceLostError("error 700")}

    def fail(_):
        if passes.started in faults:
            raise faults[passes.started]

    with busy(scheduler, trees) as passes:
        passes.before = fail
        futures = [scheduler.submit(trees()) for _ in range(3)]
        passes.release()
        assert all(isinstance(future.exception(PATIENCE), DeviceLostError) for future in futures)
        assert passes.started == 3
    with pytest.raises(DeviceLostError, match="error 700"):
        scheduler.submit(trees())


def test_nobody_waits_for_a_worker_that_has_stopped(scheduler, trees):
    def stop(_):
        raise SystemExit

    with busy(scheduler, trees) as passes:
        passes.before = stop
        waiting = scheduler.submit(trees())
        passes.release()
        assert "worker stopped" in str(waiting.exception(PATIENCE))
    assert not scheduler.healthy


def test_a_tree_too_large_for_one_pass_is_split_and_gives_the_same_logits(vela_bundle, scheduler, trees):
    request = trees(**{f"q{n}": CHOICE | {"instructions": f"Question {n}?"} for n in range(12)})
    small = CpuBackend(vela_bundle)
    small.limits = {**small.limits, "tokens": 256}
    with contextlib.closing(Scheduler(small, vela_bundle.manifest)) as splitting:
        assert_same_logits(splitting.run(request), scheduler.run(request))
        assert splitting.counters.passes > 1
        with pytest.raises(RequestError, match="--max-tokens") as refusal:
            splitting.run(trees(" a" * 256))
        assert refusal.value.status == 413


def test_closing_finishes_the_queue_and_refuses_the_rest(scheduler, trees):
    with busy(scheduler, trees) as passes:
        waiting = scheduler.submit(trees())
        passes.release()
        scheduler.close()
    assert waiting.result(0) and not scheduler.healthy
    with pytest.raises(BackendError, match="closed"):
        scheduler.submit(trees())


def test_only_a_short_pass_is_taken_while_another_runs():
    def job(tokens):
        return Job(deque([SimpleNamespace(size=Size(tokens))]), 1, tokens, long=tokens > 100)

    queue = JobQueue(Size(100))
    queue.add(job(500))
    running = queue.take_batch()
    queue.add(job(500))
    assert not queue.ready
    queue.add(short := job(10))
    assert queue.ready and [taken for taken, _ in queue.take_batch()] == [short]
    queue.put_back(running)
    assert not queue.ready
    queue.put_back([])
    assert queue.ready
