"""Puts `s1rt serve` under three kinds of stress, and exits with 1 if it fails any.

    python -m benchmarks.load BUNDLE [OTHER] [--backend cpu]

costly    Short requests and probes are sent at a steady rate, on their own and then beside costly bodies.
overload  Requests come at twice the capacity. Each must be answered correctly or get a 429, in flat memory.
reloads   The server reloads at full load, alternating with OTHER. No request may be lost or wrong.

The costly bodies are written for Vela. The other two parts suit any family.
"""

import argparse
import asyncio
import gzip
import itertools
import json
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.live_server import Reply, Server, get, post, post_json, started

PARTS = ("costly", "overload", "reloads")
CLIENTS = 32
"""Enough to fill every pass, and too few to fill the queue."""
GROWTH = 1.05
"""The most that memory may grow from the first quarter of the overload to its end."""
SLOWDOWN = 5
"""The most that costly bodies may multiply the median and the 95th percentile of a short request's time."""
MEGABYTES = 500


@dataclass(frozen=True)
class Volley:
    """Costly requests that are sent together."""

    name: str
    request: bytes
    count: int
    patience: float = 600


def volleys() -> Iterator[Volley]:
    def body(state: object, **questions: object) -> bytes:
        return json.dumps({"model": "jev-latest", "state": state, "questions": questions}).encode()

    labels = {"type": "set", "criteria": dict.fromkeys(map(str, range(255))), "threshold": 0.5}
    bomb = gzip.compress(body("Hello.", **{"x" * 8_000_000: labels}))
    yield Volley("a set question with an 8 MB id, in gzip", post(bomb, b"Content-Encoding: gzip\r\n"), 1)
    text = "The parcel for Nora Lind is late again. " * 100_000
    spans = {"type": "span", "criteria": {"PERSON": None}, "threshold": 0.5}
    yield Volley("four 4 MB texts, for spans", post(body(text, names=spans)), 4)
    yield Volley(
        "four 4 MB texts, cut and answered",
        post(body(text, late={"type": "noul", "overflow": "truncate"})),
        4,
    )
    values = post(body("VALUES", late={"type": "noul"}).replace(b'"VALUES"', b"[%s0]" % (b"[]," * 5_590_000)))
    yield Volley("eight 16 MiB bodies of tiny values", values, 8)
    yield Volley("sixteen 16 MiB uploads that stall", values[:-1], 16, patience=2)


@dataclass
class Latencies:
    short: list[float] = field(default_factory=list)
    probe: list[float] = field(default_factory=list)
    failures: int = 0

    @property
    def usual(self) -> np.typing.NDArray[np.float64]:
        return np.percentile(self.short, (50, 95))

    def __str__(self) -> str:
        median, tail = self.usual * 1e3
        return (
            f"{len(self.short)} short requests: median {median:.1f} ms, 95% within {tail:.1f} ms, slowest "
            f"{max(self.short) * 1e3:.0f} ms; slowest probe {max(self.probe) * 1e3:.0f} ms; "
            f"{self.failures} failed"
        )


async def trickle(
    server: Server, request: bytes, gap: float, until: Callable[[], bool], into: Latencies
) -> None:
    """Send a short request and a probe every `gap` seconds, whether or not the last ones were answered."""

    async def timed(request: bytes, seconds: list[float]) -> None:
        start = time.perf_counter()
        reply = await server.send(request)
        seconds.append(time.perf_counter() - start)
        into.failures += reply.status != 200

    async with asyncio.TaskGroup() as requests:
        while not until():
            for each, seconds in ((request, into.short), (get("/health"), into.probe)):
                requests.create_task(timed(each, seconds))
                await asyncio.sleep(gap / 2)


def after(seconds: float) -> Callable[[], bool]:
    end = time.perf_counter() + seconds
    return lambda: time.perf_counter() >= end


async def costly(server: Server, short: bytes, seconds: float) -> bool:
    start = time.perf_counter()
    for _ in range(10):
        await server.send(short)
    gap = (time.perf_counter() - start) * 0.4  # so they keep the server busy for a quarter of the time
    await trickle(server, short, gap, after(seconds), idle := Latencies())
    print(f"Idle\n  {idle}")
    passed = True
    for volley in volleys():
        beside, statuses, enough = Latencies(), Counter[int | None](), after(seconds)
        with ThreadPoolExecutor(volley.count) as pool:
            while not enough():
                send = partial(server.send_from_thread, volley.request, volley.patience)
                answered = asyncio.gather(
                    *(asyncio.wrap_future(pool.submit(send)) for _ in range(volley.count))
                )
                await trickle(server, short, gap, answered.done, beside)
                statuses.update(await answered)
        ratios, peak = beside.usual / idle.usual, server.megabytes("VmHWM")
        print(f"Beside {volley.name} (statuses: {dict(statuses)})\n  {beside}")
        print(f"  {ratios[0]:.1f} and {ratios[1]:.1f} times idle; the server's peak so far is {peak:.0f} MB")
        passed &= not beside.failures and ratios.max() <= SLOWDOWN and peak < MEGABYTES
    return passed


@dataclass
class Traffic:
    """Requests of several lengths, and what each version of the model answered when idle."""

    server: Server
    requests: Sequence[bytes]
    tolerance: float
    answers: dict[tuple[str, bytes], object] = field(default_factory=dict)

    async def learn_answers(self) -> str:
        """Returns the digest of the model that gave them."""
        for request in self.requests:
            if (reply := await self.server.send(request)).status != 200:
                sys.exit(f"The idle server answered {reply.status}: {reply.body.decode()}")
            self.answers[reply.digest, request] = json.loads(reply.body)
        return reply.digest

    async def ask(self, number: int) -> str:
        request = self.requests[number % len(self.requests)]
        try:
            return self._judge(request, await self.server.send(request))
        except (OSError, asyncio.IncompleteReadError) as error:
            return type(error).__name__

    async def saturate(self, until: Callable[[], bool]) -> Counter[str]:
        """Count the outcomes for clients that each wait for an answer before they ask again."""
        outcomes, numbers = Counter[str](), itertools.count()

        async def client() -> None:
            while not until():
                outcomes.update([await self.ask(next(numbers))])

        await asyncio.gather(*(client() for _ in range(CLIENTS)))
        return outcomes

    def _judge(self, request: bytes, reply: Reply) -> str:
        if reply.status != 200:
            return f"status {reply.status}"
        expected = self.answers.get((reply.digest, request))
        return "correct" if agree(expected, json.loads(reply.body), self.tolerance) else "wrong"


def agree(expected: Any, actual: Any, tolerance: float) -> bool:
    if type(expected) is not type(actual):
        return False
    if isinstance(expected, dict):
        return agree([*expected], [*actual], 0) and agree([*expected.values()], [*actual.values()], tolerance)
    if isinstance(expected, list):
        pairs = zip(expected, actual, strict=False)
        return len(expected) == len(actual) and all(agree(*pair, tolerance) for pair in pairs)
    return bool(abs(expected - actual) <= tolerance if isinstance(expected, float) else expected == actual)


async def overload(traffic: Traffic, seconds: float) -> bool:
    start = time.perf_counter()
    capacity = (await traffic.saturate(after(seconds))).total() / (time.perf_counter() - start)
    rate, quarter = 2 * capacity, max(CLIENTS, round(2 * capacity * seconds))
    start, memory, asked = time.perf_counter(), [], []
    for number in range(4 * quarter):
        await asyncio.sleep(start + number / rate - time.perf_counter())
        asked.append(asyncio.create_task(traffic.ask(number)))
        if (number + 1) % quarter == 0:
            memory.append(traffic.server.megabytes())
    sent = len(asked) / (time.perf_counter() - start)
    outcomes = Counter(await asyncio.gather(*asked))
    print(f"Overload: capacity {capacity:.0f} a second, sent {sent:.0f}: {dict(outcomes)}")
    print("  memory after each quarter:", ", ".join(f"{each:.0f} MB" for each in memory))
    return outcomes.keys() == {"correct", "status 429"} and max(memory) <= GROWTH * memory[0]


async def reloads(traffic: Traffic, bundles: Sequence[Path], count: int) -> bool:
    server, digests = traffic.server, {}
    for bundle in bundles:
        await server.reload(bundle)
        digests[bundle] = await traffic.learn_answers()

    async def keep_reloading() -> int:
        swaps = 0
        for bundle in itertools.islice(itertools.cycle(bundles), count):
            await server.reload(bundle)
            swaps += (await server.send(traffic.requests[0])).digest == digests[bundle]
        return swaps

    start, before, reloading = time.perf_counter(), server.megabytes(), asyncio.create_task(keep_reloading())
    outcomes, swaps = await traffic.saturate(reloading.done), await reloading
    seconds, versions = time.perf_counter() - start, len(set(digests.values()))
    print(f"{swaps} of {count} reloads in {seconds:.0f} s, of {versions} versions: {dict(outcomes)}")
    print(f"  memory before and after: {before:.0f} MB, {server.megabytes():.0f} MB")
    return swaps == count and outcomes.keys() == {"correct"}


async def measure(server: Server, given: argparse.Namespace) -> bool:
    page = json.loads((await server.send(get("/openapi.json"))).body)
    example = page["paths"]["/v1/systemone"]["post"]["requestBody"]["content"]["application/json"]["example"]
    state = example["state"]
    states = [" ".join([state] * times) for times in (1, 2, 5, 10, 30)] if isinstance(state, str) else [state]
    traffic = Traffic(server, [post_json(example | {"state": each}) for each in states], given.tolerance)
    await traffic.learn_answers()
    passed = True
    if "costly" in given.parts:
        passed &= await costly(server, traffic.requests[0], given.seconds)
    if "overload" in given.parts:
        passed &= await overload(traffic, given.seconds)
    if "reloads" in given.parts:
        passed &= await reloads(traffic, [given.other or given.bundle, given.bundle], given.reloads)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("other", type=Path, nargs="?", help="another bundle of the same family")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--seconds", type=float, default=2, help="for each measurement")
    parser.add_argument("--reloads", type=int, default=20)
    parser.add_argument("--tolerance", type=float, default=1e-5, help="on every number; BF16 needs more")
    given = parser.parse_args()
    with started(given.bundle, given.backend) as server:
        passed = asyncio.run(measure(server, given))
    print("Passed" if passed else "FAILED")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
