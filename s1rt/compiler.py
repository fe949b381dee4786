"""Compiles a checkpoint: export, build and verify, as one step."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from os import PathLike
from pathlib import Path

from s1rt.engines.build.build import build, profile_tokens, require_builder
from s1rt.engines.reports.verification import prepare_report_folder, write_verification
from s1rt.engines.verify.results import Check, Verification
from s1rt.engines.verify.targets import require_device
from s1rt.engines.verify.verify import VerifyOptions, verify
from s1rt.export.exporter import export, wants_int8
from s1rt.export.families.open import open_checkpoint
from s1rt.runtime.api.files import read_requests
from s1rt.runtime.backends.names import BackendChoice
from s1rt.runtime.bundle.bundle import FROZEN
from s1rt.runtime.bundle.formats import FAILED
from s1rt.runtime.bundle.manifest import FORMAT, EngineKind, TensorRtFlavour
from s1rt.runtime.bundle.shapes import pass_tokens
from s1rt.runtime.families.cua.config import Modality
from s1rt.runtime.files.paths import local_path
from s1rt.runtime.plan import Mode
from s1rt.runtime.progress import Timeline
from s1rt.store.outputs import staged_output
from s1rt.store.qualification import carry_records


class _Rejected(Exception):
    """Leaves the staging folder without replacing the output."""


def compile(
    checkpoint: str | PathLike[str],
    output: str | PathLike[str],
    *,
    adapter: str | PathLike[str] | None = None,
    revision: str | None = None,
    max_pixels: int | None = None,
    family: str | None = None,
    modality: Modality | None = None,
    gpu: str = "rtx4090",
    max_tokens: int | None = None,
    tensorrt: TensorRtFlavour = "rtx",
    engines: EngineKind | None = None,
    precision: str = "fp32",
    smoothing: str | PathLike[str] | None = None,
    backend: BackendChoice = "auto",
    device: int = 0,
    mode: Mode = "standard",
    report: str | PathLike[str] | None = None,
    timeline: Timeline | None = None,
    on_check: Callable[[Check], None] = lambda _: None,
) -> Verification:
    """Write a bundle to `output`, and return what verifying it found: see its `passed`.

    A bundle that fails goes to OUTPUT.failed instead, where it does not load, and `output` stays as it was.
    The arguments are the options of `s1rt compile`. `timeline` and `on_check` hear of the progress.
    """
    output, timeline = local_path(Path(output)), timeline or Timeline()
    # Whatever would stop a later step should stop us now, not after minutes of exporting.
    if report:
        prepare_report_folder(local_path(Path(report)), output)
    require_builder(gpu, tensorrt, engines)
    require_device(backend, device)
    wants_int8(precision, smoothing is not None)
    requests = None if smoothing is None else read_requests(Path(smoothing))
    with contextlib.suppress(_Rejected), staged_output(output, FORMAT) as staging:
        with timeline.activity("read checkpoint"):
            opened = open_checkpoint(
                checkpoint,
                adapter=adapter,
                revision=revision,
                max_pixels=max_pixels,
                family=family,
                modality=modality,
            )
        profile_tokens(pass_tokens(opened.model.backbone.record()), max_tokens)
        exported = export(
            opened, staging, mode=mode, precision=precision, smoothing=requests, timeline=timeline
        )
        built = build(
            exported, gpu=gpu, max_tokens=max_tokens, flavour=tensorrt, engines=engines, timeline=timeline
        )
        carry_records(output, built)
        timeline.listener = lambda activity: None  # from here on, the checks show the progress
        verification = verify(staging, VerifyOptions(backend, mode, device=device), timeline, on_check)
        place = output if verification.passed else _keep_apart(staging, output)
        verification = replace(verification, bundle=str(place), frozen=str(place / FROZEN))
        if not verification.passed:
            note = f"{output} was left as it was. What failed is kept in {place}, and will not load."
            verification = replace(verification, notes=(note, *verification.notes))
            raise _Rejected
    if report:
        write_verification(verification, Path(report))
    return verification


def _keep_apart(failed: Path, output: Path) -> Path:
    """Move a bundle that failed to a folder beside `output`, and mark it."""
    place = Path(f"{output.resolve()}.failed")
    with staged_output(place, FORMAT, carried={FAILED}) as staging:
        (staging / FAILED).write_text("This bundle failed verification. `s1rt verify` shows why.\n", "utf-8")
        for path in list(failed.iterdir()):
            path.rename(staging / path.name)
    return place
