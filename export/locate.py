"""Finds a checkpoint on disk or on the Hub, and checks the digests that it ships."""

import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from s1rt.runtime.digests import records_of
from s1rt.runtime.documents import as_utf8, read_json, read_text, refuse_lfs_pointer
from s1rt.runtime.errors import CheckpointError, require

_HUB_ID = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:/(?P<subfolder>\w[\w./-]*?))?/?(?:@(?P<revision>\S+))?"
)
_SUMS_LINE = re.compile(r"([0-9a-fA-F]{64}) [ *]?(?:\./)?(.+)")
_READ = ("*.json", "*.safetensors")
"""All that s1rt reads from a checkpoint. Code is never downloaded, let alone run."""


@dataclass(frozen=True)
class Location:
    name: str
    """As the user gave it."""
    folder: Path
    revision: str | None = None
    """The commit, for a Hub id."""

    @property
    def pinned(self) -> str:
        return f"{self.name.partition('@')[0]}@{self.revision}" if self.revision else self.name


def locate(
    name: str, revision: str | None = None, patterns: tuple[str, ...] = (*_READ, "SHA256SUMS")
) -> Location:
    """A folder, or `owner/repo[/subfolder][@revision]`, whose files that match `patterns` are fetched."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's raises for an unknown user)
    if name and path.is_dir():
        if revision:
            raise CheckpointError(f"--revision is for Hub ids, but {name} is a folder. Leave it out.")
        return Location(name, path)
    if name and path.exists():
        raise CheckpointError(f"{name} is a file. Give the folder that holds the checkpoint.")
    match = _HUB_ID.fullmatch(name)
    if not match or (match["subfolder"] and Path(path.parts[0]).exists()):
        raise CheckpointError(
            f"There is no folder {name}. Give a checkpoint's folder, or a Hub id such as owner/model."
        )
    if revision and match["revision"] not in (None, revision):
        raise CheckpointError(f"{name} and --revision {revision} are two revisions. Give only one.")

    hub = require("huggingface_hub", "export")
    under = f"{match['subfolder']}/" if match["subfolder"] else ""
    try:
        snapshot = hub.snapshot_download(
            match["repo"],
            revision=revision or match["revision"],
            allow_patterns=[under + pattern for pattern in patterns],
            ignore_patterns=[f"{under}*/*"],
        )
    except Exception as error:  # the Hub client passes on its HTTP library's exceptions as well as its own
        reason = str(error).strip().partition("\n")[0]
        raise CheckpointError(
            f"There is no folder {name}, and the Hub did not give {match['repo']} ({reason}). "
            "Check the name, the revision and the network; a gated model needs HF_TOKEN."
        ) from error
    if under and not (Path(snapshot) / under).is_dir():
        raise CheckpointError(f"{match['repo']} has no model files in {under}. Check the subfolder's name.")
    return Location(name, Path(snapshot) / under, Path(snapshot).name)


def check_shipped_digests(folder: Path) -> None:
    """Hold the files that s1rt reads to SHA256SUMS and weights.lock.json, where those list them."""
    read = {path.name for pattern in _READ for path in folder.glob(pattern) if path.is_file()}
    listed = [*_sums(folder), *_locked(folder.resolve())]
    found = records_of(folder, read.intersection(name for _, name, _ in listed))
    for listing, name, digest in listed:
        if name not in read:
            # A head in a file of its own is optional, so nothing else would notice its loss.
            if name.endswith(".safetensors") and "/" not in name:
                raise CheckpointError(
                    f"{folder / name} is missing, but {listing} lists it. "
                    "Download it or, if you removed it on purpose, update that list."
                )
        elif found[name].sha256 != digest.lower() and not _only_saved_again(folder / name, digest):
            with (folder / name).open("rb") as file:
                refuse_lfs_pointer(file.read(64), folder / name, CheckpointError)
            raise CheckpointError(
                f"{folder / name} does not match its SHA-256 in {listing}. "
                "Download it again or, if you changed it on purpose, update or remove that list."
            )


def _only_saved_again(path: Path, digest: str) -> bool:
    """Whether a text file matches once its encoding and line ends are undone, which git may have changed."""
    if path.suffix != ".json":
        return False
    return hashlib.sha256(as_utf8(path, CheckpointError)).hexdigest() == digest.lower()


def _sums(folder: Path) -> Iterator[tuple[Path, str, str]]:
    listing = folder / "SHA256SUMS"
    lines = read_text(listing, CheckpointError).splitlines() if listing.is_file() else []
    for number, line in enumerate(map(str.strip, lines), 1):
        if match := _SUMS_LINE.fullmatch(line):
            yield listing, match[2], match[1]
        elif line and not line.startswith("#"):
            raise CheckpointError(
                f"Line {number} of {listing} is not a SHA-256 followed by a file name. Correct or remove it."
            )


@dataclass(frozen=True)
class _LockedFile:
    sha256: str


@dataclass(frozen=True)
class _Artifact:
    name: str
    files: dict[str, _LockedFile]
    role: str = ""


@dataclass(frozen=True)
class _Lock:
    artifacts: list[_Artifact]


def lock_file(folder: Path) -> Path | None:
    """The nearest weights.lock.json. It lies beside its artifacts' folders, and adapters one level deeper."""
    folder = folder.resolve()
    candidates = (holder / "weights.lock.json" for holder in (folder, *folder.parents[:2]))
    return next((path for path in candidates if path.is_file()), None)


def _locked(folder: Path) -> Iterator[tuple[Path, str, str]]:
    if not (listing := lock_file(folder)):
        return
    for artifact in read_json(listing, _Lock, CheckpointError).artifacts:
        inside = listing.parent == folder and artifact.role == "base"
        root = folder if inside else listing.parent / artifact.name
        for name, file in artifact.files.items():
            if (root / name).parent == folder:
                yield listing, Path(name).name, file.sha256
