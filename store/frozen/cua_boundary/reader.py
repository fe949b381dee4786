"""Reads a boundary dump, ours or the reference workers', and refuses one that contradicts itself."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import get_args

import numpy as np

from s1rt.runtime.api.json_checks import quoted
from s1rt.runtime.bundle.formats import MANIFEST, Header
from s1rt.runtime.errors import BundleError, CheckpointError, RequestError, require
from s1rt.runtime.families.cua.config import HIGHEST_MAX_PIXELS, CuaConfig
from s1rt.runtime.families.cua.request import read_choices
from s1rt.runtime.families.cua.screenshot import Screenshot
from s1rt.runtime.files.digests import FileRecord, damaged_files
from s1rt.runtime.files.text import Json, read_json
from s1rt.runtime.images.patches import Patches
from s1rt.runtime.images.processor import read_vision
from s1rt.runtime.images.vision import Vision
from s1rt.scoring.arrays import Array
from s1rt.store.frozen.cua_boundary.format import (
    ADAPTER_CONFIG,
    BASE_CONFIG,
    PROCESSOR_CONFIG,
    SCHEMA,
    BoundaryManifest,
    BoundaryTensors,
    ModelDtype,
    QuestionRecord,
    TensorRecord,
    stored_dtype,
)
from s1rt.store.frozen.cua_boundary.relations import BaseConfig, Relations, entry_relations, tensor_relations

_SAFETENSORS_DTYPES = {"int64": "I64", "float32": "F32", "bfloat16": "BF16"}


@dataclass(frozen=True, eq=False)
class BoundaryQuestion:
    case: str
    question: str
    request: Json
    """The whole body, which the questions of a case share."""
    tensors: BoundaryTensors
    """BF16 tensors are widened to FP32."""
    answer: Json


@dataclass(frozen=True, eq=False)
class Boundary:
    dtype: ModelDtype
    """What the model ran in."""
    files: dict[str, FileRecord]
    questions: tuple[BoundaryQuestion, ...]
    """Case by case; each has all the questions of its request, in order."""


def read_boundary(folder: Path) -> Boundary:
    """Read a dump. Raise `BundleError`, naming the file and the relation, if it is not consistent."""
    if read_json(folder / MANIFEST, Header, BundleError).schema != SCHEMA:
        raise _broken(folder / MANIFEST, f"schema is not {SCHEMA}")
    manifest = read_json(folder / MANIFEST, BoundaryManifest, BundleError)
    _check_files(folder, manifest)
    dtype = _model_dtype(folder, manifest)
    try:
        vision = read_vision(folder / BASE_CONFIG, folder / PROCESSOR_CONFIG)
    except CheckpointError as cause:
        raise BundleError(str(cause)) from cause
    reader = _CaseReader(folder, dtype, vision, read_json(folder / BASE_CONFIG, BaseConfig, BundleError))

    cases: dict[str, list[QuestionRecord]] = {}
    for entry in manifest.questions:
        cases.setdefault(entry.case, []).append(entry)
    questions: list[BoundaryQuestion] = []
    first_with_image: dict[FileRecord, tuple[QuestionRecord, BoundaryQuestion]] = {}
    for entries in cases.values():
        for entry, question in zip(entries, reader.read(entries), strict=True):
            other, earlier = first_with_image.setdefault(manifest.files[entry.image], (entry, question))
            if not np.array_equal(question.tensors.image_features, earlier.tensors.image_features):
                fault = f"image_features differ from those of the same image in {other.tensors_file}"
                raise _broken(folder / entry.tensors_file, fault)
            questions.append(question)
    return Boundary(dtype, manifest.files, tuple(questions))


@dataclass(frozen=True)
class _CaseReader:
    folder: Path
    dtype: ModelDtype
    vision: Vision
    base: BaseConfig

    def read(self, entries: Sequence[QuestionRecord]) -> Iterator[BoundaryQuestion]:
        """Yield the questions of one request."""
        first, manifest = entries[0], self.folder / MANIFEST
        body = read_json(self.folder / first.request, dict[str, object], BundleError)
        # The dump may come from a model with raised limits. The model that replays it applies its own.
        widest = CuaConfig("multimodal", HIGHEST_MAX_PIXELS, 0, 0, self.vision)
        try:
            screen, choices = read_choices(body, widest)
            assert isinstance(screen, Screenshot)
            patches = Patches.cut(screen.decode(), self.vision)
        except RequestError as cause:
            raise _broken(self.folder / first.request, str(cause).removesuffix(".")) from cause
        if (self.folder / first.image).read_bytes() != screen.file:
            raise _broken(self.folder / first.image, f"it is not the image in {first.request}")
        wanted = [(first.request, first.image, choice.question.id) for choice in choices]
        if [(entry.request, entry.image, entry.question) for entry in entries] != wanted:
            raise _broken(
                manifest, f"case {quoted(first.case)} does not list the questions of {first.request}"
            )

        for entry, question in zip(entries, choices, strict=True):
            where = f"{manifest}, case {quoted(entry.case)}, question {quoted(entry.question)}"
            _require(entry_relations(entry, question, screen), where)
            tensors = self._tensors(entry)
            _require(tensor_relations(tensors, entry, patches, self.base), self.folder / entry.tensors_file)
            yield BoundaryQuestion(entry.case, entry.question, body, tensors, entry.answer)

    def _tensors(self, entry: QuestionRecord) -> BoundaryTensors:
        safetensors, path = require("safetensors", "verify"), self.folder / entry.tensors_file
        try:
            stored = dict(safetensors.deserialize(path.read_bytes()))
            with safetensors.safe_open(path, "numpy") as file:
                metadata = file.metadata() or {}
        except safetensors.SafetensorError as cause:
            raise _broken(path, f"it is not a safetensors file ({cause})") from cause
        if metadata.get("schema") != SCHEMA:
            raise _broken(path, f"the schema in its metadata is not {SCHEMA}")
        names = {field.name for field in fields(BoundaryTensors)}
        for holder, listed in (("it", stored.keys()), ("its manifest entry", entry.tensors.keys())):
            if odd := sorted(listed ^ names):
                raise _broken(
                    path, f"{holder} {'lacks' if odd[0] in names else 'has the extra'} tensor {odd[0]}"
                )

        tensors: dict[str, Array] = {}
        for name in sorted(names):
            dtype = stored_dtype(name, self.dtype)
            if (found := stored[name]["dtype"]) != _SAFETENSORS_DTYPES[dtype.name]:
                raise _broken(path, f"{name} has the type {found}, not {dtype.name}")
            tensor = np.frombuffer(stored[name]["data"], dtype).reshape(stored[name]["shape"])
            if TensorRecord.of(tensor) != entry.tensors[name]:
                raise _broken(path, f"{name} does not match the shape, type and SHA-256 in the manifest")
            tensors[name] = tensor.astype(np.float32) if dtype.name == "bfloat16" else tensor
        return BoundaryTensors(**tensors)


def _check_files(folder: Path, manifest: BoundaryManifest) -> None:
    paths = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*")}
    for path in paths.values():
        if path.is_symlink() and not (path.is_file() and path.resolve().is_relative_to(folder.resolve())):
            raise _broken(path, "it is a link, and not to a file inside the folder")
    if damage := damaged_files(folder, manifest.files):
        raise _broken(folder, "; ".join(damage))
    present = {name for name, path in paths.items() if not path.is_dir()}
    if strays := sorted(present - manifest.files.keys() - {MANIFEST}):
        raise BundleError(f"{folder / strays[0]} is not listed in the manifest. Move it out of the folder.")

    if not manifest.questions:
        raise _broken(folder / MANIFEST, "it lists no questions")
    named = {BASE_CONFIG, PROCESSOR_CONFIG, ADAPTER_CONFIG}
    named |= {
        name for entry in manifest.questions for name in (entry.request, entry.image, entry.tensors_file)
    }
    if unlisted := sorted(named - manifest.files.keys()):
        raise _broken(folder / MANIFEST, f"{unlisted[0]} is needed, but is not among its files")
    if orphans := sorted(name for name in manifest.files.keys() - named if name.startswith("tensors/")):
        raise _broken(folder / MANIFEST, f"no question names {orphans[0]}")


def _model_dtype(folder: Path, manifest: BoundaryManifest) -> ModelDtype:
    dtypes: tuple[ModelDtype, ...] = get_args(ModelDtype)
    for dtype in dtypes:
        if manifest.environment.get("dtype") in (dtype, f"torch.{dtype}"):
            return dtype
    raise _broken(folder / MANIFEST, f"environment.dtype is not {' or '.join(dtypes)}")


def _require(relations: Relations, where: object) -> None:
    for holds, fault in relations:
        if not holds:
            raise _broken(where, fault)


def _broken(where: object, fault: str) -> BundleError:
    return BundleError(f"{where}: {fault}. Copy or freeze the boundary dump again.")
