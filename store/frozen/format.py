"""Frozen tensors: what the reference model computed for some requests, and the gates that go with it.

A case's tokens are numbered through its trees in order: each prefix, and then its blocks.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from s1rt.runtime.bundle.formats import MANIFEST, check_header
from s1rt.runtime.bundle.precision import Precision
from s1rt.runtime.errors import BundleError, require
from s1rt.runtime.files.digests import FileRecord, damaged_files, records_of
from s1rt.runtime.files.text import Json, read_json, write_json
from s1rt.runtime.plan import Tree
from s1rt.scoring.arrays import Array, Floats, Ints
from s1rt.store.frozen.gates import Gate, GateByPrecision, Gates

FORMAT = "s1rt-frozen"
FORMAT_VERSION = 1

FINAL = "final"
"""Names the last stage's recording in formats that know nothing of our stages."""

_GATES = "gates.json"
_FEWEST_KEPT, _MOST_KEPT, _KEPT_IN_ALL = 32, 512, 8192


class DamagedError(BundleError):
    """Frozen tensors are there, but fail their own integrity checks."""


@dataclass(frozen=True, eq=False)
class Recording:
    """Rows of one graph's output."""

    values: Floats
    tokens: Ints | None = None
    """The token of each row; None for an encoder, whose output is recorded whole."""


@dataclass(frozen=True, eq=False)
class FrozenCase:
    name: str
    request: Json
    response: Json | None
    """None for a case that `verify` makes up itself, and that checks tensors alone."""
    token_ids: Ints
    recordings: Mapping[str, Recording]
    """By graph name. The last stage's holds every token that a head reads."""
    logits: Sequence[Floats]
    """One array per block."""
    features: Floats | None = None
    """If given, they take the encoder's place, so that the language model is tested alone."""


@dataclass(frozen=True)
class FrozenManifest:
    format: str
    version: int
    source_digest: str
    """Of the checkpoint and the adapter, as in a bundle's manifest."""
    tools: dict[str, str]
    cases: tuple[str, ...]
    files: dict[str, FileRecord] = field(default_factory=dict)
    legacy: bool = True
    """Whether the requests were read by the publisher's rules, as they were before this field existed."""


@dataclass(frozen=True, eq=False)
class Frozen:
    folder: Path
    files: Mapping[str, FileRecord]
    cases: Sequence[FrozenCase]
    reference_precision: Precision = Precision.FP32
    gates: Gates | None = None
    source_digest: str | None = None
    """Other projects' formats have neither gates nor our digest."""
    legacy: bool = True


def token_ids_of(trees: Iterable[Tree]) -> Ints:
    parts = [ids for tree in trees for ids in (tree.prefix, *(block.ids for block in tree.blocks))]
    return np.concatenate([np.empty(0, np.int32), *parts], dtype=np.int32)


def block_starts(trees: Iterable[Tree]) -> list[tuple[int, int]]:
    """List, for each block, the numbers of its prefix's first token and of its own."""
    starts, count = [], 0
    for tree in trees:
        prefix, count = count, count + len(tree.prefix)
        for block in tree.blocks:
            starts.append((prefix, count))
            count += len(block.ids)
    return starts


def sample_tokens(tokens: Ints, cases: int) -> Ints:
    """Choose evenly spaced tokens of a case to record: fewer, the more cases there are."""
    kept = min(len(tokens), _MOST_KEPT, max(_FEWEST_KEPT, _KEPT_IN_ALL // cases))
    return tokens[np.linspace(0, len(tokens) - 1, kept).round().astype(np.intp)]


@dataclass(frozen=True)
class _Exchange:
    request: Json
    response: Json | None
    blocks: int


@dataclass(frozen=True)
class _StoredGate:
    """One output's gates, as gates.json has them."""

    fp32: float
    bf16: float
    drift: float
    bf16_mean: float | None = None
    bf16_bulk: float | None = None

    @classmethod
    def of(cls, gates: GateByPrecision) -> "_StoredGate":
        fp32, bf16 = gates[Precision.FP32], gates[Precision.BF16]
        assert bf16.reference_drift is not None
        return cls(fp32.worst, bf16.worst, bf16.reference_drift, bf16.mean, bf16.bulk)

    def gates(self) -> GateByPrecision:
        return {
            Precision.FP32: Gate(self.fp32),
            Precision.BF16: Gate(self.bf16, self.bf16_mean, self.drift, self.bf16_bulk),
        }


@dataclass(frozen=True)
class _StoredGates:
    """The content of gates.json."""

    tensors: dict[str, _StoredGate]
    heads_alone: dict[str, float]
    answers: dict[str, _StoredGate]
    scoring: float = 1e-6
    margin: float = 0.05
    cases: dict[str, "_StoredGates"] = field(default_factory=dict)

    @classmethod
    def of(cls, gates: Gates) -> "_StoredGates":
        return cls(
            {name: _StoredGate.of(each) for name, each in gates.tensors.items()},
            {name: gate.worst for name, gate in gates.heads_alone.items()},
            {kind: _StoredGate.of(each) for kind, each in gates.answers.items()},
            gates.scoring,
            gates.margins[Precision.BF16],
            {name: cls.of(own) for name, own in gates.cases.items()},
        )

    def gates(self) -> Gates:
        return Gates(
            {name: stored.gates() for name, stored in self.tensors.items()},
            {name: Gate(limit) for name, limit in self.heads_alone.items()},
            {kind: stored.gates() for kind, stored in self.answers.items()},
            self.scoring,
            {Precision.BF16: self.margin},
            {name: own.gates() for name, own in self.cases.items()},
        )


def write_frozen(
    folder: Path, cases: Sequence[FrozenCase], gates: Gates, source_digest: str, tools: dict[str, str]
) -> None:
    for number, case in enumerate(cases):
        tensors: dict[str, Array] = {"token_ids": case.token_ids}
        tensors |= {f"logits/{index}": logits for index, logits in enumerate(case.logits)}
        for name, recording in case.recordings.items():
            tensors[f"outputs/{name}"] = recording.values
            if recording.tokens is not None:
                tensors[f"tokens/{name}"] = recording.tokens
        contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
        (folder / f"{number}.safetensors").write_bytes(
            require("safetensors.numpy", "export").save(contiguous)
        )
        write_json(folder / f"{number}.json", _Exchange(case.request, case.response, len(case.logits)))
    write_json(folder / _GATES, _StoredGates.of(gates))
    manifest = FrozenManifest(FORMAT, FORMAT_VERSION, source_digest, tools, tuple(c.name for c in cases))
    write_json(folder / MANIFEST, replace(manifest, files=records_of(folder), legacy=False))


def read_native(folder: Path) -> Frozen:
    if not (folder / MANIFEST).is_file():
        raise BundleError(
            f"{folder} holds no frozen tensors: it has no {MANIFEST}. Make them with `s1rt freeze`."
        )
    check_header(folder, FORMAT, FORMAT_VERSION)
    manifest = read_json(folder / MANIFEST, FrozenManifest, BundleError)
    wanted = {f"{number}.{kind}" for number in range(len(manifest.cases)) for kind in ("json", "safetensors")}
    unlisted = [f"{name} has no digest" for name in sorted({*wanted, _GATES} - manifest.files.keys())]
    if damage := unlisted + damaged_files(folder, manifest.files):
        raise DamagedError(f"{folder} is damaged: {'; '.join(damage)}. Freeze it again.")
    cases = [_read_case(folder, number, name) for number, name in enumerate(manifest.cases)]
    gates = read_json(folder / _GATES, _StoredGates, DamagedError).gates()
    return Frozen(
        folder, manifest.files, cases, Precision.FP32, gates, manifest.source_digest, manifest.legacy
    )


def _read_case(folder: Path, number: int, name: str) -> FrozenCase:
    exchange = read_json(folder / f"{number}.json", _Exchange, DamagedError)
    path = folder / f"{number}.safetensors"
    try:
        tensors = require("safetensors.numpy", "verify").load_file(path)
        recordings = {
            graph: Recording(values, tensors.get(f"tokens/{graph}"))
            for key, values in tensors.items()
            if (graph := key.removeprefix("outputs/")) != key
        }
        logits = [tensors[f"logits/{index}"] for index in range(exchange.blocks)]
        return FrozenCase(name, exchange.request, exchange.response, tensors["token_ids"], recordings, logits)
    except (KeyError, require("safetensors", "verify").SafetensorError) as error:
        raise DamagedError(f"{path} is incomplete ({error}). Freeze it again.") from error
