"""What a family's reader is given, and what it makes of a checkpoint."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from s1rt.export.backbones.contract import TraceableBackbone
from s1rt.export.backbones.reference import Reference
from s1rt.export.checkpoint.graphs import GraphSource
from s1rt.export.checkpoint.locate import Location
from s1rt.runtime.errors import CheckpointError
from s1rt.runtime.families.cua.config import Modality


@dataclass(frozen=True)
class CheckpointOptions:
    """What the user says besides the checkpoint."""

    adapter: Location | None = None
    max_pixels: int | None = None
    modality: Modality | None = None

    def require_none(self) -> None:
        """Refuse them all, as an encoder's family does."""
        if self.adapter:
            raise CheckpointError(
                "s1rt applies no adapter to an encoder. Merge it first, with PEFT's merge_and_unload."
            )
        if self.max_pixels is not None or self.modality:
            raise CheckpointError(
                "--max-pixels and --modality are for Cua-S1, not for an encoder. Leave them out."
            )


@dataclass(frozen=True)
class ExportableModel:
    backbone: TraceableBackbone
    graphs: tuple[GraphSource, ...]
    """In running order."""
    axis_limits: Mapping[str, int]
    model_files: Mapping[str, bytes]
    """What the family's planner reads."""
    reference: Callable[[], Reference]
    """Called only when something must be frozen, since it imports transformers."""
