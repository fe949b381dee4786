"""A stand-in for the Hub on a loopback port, which the real client downloads from."""

import contextlib
import hashlib
import json
import re
import shutil
import threading
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

COMMIT = "c0ffee" * 6 + "abcd"
_API = re.compile(r"/api/models/(?P<repo>[^/]+/[^/]+)(?:/(?P<kind>revision|tree)/(?P<revision>[^/]+))?")
_FILE = re.compile(r"/(?P<repo>[^/]+/[^/]+)/resolve/[^/]+/(?P<name>.+)")


class Hub(ThreadingHTTPServer):
    """`repos` maps Hub ids to folders. Every revision is the one commit."""

    def __init__(self, repos):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repos, self.revisions, self.downloaded = repos, [], set()
        self.url = f"http://127.0.0.1:{self.server_port}"


@contextlib.contextmanager
def serving_hub(repos):
    with Hub(repos) as hub:
        thread = threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True)
        thread.start()
        try:
            yield hub
        finally:
            hub.shutdown()


@contextlib.contextmanager
def hub_for_client(repos, downloads):
    """Serve a Hub, and point this process's client at it."""
    from huggingface_hub import constants

    with serving_hub(repos) as hub, pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "ENDPOINT", hub.url)
        patch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        patch.setattr(constants, "HF_HUB_CACHE", str(downloads))
        yield hub


@cache
def _digest(path):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha1").hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        route = urlsplit(self.path).path
        match = _API.fullmatch(route) or _FILE.fullmatch(route)
        folder = self.server.repos.get(match["repo"]) if match else None
        if folder is None:
            self._head(404, 0, {"X-Error-Code": "RepoNotFound"})
        elif match.re is _FILE:
            self._send_file(match["repo"], folder, unquote(match["name"]))
        elif match["kind"] == "tree":
            files = (path for path in folder.rglob("*") if path.is_file())
            self._send_json(
                [
                    {
                        "type": "file",
                        "path": str(p.relative_to(folder)),
                        "size": p.stat().st_size,
                        "oid": _digest(p),
                    }
                    for p in files
                ]
            )
        else:
            self.server.revisions.append((match["repo"], unquote(match["revision"] or "main")))
            self._send_json({"id": match["repo"], "sha": COMMIT})

    do_HEAD = do_GET

    def log_message(self, *_):
        pass

    def _send_file(self, repo, folder, name):
        path = folder / name
        self._head(200, path.stat().st_size, {"X-Repo-Commit": COMMIT, "ETag": f'"{_digest(path)}"'})
        if self.command == "GET":
            self.server.downloaded.add(f"{repo}/{name}")
            with path.open("rb") as file:
                shutil.copyfileobj(file, self.wfile)

    def _send_json(self, value):
        body = json.dumps(value).encode()
        self._head(200, len(body), {"Content-Type": "application/json"})
        self.wfile.write(body)

    def _head(self, status, length, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": length}.items():
            self.send_header(name, value)
        self.end_headers()
