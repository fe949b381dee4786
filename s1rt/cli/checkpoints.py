"""What the commands that start from a checkpoint share."""

from typing import TYPE_CHECKING

from s1rt.runtime.errors import require
from s1rt.runtime.progress import Timeline

if TYPE_CHECKING:
    from s1rt.export.families.open import Checkpoint
    from s1rt.runtime.families.cua.config import Modality


def read_checkpoint(
    timeline: Timeline,
    checkpoint: str,
    adapter: str | None,
    revision: str | None,
    max_pixels: int | None,
    family: str | None,
    modality: "Modality | None",
) -> "Checkpoint":
    """Open a checkpoint as one activity, which includes the seconds that torch takes to import."""
    with timeline.activity("read checkpoint"):
        require("s1rt.export.exporter", "export")
        from s1rt.export.families.open import open_checkpoint

        return open_checkpoint(
            checkpoint,
            adapter=adapter,
            revision=revision,
            max_pixels=max_pixels,
            family=family,
            modality=modality,
        )
