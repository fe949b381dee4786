"""Opens a bundle: one relocatable folder that holds everything needed to answer requests."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from s1rt.runtime.digests import damaged_files, digest_of, refuse_escaping_paths
from s1rt.runtime.documents import read_json
from s1rt.runtime.errors import BundleError
from s1rt.runtime.manifest import FORMAT, FORMAT_VERSION, GraphFile, Manifest, Variant
from s1rt.runtime.staging import link_or_copy, staged_folder

MANIFEST = "manifest.json"
MODEL = "model"
"""The folder with the family's own files, such as the tokenizer, and the known answer."""
FROZEN = "frozen"
QUALIFICATION = "gpu-qualification.json"
"""Written by `verify` on a GPU. It names the engines by digest, and is the one file outside the manifest."""


@dataclass(frozen=True)
class Header:
    """The keys that every version of every s1rt manifest has."""

    format: str = ""
    version: int = 0
    schema: str = ""
    """What other tools' manifests have in place of `format`."""


def format_of(folder: Path) -> str:
    """The format that a folder's manifest declares; empty if it has none."""
    try:
        header = read_json(folder / MANIFEST, Header, BundleError)
    except BundleError:
        return ""
    return header.format or header.schema


def check_header(folder: Path, format: str, version: int) -> None:
    header = read_json(folder / MANIFEST, Header, BundleError)
    if header.format != format:
        raise BundleError(f"{folder / MANIFEST} does not have the format {format}. Give a folder that does.")
    if header.version > version:
        raise BundleError(
            f"{folder} has format version {header.version}; this s1rt reads {version}. Upgrade s1rt."
        )


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: str | PathLike[str]) -> "Bundle":
        """Read the manifest. `check` tests the other files."""
        folder = Path(path)
        if not (folder / MANIFEST).is_file():
            reason = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
            raise BundleError(
                f"{folder} is not a bundle: {reason}. Make one with `s1rt compile CHECKPOINT -o BUNDLE`."
            )
        check_header(folder, FORMAT, FORMAT_VERSION)
        manifest = read_json(folder / MANIFEST, Manifest, BundleError)
        refuse_escaping_paths(folder, manifest.files)
        return cls(folder, manifest)

    def check(self, names: Iterable[str]) -> None:
        """Fail unless these files match their digests."""
        wanted = set(names)
        if unlisted := wanted - self.manifest.files.keys():
            raise BundleError(
                f"{self.folder} does not hold {min(unlisted)}. "
                "If it was slimmed for another backend, use the full bundle."
            )
        if damage := damaged_files(self.folder, {name: self.manifest.files[name] for name in sorted(wanted)}):
            raise BundleError(f"{self.folder} is damaged: {'; '.join(damage)}. Copy or compile it again.")

    @property
    def size(self) -> int:
        return sum(record.size for record in self.manifest.files.values())

    def graphs(self, variant: Variant) -> dict[str, GraphFile]:
        return {graph.name: graph.variants[variant] for graph in self.manifest.graphs}

    def graph_files(self, variant: Variant) -> list[str]:
        return [name for graph in self.graphs(variant).values() for name in (graph.path, *graph.weights)]

    def graph_digest(self, graph: GraphFile) -> str:
        """Identifies a graph together with its weights."""
        return digest_of([self.manifest.files[name].sha256 for name in (graph.path, *graph.weights)])

    def files_under(self, folder: str) -> list[str]:
        return [name for name in self.manifest.files if name.startswith(f"{folder}/")]

    @contextlib.contextmanager
    def rewritten(self, target: Path, keep: Iterable[str]) -> Iterator[Path]:
        """Yield a folder with links to the files in `keep`. It replaces `target` once it has a manifest."""
        with staged_output(target, FORMAT) as staging:
            for name in keep:
                link_or_copy(self.folder / name, staging / name)
            yield staging


@contextlib.contextmanager
def staged_output(target: Path, format: str) -> Iterator[Path]:
    """Stage a folder that replaces `target`, unless that holds something other than earlier output.

    The caller writes the manifest last, so that the folder of an interrupted run does not load.
    """
    _refuse_foreign(target, format)
    with staged_folder(target) as staging:
        yield staging
        _refuse_foreign(target, format)


@dataclass(frozen=True)
class _Listing:
    files: dict[str, object]


def _refuse_foreign(target: Path, format: str) -> None:
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    if format_of(target) != format:
        raise BundleError(f"{target} exists and is not an earlier output ({format}). Choose another path.")
    listed = {MANIFEST, *read_json(target / MANIFEST, _Listing, BundleError).files}
    files = (path for path in target.rglob("*") if path.is_symlink() or not path.is_dir())
    present = (path.relative_to(target).as_posix() for path in files)
    if strays := sorted(set(present) - listed - {QUALIFICATION}):
        raise BundleError(
            f"Replacing {target} would delete {strays[0]}, which is not part of it. Move that first."
        )
