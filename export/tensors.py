"""Reads a checkpoint's tensors strictly, and a slab at a time."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from s1rt.runtime.digests import digest_of
from s1rt.runtime.documents import read_json, refuse_lfs_pointer
from s1rt.runtime.errors import CheckpointError

Shape = tuple[int, ...]

_SLAB_VALUES = 1 << 24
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
            with safe_open(self.file, "pt") as file:
                slab = (
                    file.get_slice(self.name)[start : start + step]
                    if self.shape
                    else file.get_tensor(self.name)
                )
            yield slab if self.is_bf16 else slab.float()


@dataclass(eq=False)
class Rows(Weight):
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


def raw_bytes(tensor: Tensor) -> memoryview:
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().data


def tensors_in(file: Path) -> dict[str, Stored]:
    try:
        with file.open("rb") as handle:
            refuse_lfs_pointer(handle.read(64), file, CheckpointError)
        with safe_open(file, "pt") as opened:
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


def model_tensors(folder: Path) -> dict[str, Stored]:
    """The tensors of the shards that the index names or, with no index, of the single file."""
    index = folder / _INDEX
    if not index.exists():
        if not (folder / _SINGLE_FILE).exists():
            raise CheckpointError(
                f"{folder} has neither {_INDEX} nor {_SINGLE_FILE}. Download the weights too."
            )
        return tensors_in(folder / _SINGLE_FILE)
    weight_map = read_json(index, _Index, CheckpointError).weight_map
    tensors: dict[str, Stored] = {}
    for shard in sorted(set(weight_map.values())):
        if Path(shard).name != shard:
            raise CheckpointError(
                f"{index} names the shard {shard!r}, which lies outside its folder. Correct it."
            )
        found = tensors_in(folder / shard)
        if repeated := found.keys() & tensors.keys():
            raise CheckpointError(
                f"More than one shard in {folder} holds {listing(repeated)}. Download them again."
            )
        tensors |= found
    if missing := weight_map.keys() - tensors.keys():
        raise CheckpointError(
            f"{index} lists tensors that are missing from its shards: {listing(missing)}. "
            "Download them again."
        )
    return tensors


def require_exactly(tensors: Mapping[str, Stored], expected: Mapping[str, Shape], owner: str) -> None:
    """Fail on a missing, unknown, misshapen or non-finite tensor, and name them."""
    shared = [name for name in expected if name in tensors]
    faults = {
        "missing": expected.keys() - tensors.keys(),
        "unknown": tensors.keys() - expected.keys(),
        "misshapen": [
            f"{name} ({list(tensors[name].shape)}, not {list(expected[name])})"
            for name in shared
            if tensors[name].shape != expected[name]
        ],
        "not floating-point": [name for name in shared if tensors[name].dtype not in ("BF16", "F16", "F32")],
    }
    if found := [f"{fault}: {listing(names)}" for fault, names in faults.items() if names]:
        raise CheckpointError(
            f"The tensors of {owner} do not match its config; {'; '.join(found)}. "
            "Check that all the files belong to the same model."
        )
    for tensor in tensors.values():
        _ = tensor.digest


def listing(names: Iterable[str], shown: int = 4) -> str:
    ordered = sorted(names)
    more = f" and {len(ordered) - shown} more" if len(ordered) > shown else ""
    return ", ".join(ordered[:shown]) + more
