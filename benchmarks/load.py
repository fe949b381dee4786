"""Overloads `s1rt serve`: every request must be answered correctly or refused with 429, in flat memory.

    python -m benchmarks.load BUNDLE [--requests 10000] [--backend cpu]

It starts a server of its own on a loopback port, measures its capacity, and then sends requests at twice that
rate, whether or not earlier ones have been answered. Exits 1 if a check fails. It needs Linux, for memory.
"""

import argparse
import asyncio
import contextlib
import json
import re
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from s1rt.engines.verify.compare import differences
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.families.registry import family_named
from s1rt.runtime.loading import open_planner

_CLIENTS = 32
"""Enough to fill every pass, and too few to fill the queue."""
_GROWTH = 1.05
"""The most that memory may grow from the first quarter of the run to its end."""


@dataclass(frozen=True)
class Server:
    port: int
    pid: int

    @property
    def megabytes(self) -> float:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.partition("VmRSS:")[2].split()[0]) * 1024 / 1e6

    async def post(self, body: bytes) -> tuple[int, bytes]:
        """On a bare socket, as an HTTP library would take the cores that the server needs."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        with contextlib.closing(writer):
            writer.write(
                b"POST /v1/systemone HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
                b"Content-Length: %d\r\n\r\n%s" % (len(body), body)
            )
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            length = int(head.partition(b"content-length:")[2].split()[0])
            return int(head.split()[1]), await reader.readexactly(length)


@dataclass(frozen=True)
class Case:
    body: bytes
    answer: object
    """What the idle server gave."""


@contextlib.contextmanager
def started(bundle: Path, backend: str) -> Iterator[Server]:
    command = [sys.executable, "-m", "s1rt", "serve", str(bundle), "--backend", backend, "--port", "0"]
    with (
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process,
        ThreadPoolExecutor() as pool,
    ):
        try:
            log, lines = "", process.stderr or ()
            for line in lines:
                log += line
                if line.startswith("Ready"):
                    break
            else:
                sys.exit(log)
            pool.submit(sys.stderr.writelines, lines)
            yield Server(int(re.findall(r"Listening on \S+:(\d+)", log)[0]), process.pid)
        finally:
            process.terminate()


async def capacity(server: Server, cases: Sequence[Case], seconds: float) -> float:
    """Answers a second, for clients that each wait for one before they ask again."""
    start, answered = time.perf_counter(), 0

    async def client(turn: int) -> None:
        nonlocal answered
        while time.perf_counter() < start + seconds:
            turn += 1
            status, _ = await server.post(cases[turn % len(cases)].body)
            answered += status == 200

    await asyncio.gather(*map(client, range(_CLIENTS)))
    return answered / (time.perf_counter() - start)


async def overload(server: Server, cases: Sequence[Case], count: int, rate: float, tolerance: float) -> bool:
    seconds: dict[str, list[float]] = {}
    memory: list[float] = []

    async def ask(case: Case) -> None:
        sent = time.perf_counter()
        try:
            status, reply = await server.post(case.body)
            outcome = "refused with 429" if status == 429 else f"status {status}"
            if status == 200:
                outcome = (
                    "wrong" if any(differences(case.answer, json.loads(reply), tolerance)) else "correct"
                )
        except (OSError, asyncio.IncompleteReadError) as error:
            outcome = type(error).__name__
        seconds.setdefault(outcome, []).append(time.perf_counter() - sent)

    start, quarters = time.perf_counter(), Counter(count * n // 4 for n in range(4))
    async with asyncio.TaskGroup() as requests:
        for number in range(count):
            await asyncio.sleep(start + number / rate - time.perf_counter())
            memory += [server.megabytes for _ in range(quarters[number])]
            requests.create_task(ask(cases[number % len(cases)]))
        print(f"Sent {count:,} requests at {count / (time.perf_counter() - start):.0f} a second")
    memory.append(server.megabytes)

    for outcome, times in sorted(seconds.items()):
        median, tail = statistics.median(times), sorted(times)[len(times) * 99 // 100]
        print(f"{len(times):7,} {outcome}: median {median * 1e3:,.0f} ms, 99% within {tail * 1e3:,.0f} ms")
    print("Server memory at the start and after each quarter:", ", ".join(f"{m:.0f} MB" for m in memory))
    return seconds.keys() == {"correct", "refused with 429"} and max(memory[1:]) <= _GROWTH * memory[1]


async def measure(
    server: Server, bodies: Sequence[bytes], count: int, seconds: float, tolerance: float
) -> bool:
    cases = []
    for body in bodies:
        status, reply = await server.post(body)
        if status != 200:
            sys.exit(f"The idle server answered {status}: {reply.decode()}")
        cases.append(Case(body, json.loads(reply)))
    rate = await capacity(server, cases, seconds)
    print(f"Capacity: {rate:.0f} requests a second")
    return await overload(server, cases, count, 2 * rate, tolerance)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--seconds", type=float, default=10, help="for measuring the capacity")
    parser.add_argument(
        "--tolerance", type=float, default=1e-5, help="on every number; BF16 engines need more"
    )
    given = parser.parse_args()
    bundle = Bundle.open(given.bundle)
    samples = family_named(bundle.manifest.family).samples("standard", open_planner(bundle))
    bodies = [json.dumps(body).encode() for body in samples.values()]
    with started(given.bundle, given.backend) as server:
        passed = asyncio.run(measure(server, bodies, given.requests, given.seconds, given.tolerance))
    print("Passed" if passed else "FAILED")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
