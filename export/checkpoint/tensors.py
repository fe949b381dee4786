"""Reads a checkpoint's tensors strictly, and a slab at a time."""

import contextlib
import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from s1rt.export.checkpoint.locate import Location
from s1rt.runtime.errors import CheckpointError
from s1rt.runtime.files.digests import digest_of
from s1rt.runtime.files.text import read_json, refuse_lfs_pointer

Shape = tuple[int, ...]

_SLAB_VALUES = 1 << 24
_FLOATS = ("BF16", "F16", "F32", "F64")
_INDEX, _SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"


class Weight(ABC):
    """The values of one graph parameter."""

    shape: Shape
    is_bf16: bool
    """Whether BF16 holds it without loss."""

    @cached_property
    @abstractmethod
    def digest(self) -> str: ...

    @abstractmethod
    def slabs(self) -> Iterator[Tensor]:
        """Consecutive runs of rows, in BF16 if `is_bf16` and else in FP32."""

    def read(self) -> Tensor:
        """All of it, in FP32."""
        return torch.cat([slab.flatten() for slab in self.slabs()]).float().view(self.shape)


@dataclass(eq=False)
class Stored(Weight):
    name: str
    file: Path
    shape: Shape
    dtype: str

    def __post_init__(self) -> None:
        self.is_bf16 = self.dtype == "BF16"

    @cached_property
    def digest(self) -> str:
        """Computing it is also what proves the tensor finite."""
        hasher = hashlib.sha256()
        for slab in self.slabs():
            if not all(bound.isfinite() for bound in slab.aminmax()):
                raise CheckpointError(
                    f"Tensor {self.name} in {self.file} holds NaN or an infinity. "
                    "Download it again, or use another checkpoint."
                )
            hasher.update(raw_bytes(slab))
        return digest_of(self.shape, self.is_bf16, hasher.hexdigest())

    def slabs(self) -> Iterator[Tensor]:
        step = max(1, _SLAB_VALUES // math.prod(self.shape[1:]))
        for start in range(0, self.shape[0] if self.shape else 1, step):
            # Opened anew each time, since the pages of an open file count towards our memory.
            with _opened(self.file) as file:
                slab = (
                    file.get_slice(self.name)[start : start + step]
                    if self.shape
                    else file.get_tensor(self.name)
                )
            yield slab if self.is_bf16 else slab.float()


@dataclass(eq=False)
class SelectedRows(Weight):
    """Some rows of a table."""

    table: Weight
    rows: tuple[int, ...]

    def __post_init__(self) -> None:
        self.shape = (len(self.rows), *self.table.shape[1:])
        self.is_bf16 = self.table.is_bf16

    @cached_property
    def digest(self) -> str:
        return digest_of(self.table.digest, self.rows)

    def slabs(self) -> Iterator[Tensor]:
        rows, start = torch.tensor(self.rows), 0
        taken = torch.empty(self.shape, dtype=torch.bfloat16 if self.is_bf16 else torch.float32)
        for slab in self.table.slabs():
            here = (rows >= start) & (rows < start + len(slab))
            taken[here] = slab[rows[here] - start]
            start += len(slab)
        yield taken


@dataclass(eq=False)
class Computed(Weight):
    """A function of some tensors, which it gets in f64. `settings` must hold all else that it depends on."""

    parts: Mapping[str, Weight]
    shape: Shape
    function: Callable[[Mapping[str, Tensor]], Tensor]
    settings: object
    is_bf16 = False

    @cached_property
    def digest(self) -> str:
        return digest_of([part.digest for part in self.parts.values()], self.shape, self.settings)

    def slabs(self) -> Iterator[Tensor]:
        given = {name: part.read().double() for name, part in self.parts.items()}
        yield self.function(given).float().reshape(self.shape)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """safetensors 0.8 takes only paths that are valid UTF-8, so it gets the descriptor's."""
    with path.open("rb") as file, safe_open(f"/dev/fd/{file.fileno()}", "pt") as tensors:
        yield tensors


def raw_bytes(tensor: Tensor) -> memoryview:
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().data


def tensors_in(file: Path) -> dict[str, Stored]:
    try:
        with file.open("rb") as handle:
            refuse_lfs_pointer(handle.read(64), file, CheckpointError)
        with _opened(file) as opened:
            slices = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118 (not a mapping)
            return {
                name: Stored(name, file, tuple(s.get_shape()), s.get_dtype()) for name, s in slices.items()
            }
    except OSError as error:
        raise CheckpointError(f"Cannot read {file}: {error.strerror}. Download it again.") from error
    except SafetensorError as error:
        raise CheckpointError(f"{file} is truncated or damaged ({error}). Download it again.") from error


@dataclass(frozen=True)
class _Index:
    weight_map: dict[str, str]


def indexed_names(location: Location) -> Collection[str]:
    """List the tensors in a model's index, which needs no weights. A single file may have no index."""
    return _weight_map(location)


def model_tensors(location: Location, wanted: Callable[[str], bool] = lambda name: True) -> dict[str, Stored]:
    """Open a model's wanted tensors. A shard that holds none of them is neither downloaded nor hashed."""
    weight_map = {name: shard for name, shard in _weight_map(location).items() if wanted(name)}
    # As in transformers, a single file wins over an index that an earlier save has left behind.
    if not weight_map or location.file(_SINGLE_FILE).exists():
        return {name: tensor for name, tensor in _single_file(location).items() if wanted(name)}
    shards = sorted(set(weight_map.values()))
    location.fetch(*shards)
    tensors: dict[str, Stored] = {}
    for shard in shards:
        found = {name: tensor for name, tensor in tensors_in(location.folder / shard).items() if wanted(name)}
        if repeated := found.keys() & tensors.keys():
            raise CheckpointError(
                f"More than one shard in {location.folder} holds {listing(repeated)}. Download them again."
            )
        tensors |= found
    if missing := weight_map.keys() - tensors.keys():
        raise CheckpointError(
            f"{location.folder / _INDEX} lists tensors that are missing from its shards: {listing(missing)}. "
            "Download them again."
        )
    return tensors


def _weight_map(location: Location) -> dict[str, str]:
    index = location.file(_INDEX)
    weight_map = read_json(index, _Index, CheckpointError).weight_map if index.exists() else {}
    if outside := [shard for shard in weight_map.values() if Path(shard).name != shard]:
        raise CheckpointError(
            f"{index} names the shard {outside[0]!r}, which lies outside its folder. Correct it."
        )
    return weight_map


def _single_file(location: Location) -> dict[str, Stored]:
    if not (path := location.file(_SINGLE_FILE)).exists():
        location.refuse_gguf()
        raise CheckpointError(
            f"{location.name} has neither {_INDEX} nor {_SINGLE_FILE}. "
            "Download the weights too, or save them as safetensors: s1rt reads no other format."
        )
    return tensors_in(path)


def require_names(names: Collection[str], expected: Collection[str], owner: str) -> None:
    """Fail on a missing or unknown tensor, which an index shows before any weights are downloaded."""
    _refuse(owner, _name_faults(names, expected))


def require_exactly(tensors: Mapping[str, Stored], expected: Mapping[str, Shape], owner: str) -> None:
    """Fail on a missing, unknown, misshapen or non-finite tensor, and name them."""
    shared = [name for name in expected if name in tensors]
    faults = _name_faults(tensors, expected) | {
        "misshapen": [
            f"{name} ({list(tensors[name].shape)}, not {list(expected[name])})"
            for name in shared
            if tensors[name].shape != expected[name]
        ],
        "not floating-point": [name for name in shared if tensors[name].dtype not in _FLOATS],
    }
    _refuse(owner, faults)
    for tensor in tensors.values():
        _ = tensor.digest


def equal_values(first: Weight, second: Weight) -> bool:
    pairs = zip(first.slabs(), second.slabs(), strict=True)
    return first.shape == second.shape and all(torch.equal(a.float(), b.float()) for a, b in pairs)


def _name_faults(names: Collection[str], expected: Collection[str]) -> dict[str, Collection[str]]:
    return {"missing": set(expected).difference(names), "unknown": set(names).difference(expected)}


def _refuse(owner: str, faults: Mapping[str, Collection[str]]) -> None:
    if found := [f"{fault}: {listing(names)}" for fault, names in faults.items() if names]:
        raise CheckpointError(
            f"The tensors of {owner} do not match its config; {'; '.join(found)}. "
            "Check that all the files belong to the same model."
        )


def listing(names: Iterable[str], shown: int = 4) -> str:
    ordered = sorted(names)
    more = f" and {len(ordered) - shown} more" if len(ordered) > shown else ""
    return ", ".join(ordered[:shown]) + more
