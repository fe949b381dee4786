"""Opens a checkpoint of any family."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from s1rt.export.families import choose_reader
from s1rt.export.locate import Location, locate
from s1rt.export.lora import ADAPTER_CONFIG
from s1rt.export.source import Contents, Extras, weights_digest
from s1rt.runtime.cua.config import Modality
from s1rt.runtime.documents import read_settings
from s1rt.runtime.errors import CheckpointError
from s1rt.runtime.families import Family, family_named
from s1rt.runtime.manifest import FORMAT, Source
from s1rt.runtime.outputs import MANIFEST, format_of
from s1rt.runtime.plan import Planner


@dataclass(frozen=True)
class Checkpoint:
    family: Family
    location: Location
    extras: Extras
    contents: Contents
    planner: Planner

    @property
    def source(self) -> Source:
        digest = weights_digest(self.contents.graphs)
        adapter = self.extras.adapter.pinned if self.extras.adapter else None
        return Source(self.location.name, self.location.revision, adapter, digest)


@dataclass(frozen=True)
class _Config:
    model_type: str = ""
    quantization_config: object = None


def open_checkpoint(
    name: str,
    *,
    adapter: str | None = None,
    revision: str | None = None,
    max_pixels: int | None = None,
    family: str | None = None,
    modality: Modality | None = None,
) -> Checkpoint:
    """Find, download and check a checkpoint. Its weights come last, once its small files have passed."""
    location = locate(name, revision)
    model_type = _model_type(location)
    extras = Extras(locate(adapter) if adapter else None, max_pixels, modality)
    reader = choose_reader(location, model_type, extras, family)
    return _opened(family_named(reader.family), location, extras, reader.read(location, extras))


def _opened(family: Family, location: Location, extras: Extras, contents: Contents) -> Checkpoint:
    with _temporary_model_folder(contents) as folder:
        planner = family.open_planner(
            folder, [graph.name for graph in contents.graphs], **family.frozen_options
        )
    return Checkpoint(family, location, extras, contents, planner)


def write_model_files(contents: Contents, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for name, content in contents.model_files.items():
        (folder / name).write_bytes(content)


@contextlib.contextmanager
def _temporary_model_folder(contents: Contents) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        write_model_files(contents, Path(folder))
        yield Path(folder)


def _model_type(location: Location) -> str:
    path = location.file("config.json")
    if not path.is_file():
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
