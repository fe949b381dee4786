"""Opens a checkpoint of any family."""

import contextlib
import pkgutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from s1rt.export.locate import Location, check_shipped_digests, locate
from s1rt.export.source import Contents, Extras
from s1rt.runtime.digests import digest_of
from s1rt.runtime.documents import read_json
from s1rt.runtime.errors import CheckpointError
from s1rt.runtime.families import FAMILIES, Family
from s1rt.runtime.manifest import FORMAT, Source
from s1rt.runtime.outputs import format_of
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
        digest = digest_of({graph.name: graph.digests for graph in self.contents.graphs})
        adapter = self.extras.adapter.pinned if self.extras.adapter else None
        return Source(self.location.name, self.location.revision, adapter, digest)


@dataclass(frozen=True)
class _Config:
    model_type: str = ""


def open_checkpoint(
    name: str, *, adapter: str | None = None, revision: str | None = None, max_pixels: int | None = None
) -> Checkpoint:
    """Find, download and check a checkpoint. Its tensors are read later, a slab at a time."""
    # The config comes first, so that an unsupported model is refused before its weights are downloaded.
    found = locate(name, revision, patterns=("config.json",))
    family = _family_of(found)
    extras = Extras(locate(adapter) if adapter else None, max_pixels)
    location = replace(locate(found.pinned), name=name)  # a branch may have moved on meanwhile
    for each in filter(None, (location, extras.adapter)):
        check_shipped_digests(each.folder)
    contents: Contents = pkgutil.resolve_name(family.checkpoint_reader)(location.folder, extras)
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


def _family_of(location: Location) -> Family:
    config = location.folder / "config.json"
    if not config.is_file():
        hint = "Give the folder that holds it."
        if format_of(location.folder) == FORMAT:
            hint = "It is a bundle already: use `s1rt build` or `s1rt verify` on it."
        elif (location.folder / "adapter_config.json").is_file():
            hint = "It is an adapter: give the base model, and this with --adapter."
        raise CheckpointError(f"{location.name} is not a checkpoint, since it has no config.json. {hint}")
    model_type = read_json(config, _Config, CheckpointError).model_type
    for family in FAMILIES:
        if family.model_type == model_type:
            return family
    supported = " and ".join(f"{family.model_type} ({family.name})" for family in FAMILIES)
    raise CheckpointError(
        f"{location.name} has the model type {model_type!r}. "
        f"s1rt compiles decoders with a Qwen3.5 backbone: {supported}."
    )
