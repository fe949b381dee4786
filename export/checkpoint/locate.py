"""Finds a checkpoint on disk or on the Hub. A file is downloaded and hashed only when a reader asks."""

import contextlib
import errno
import glob
import logging
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from s1rt.export.checkpoint.checksums import LOCK, LOCK_LEVELS, SUMS, check_listed, lock_file
from s1rt.runtime.errors import CheckpointError, require
from s1rt.runtime.files.digests import records_of
from s1rt.runtime.files.text import valid_unicode

_HUB_ID = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:/(?P<subfolder>\w[\w./-]*?))?/?(?:@(?P<revision>\S+))?"
)
ADAPTER_CONFIG = "adapter_config.json"
LAYA_CONFIG = "rl_agent_config.json"
_CONFIGS = ("config.json", ADAPTER_CONFIG, LAYA_CONFIG)
_UNWRITABLE = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR)


@dataclass(frozen=True)
class Location:
    name: str
    """As the user gave it."""
    folder: Path
    revision: str | None = None
    """The commit, for a Hub id."""
    repo: str | None = None
    subfolder: PurePosixPath = field(default_factory=PurePosixPath)
    _fetched: set[str] = field(default_factory=set, compare=False)
    _digests: dict[str, str] = field(default_factory=dict, compare=False)

    @property
    def pinned(self) -> str:
        return f"{self.label}@{self.revision}" if self.revision else self.label

    @property
    def label(self) -> str:
        """A name for what lies here, which gives away no folder above it."""
        return str(self.repo / self.subfolder) if self.repo else valid_unicode(self.folder.resolve().name)

    @property
    def lock(self) -> Path | None:
        """The weights.lock.json that may list these files. On the Hub, it lies inside the repository."""
        return lock_file(self.folder, len(self.subfolder.parts) if self.repo else LOCK_LEVELS)

    def fetch(self, *names: str) -> None:
        """Download those of these files that exist, and hold them to the digests that ship with them."""
        if not (new := [name for name in names if name not in self._fetched]):
            return
        self.download(map(glob.escape, new))
        check_listed(self.folder, self.lock, new, self.sha256)
        self._fetched.update(new)

    def file(self, name: str) -> Path:
        """Fetch one file and return its path, which does not exist if the checkpoint lacks it."""
        self.fetch(name)
        return self.folder / name

    def within(self, name: str) -> "Location":
        return Location(
            f"{self.name}/{name}", self.folder / name, self.revision, self.repo, self.subfolder / name
        )

    def download(self, patterns: Iterable[str]) -> None:
        if self.repo:
            _snapshot(self.repo, self.revision, [str(self.subfolder / pattern) for pattern in patterns])

    def refuse_gguf(self) -> None:
        """Fail if GGUF files lie here, to explain why the files of transformers do not. Downloads nothing."""
        names = [path.name for path in self.folder.glob("*")]
        if self.repo:
            with contextlib.suppress(Exception):  # the caller has another error to raise
                names += require("huggingface_hub", "export").list_repo_files(
                    self.repo, revision=self.revision
                )
        if any(map(_is_gguf, names)):
            raise _gguf_error(self.name)

    def sha256(self, names: Iterable[str]) -> dict[str, str]:
        """Hash files that have been fetched, each at most once."""
        wanted = set(names)
        records = records_of(self.folder, wanted - self._digests.keys())
        self._digests.update({name: record.sha256 for name, record in records.items()})
        return {name: self._digests[name] for name in wanted}


def locate(name: str, revision: str | None = None) -> Location:
    """Find a folder, or pin `owner/repo[/subfolder][@revision]` to a commit."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's raises for an unknown user)
    if name and path.is_dir():
        if revision:
            raise CheckpointError(f"--revision is for Hub ids, but {name} is a folder. Leave it out.")
        return Location(name, path)
    if _is_gguf(name):
        raise _gguf_error(name)
    if name and path.exists():
        raise CheckpointError(f"{name} is a file. Give the folder that holds the checkpoint.")
    match = _HUB_ID.fullmatch(name)
    if not match or (match["subfolder"] and Path(path.parts[0]).exists()):
        raise CheckpointError(
            f"There is no folder {name}. Give a checkpoint's folder, or a Hub id such as owner/model."
        )
    if revision and match["revision"] not in (None, revision):
        raise CheckpointError(f"{name} and --revision {revision} are two revisions. Give only one.")

    repo, subfolder = match["repo"], PurePosixPath(match["subfolder"] or "")
    locks = [holder / LOCK for holder in (subfolder, *subfolder.parents[:LOCK_LEVELS])]
    first = [*(subfolder / file for file in (*_CONFIGS, SUMS)), *locks]
    snapshot = _snapshot(repo, revision or match["revision"], list(map(str, first)))
    _require_listing(repo, snapshot.name)
    return Location(name, snapshot / subfolder, snapshot.name, repo, subfolder)


def _require_listing(repo: str, commit: str) -> None:
    """Offline, the client returns whatever its cache holds. Only with a listing does it miss the rest."""
    try:
        require("huggingface_hub", "export").get_cached_repo_tree(repo, revision=commit)
    except require("huggingface_hub.errors", "export").CachedRepoTreeNotFoundError as error:
        raise CheckpointError(
            f"The Hub cannot be reached, and its cache may hold only a part of {repo}. "
            "Run this once with the network, or give a folder that has all of the checkpoint."
        ) from error


def _is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def _gguf_error(name: str) -> CheckpointError:
    return CheckpointError(
        f"{name} is a GGUF model, which s1rt does not read. Give the checkpoint that it was made from."
    )


def _snapshot(repo: str, revision: str | None, patterns: list[str]) -> Path:
    hub = require("huggingface_hub", "export")
    # Most of what is asked for is optional, and the client warns of each request that matches no file.
    logging.getLogger("huggingface_hub._snapshot_download").addFilter(_unless_nothing_matched)
    quiet = require("huggingface_hub.utils", "export").disable_progress_bars
    weights = any(pattern.endswith(".safetensors") for pattern in patterns)
    try:
        with contextlib.nullcontext() if weights else quiet():
            return Path(hub.snapshot_download(repo, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the Hub client passes on its HTTP library's exceptions as well as its own
        if isinstance(error, OSError) and error.errno in _UNWRITABLE:
            raise CheckpointError(
                f"Cannot download {repo} to {hub.constants.HF_HUB_CACHE}: {error.strerror}. "
                "Name a writable folder with enough room in HF_HOME."
            ) from error
        reason = str(error).strip().partition("\n")[0]
        raise CheckpointError(
            f"There is no folder {repo}, and the Hub did not give it ({reason}). "
            "Check the name, the revision and the network; a gated model needs HF_TOKEN."
        ) from error


def _unless_nothing_matched(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith("No files matched")
