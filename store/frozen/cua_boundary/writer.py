"""Writes a boundary dump from planned requests and the tensors that the reference model gave."""

import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from s1rt.runtime.api.json_checks import quoted
from s1rt.runtime.bundle.formats import MANIFEST
from s1rt.runtime.errors import BundleError, require
from s1rt.runtime.families.cua.planner import CuaPlan, PlacedImage, Prompt
from s1rt.runtime.files.digests import records_of
from s1rt.runtime.files.text import Json, write_json
from s1rt.scoring.arrays import Array, Floats
from s1rt.store.frozen.cua_boundary.format import (
    ADAPTER_CONFIG,
    BASE_CONFIG,
    PROCESSOR_CONFIG,
    SCHEMA,
    BoundaryManifest,
    ModelDtype,
    QuestionRecord,
    TensorRecord,
    answer_of,
    probabilities_of,
    stored_dtype,
)
from s1rt.store.frozen.cua_boundary.reader import read_boundary
from s1rt.store.outputs import staged_output

_CASE_NAME = re.compile(r"\w[\w .-]{0,59}")


@dataclass(frozen=True, eq=False)
class ModelTensors:
    """What the reference model gave for one question, without a batch axis."""

    image_features: Floats  # [image tokens, hidden]
    inputs_embeds: Floats  # [tokens, hidden]
    last_hidden_state: Floats  # [hidden]
    candidate_logits: Floats  # [options]


@dataclass(frozen=True, eq=False)
class BoundaryCase:
    name: str
    request: Json
    plan: CuaPlan
    outputs: Sequence[ModelTensors]
    """One per question."""


@dataclass(frozen=True)
class ConfigFiles:
    base: Path
    processor: Path
    adapter: Path


@dataclass(frozen=True)
class Provenance:
    """Where the tensors came from. It must hold nothing that differs between two runs, such as the time."""

    base_revision: str | None = None
    adapter_revision: str | None = None
    weights_manifest_sha256: str | None = None
    reference_revision: str | None = None
    environment: Mapping[str, object] = field(default_factory=dict)
    execution: Mapping[str, object] = field(default_factory=dict)


def write_boundary(
    target: Path,
    cases: Iterable[BoundaryCase],
    configs: ConfigFiles,
    letter_ids: Sequence[int],
    provenance: Provenance,
    dtype: ModelDtype = "float32",
) -> None:
    """Replace `target`, if it is absent or an earlier boundary dump, with one that passes `read_boundary`.

    `cases` may be a generator; it is not started if the target is refused.
    """
    with staged_output(target, SCHEMA) as folder:
        for part in ("configs", "inputs", "tensors"):
            (folder / part).mkdir()
        shutil.copyfile(configs.base, folder / BASE_CONFIG)
        shutil.copyfile(configs.processor, folder / PROCESSOR_CONFIG)
        shutil.copyfile(configs.adapter, folder / ADAPTER_CONFIG)
        entries = tuple(entry for case in cases for entry in _write_case(folder, case, letter_ids, dtype))
        manifest = BoundaryManifest(
            schema=SCHEMA,
            reference_revision=provenance.reference_revision,
            base_revision=provenance.base_revision,
            adapter_revision=provenance.adapter_revision,
            weights_manifest_sha256=provenance.weights_manifest_sha256,
            environment={**provenance.environment, "dtype": dtype},
            execution=dict(provenance.execution),
            source_sha256={},
            files=records_of(folder),
            questions=entries,
        )
        write_json(folder / MANIFEST, manifest)
        read_boundary(folder)


def _write_case(
    folder: Path, case: BoundaryCase, letter_ids: Sequence[int], dtype: ModelDtype
) -> Iterator[QuestionRecord]:
    if (image := case.plan.image) is None:
        raise BundleError("A boundary dump holds screenshot requests. Use the multimodal adapter.")
    screenshot, request = image.screenshot, f"inputs/{case.name}.json"
    if not _CASE_NAME.fullmatch(case.name) or (folder / request).exists():
        raise BundleError(
            f"The request {quoted(case.name)} cannot name its files. "
            "Give it a name of its own, of up to 60 letters, digits, spaces, dots and hyphens."
        )
    image_file = f"inputs/{case.name}.{'png' if screenshot.format == 'png' else 'jpg'}"
    write_json(folder / request, case.request)
    (folder / image_file).write_bytes(screenshot.file)

    for index, (prompt, outputs) in enumerate(zip(case.plan.prompts, case.outputs, strict=True)):
        tensors = _tensors(prompt, image, outputs, letter_ids, dtype)
        tensors_file = f"tensors/{case.name}-{index}.safetensors"
        (folder / tensors_file).write_bytes(
            require("safetensors.numpy", "verify").save(tensors, {"schema": SCHEMA})
        )
        yield QuestionRecord(
            case=case.name,
            question=prompt.name,
            request=request,
            image=image_file,
            image_size_wh=(screenshot.width, screenshot.height),
            option_keys=prompt.option_keys,
            prompt=prompt.text,
            tensors_file=tensors_file,
            tensors={name: TensorRecord.of(tensor) for name, tensor in tensors.items()},
            answer=answer_of(prompt.option_keys, tensors["candidate_probabilities"]),
            # The reference runs each question once, so these are the logits of its ordinary scoring.
            ordinary_score_equal=True,
        )


def _tensors(
    prompt: Prompt, image: PlacedImage, outputs: ModelTensors, letter_ids: Sequence[int], dtype: ModelDtype
) -> dict[str, Array]:
    length = len(prompt.ids)
    positions = image.positions(length)
    logits = outputs.candidate_logits.astype(stored_dtype("candidate_logits", dtype)).astype(np.float32)
    tensors: dict[str, Array] = {
        "input_ids": prompt.ids[None],
        "attention_mask": np.ones((1, length)),
        "mm_token_type_ids": np.isin(np.arange(length), image.tokens)[None],
        "pixel_values": image.patches.pixel_values,
        "image_grid_thw": np.array([image.patches.grid_thw]),
        "image_features": outputs.image_features,
        "image_token_indices": image.tokens,
        "inputs_embeds": outputs.inputs_embeds[None],
        "position_ids": positions[:, None],
        "rope_deltas": np.array([[positions.max() + 1 - length]]),
        "last_hidden_state": outputs.last_hidden_state[None],
        "candidate_token_ids": np.array(letter_ids[: len(prompt.option_keys)]),
        "candidate_logits": logits,
        "candidate_probabilities": probabilities_of(logits),
    }
    return {name: np.ascontiguousarray(each, stored_dtype(name, dtype)) for name, each in tensors.items()}
