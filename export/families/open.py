"""Opens a checkpoint of any family."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from os import PathLike, fspath
from pathlib import Path

from s1rt.export.checkpoint.graphs import weights_digest
from s1rt.export.checkpoint.locate import ADAPTER_CONFIG, LAYA_CONFIG, Location, locate
from s1rt.export.families.adapter_files import require_base_files
from s1rt.export.families.contract import CheckpointOptions, ExportableModel
from s1rt.export.families.registry import CUA, choose_reader
from s1rt.runtime.bundle.formats import MANIFEST, format_of
from s1rt.runtime.bundle.manifest import FORMAT, Source
from s1rt.runtime.errors import CheckpointError
from s1rt.runtime.families.contract import Family
from s1rt.runtime.families.cua.config import Modality
from s1rt.runtime.families.registry import family_named
from s1rt.runtime.files.text import read_settings
from s1rt.runtime.plan import Planner


@dataclass(frozen=True)
class Checkpoint:
    family: Family[Planner]
    location: Location
    options: CheckpointOptions
    model: ExportableModel
    planner: Planner

    @property
    def source(self) -> Source:
        digest = weights_digest(self.model.graphs)
        adapter = self.options.adapter.pinned if self.options.adapter else None
        return Source(self.location.label, self.location.revision, adapter, digest)


@dataclass(frozen=True)
class _Config:
    model_type: str = ""
    quantization_config: object = None


def open_checkpoint(
    name: str | PathLike[str],
    *,
    adapter: str | PathLike[str] | None = None,
    revision: str | None = None,
    max_pixels: int | None = None,
    family: str | None = None,
    modality: Modality | None = None,
) -> Checkpoint:
    """Find, download and check a checkpoint. Its weights come last, once its small files have passed."""
    location = locate(fspath(name), revision)
    model_type = _model_type(location)
    options = CheckpointOptions(locate(fspath(adapter)) if adapter else None, max_pixels, modality)
    reader = choose_reader(location, model_type, options, family)
    if options.adapter and not (reader is CUA and reader.recognises(location, options)):  # a published one
        require_base_files(location, options.adapter)
    return _opened(family_named(reader.family), location, options, reader.read(location, options))


def _opened(
    family: Family[Planner], location: Location, options: CheckpointOptions, model: ExportableModel
) -> Checkpoint:
    with _temporary_model_folder(model) as folder:
        planner = family.open_planner(folder, [graph.name for graph in model.graphs], **family.frozen_options)
    return Checkpoint(family, location, options, model, planner)


def write_model_files(model: ExportableModel, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for name, content in model.model_files.items():
        (folder / name).write_bytes(content)


@contextlib.contextmanager
def _temporary_model_folder(model: ExportableModel) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        write_model_files(model, Path(folder))
        yield Path(folder)


def _model_type(location: Location) -> str:
    if (location.folder / LAYA_CONFIG).is_file():  # a fine-tune has no config.json
        return "laya"
    path = location.file("config.json")
    if not path.is_file():
        location.refuse_gguf()
        hint = "Give the folder that holds it."
        location.download([MANIFEST])
        if format_of(location.folder) == FORMAT:
            hint = "It is a bundle already: use `s1rt build` or `s1rt verify` on it."
        elif (location.folder / ADAPTER_CONFIG).is_file():
            hint = "It is an adapter: give the base model, and this with --adapter."
        raise CheckpointError(f"{location.name} is not a checkpoint, since it has no config.json. {hint}")
    config = read_settings(path, _Config)
    if config.quantization_config:
        raise CheckpointError(f"{location.name} is quantised. Give the checkpoint that it was made from.")
    return config.model_type
