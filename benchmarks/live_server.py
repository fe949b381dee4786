"""`s1rt serve` as a process on a loopback port, driven as an operator and a client would. It needs Linux."""

import asyncio
import contextlib
import json
import re
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryDirectory


@dataclass(frozen=True)
class Reply:
    status: int
    digest: str
    body: bytes


def post(body: bytes, headers: bytes = b"") -> bytes:
    """Write a request by hand, as an HTTP library would take the cores that the server needs."""
    head = b"POST /v1/systemone HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    return b"%s%sContent-Length: %d\r\n\r\n%s" % (head, headers, len(body), body)


def post_json(value: object) -> bytes:
    return post(json.dumps(value).encode())


def get(path: str) -> bytes:
    return f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()


class Server:
    def __init__(self, process: subprocess.Popen[str], link: Path) -> None:
        self._process, self._link = process, link
        self._lines: SimpleQueue[str | None] = SimpleQueue()
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()
        self._port = int(re.findall(r"Listening on \S+:(\d+)", self._log_until("Ready."))[0])

    def megabytes(self, field: str = "VmRSS") -> float:
        """Read the resident memory, or with "VmHWM" its peak."""
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return int(status.partition(f"{field}:")[2].split()[0]) * 1024 / 1e6

    async def reload(self, bundle: Path) -> None:
        """Switch the served link to a bundle, and wait until the server has swapped to it."""
        self._link.unlink()
        self._link.symlink_to(bundle.absolute())
        self._process.send_signal(signal.SIGHUP)
        await asyncio.to_thread(self._log_until, "Reloaded.")

    async def send(self, request: bytes) -> Reply:
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        with contextlib.closing(writer):
            writer.write(request)
            head = (await reader.readuntil(b"\r\n\r\n")).decode().lower()
            headers = dict(re.findall(r"\n(\S+): ([^\r]*)", head))
            body = await reader.readexactly(int(headers["content-length"]))
            return Reply(int(head.split()[1]), headers.get("x-model-digest", ""), body)

    def send_from_thread(self, request: bytes, patience: float) -> int | None:
        """Return the status, or None if none comes in time. Copying nothing, it delays no other client."""
        with socket.create_connection(("127.0.0.1", self._port)) as connection:
            connection.sendall(request)
            connection.settimeout(patience)
            with contextlib.suppress(TimeoutError), connection.makefile("rb") as reply:
                return int(reply.readline().split()[1])
        return None

    def stop(self) -> None:
        self._process.terminate()
        self._reader.join()

    def _read_log(self) -> None:
        for line in self._process.stderr or ():
            self._lines.put(line)
        self._lines.put(None)

    def _log_until(self, wanted: str) -> str:
        log = ""
        while line := self._lines.get():
            log += line
            if line.rstrip().endswith(wanted):
                return log
            if "The reload failed" in line:
                break
        sys.exit(log)


@contextlib.contextmanager
def started(bundle: Path, backend: str) -> Iterator[Server]:
    with TemporaryDirectory() as folder:
        (link := Path(folder, "current")).symlink_to(bundle.absolute())
        command = [sys.executable, "-m", "s1rt", "serve", str(link), "--backend", backend, "--port", "0"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                yield (server := Server(process, link))
                server.stop()
            finally:
                process.kill()
