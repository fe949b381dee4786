"""Opens a bundle: one relocatable folder that holds everything needed to answer requests."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from s1rt.runtime.digests import damaged_files, digest_of, refuse_escaping_paths
from s1rt.runtime.documents import read_json
from s1rt.runtime.errors import BundleError
from s1rt.runtime.manifest import FORMAT, FORMAT_VERSION, GraphFile, Manifest, Variant
from s1rt.runtime.outputs import MANIFEST, check_header, staged_output, unlisted_files
from s1rt.runtime.staging import StorageError, link_or_copy

MODEL = "model"
"""The folder with the family's own files, such as the tokenizer, and the known answer."""
FROZEN = "frozen"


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
    def is_slim(self) -> bool:
        return not self.files_under(FROZEN)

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

    def require_writable(self) -> None:
        """Fail unless the bundle can be rewritten in its place."""
        folder = self.folder.resolve()
        if locked := [path for path in (folder, folder.parent) if not os.access(path, os.W_OK)]:
            raise StorageError(
                f"The bundle cannot be changed, as {locked[0]} is read-only. "
                "Use a copy: `cp -rL --no-preserve=mode BUNDLE COPY`."
            )

    @contextlib.contextmanager
    def rewritten(self, target: Path, keep: Iterable[str]) -> Iterator[Path]:
        """Yield a folder with links to the files in `keep`. It replaces `target` once it has a manifest.

        In its own place, a bundle also keeps its symbolic links as they are, and the files that others put
        in it. A snapshot in the Hub's cache has both.
        """
        if in_place := target.resolve() == self.folder.resolve():
            self.require_writable()
        carried = unlisted_files(self.folder) if in_place else set()
        with staged_output(target, FORMAT, carried) as staging:
            for name in {*keep, *carried}:
                source, copy = self.folder / name, staging / name
                if in_place and source.is_symlink():
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    copy.symlink_to(source.readlink())
                else:
                    link_or_copy(source, copy)
            yield staging
