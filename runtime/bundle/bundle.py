"""Opens a bundle: one relocatable folder that holds everything needed to answer requests."""

from collections.abc import Iterable
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from s1rt.runtime.bundle.formats import FAILED, MANIFEST
from s1rt.runtime.bundle.manifest import EngineKind, GraphFile, Manifest, Variant
from s1rt.runtime.bundle.manifest_file import read_manifest
from s1rt.runtime.bundle.precision import Precision
from s1rt.runtime.bundle.reference import Reference, pulled_folder
from s1rt.runtime.errors import BackendError, BundleError
from s1rt.runtime.files.digests import damaged_files, digest_of, refuse_escaping_paths

MODEL = "model"
"""The folder with the family's own files, such as the tokenizer, and the known answer."""
KNOWN_ANSWER = f"{MODEL}/known-answer.json"
FROZEN = "frozen"


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: str | PathLike[str]) -> "Bundle":
        """Read the manifest of a folder, or pull a reference and read its. `check` tests the other files."""
        folder = reference.cached() if (reference := Reference.parse(path)) else Path(path)
        if not (folder / MANIFEST).is_file():
            if folder.is_file():
                raise BundleError(
                    f"{folder} is not a bundle, and holds no reference. "
                    "Give a bundle's folder, or a file with what `s1rt push` printed."
                )
            reason = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
            raise BundleError(
                f"{folder} is not a bundle: {reason}. Make one with `s1rt compile CHECKPOINT -o BUNDLE`."
            )
        manifest = read_manifest(folder)
        refuse_escaping_paths(folder, manifest.files)
        return cls(folder, manifest)

    def check(self, names: Iterable[str]) -> None:
        """Fail unless these files match their digests."""
        wanted = set(names)
        if unlisted := wanted - self.manifest.files.keys():
            raise BundleError(
                f"{self.folder} does not hold {min(unlisted)}. "
                "If it was slimmed for another backend or precision, use the full bundle."
            )
        if damage := damaged_files(self.folder, {name: self.manifest.files[name] for name in sorted(wanted)}):
            is_pulled = self.folder.parent.parent == pulled_folder()
            remedy = "Delete that folder, and it is pulled again" if is_pulled else "Copy or compile it again"
            raise BundleError(f"{self.folder} is damaged: {'; '.join(damage)}. {remedy}.")

    @property
    def is_slim(self) -> bool:
        return not self.files_under(FROZEN) or not any(name.endswith(".onnx") for name in self.manifest.files)

    def refuse_if_failed(self) -> None:
        if (self.folder / FAILED).exists():
            raise BundleError(
                f"{self.folder} failed verification, and was kept only for inspection. "
                f"`s1rt verify` shows why. To use it all the same, delete its {FAILED}."
            )

    @property
    def size(self) -> int:
        return sum(record.size for record in self.manifest.files.values())

    def graphs(self, variant: Variant, kind: EngineKind = "staged") -> dict[str, GraphFile]:
        """The graphs of a pass that have this variant, in running order."""
        order = self.manifest.running_order(kind)
        return {graph.name: graph.variants[variant] for graph in order if variant in graph.variants}

    def engine_graphs(self, kind: EngineKind) -> dict[str, GraphFile]:
        """The graphs that engines of this kind are built from: all that a pass runs, but for the mixers."""
        mixers = {graph.name for graph in self.manifest.split_graphs if graph.mixer}
        return {name: graph for name, graph in self.graphs("bf16", kind).items() if name not in mixers}

    def require_variant(self, variant: Variant, kind: EngineKind = "staged") -> None:
        """Fail unless every graph of a pass has this variant."""
        for graph in self.manifest.running_order(kind):
            if variant not in graph.variants:
                raise BackendError(
                    f"The graph {graph.name} has no {variant} variant. Export the bundle again."
                )

    def require_int8(self) -> None:
        if not self.graphs("int8"):
            raise BackendError("The bundle has no INT8 graphs. Compile or export it with `--precision int8`.")

    def holds(self, variant: Variant) -> bool:
        """Say whether this variant was exported, and has not been slimmed away."""
        files = self.graph_files(variant)
        return bool(files) and self.manifest.files.keys() >= set(files)

    def graph_files(self, variant: Variant, kind: EngineKind = "staged") -> list[str]:
        files = (
            name for graph in self.graphs(variant, kind).values() for name in (graph.path, *graph.weights)
        )
        return list(dict.fromkeys(files))

    def graph_digest(self, graph: GraphFile) -> str:
        """Identifies a graph together with its weights."""
        return digest_of([self.manifest.files[name].sha256 for name in (graph.path, *graph.weights)])

    def files_under(self, folder: str) -> list[str]:
        return [name for name in self.manifest.files if name.startswith(f"{folder}/")]


def model_digest(manifest: Manifest, precision: Precision) -> str:
    """Hash the weights, the family's own files (calibration, tokenizer, settings) and the precision.

    In INT8, the weights are also the quantised ones, which depend on the requests that smoothed them.
    Slimming a bundle or building its engines again leaves the digest as it is.
    """
    quantised = {
        name
        for graph in manifest.graphs
        if precision == Precision.INT8 and "int8" in graph.variants
        for name in graph.variants["int8"].weights
    }
    own_files = {
        name: record.sha256
        for name, record in manifest.files.items()
        if name in quantised or (name.startswith(f"{MODEL}/") and name != KNOWN_ANSWER)
    }
    return digest_of(manifest.family, manifest.source.digest, own_files, precision)
