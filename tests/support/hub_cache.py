"""Lays a folder out as the Hugging Face Hub's cache does."""

import os
import shutil

from s1rt.runtime.files.digests import records_of


def snapshot_of(folder, repository):
    """A folder of relative symbolic links to read-only blobs, one blob for each distinct content."""
    snapshot, blobs = repository / "snapshots" / ("0" * 40), repository / "blobs"
    blobs.mkdir(parents=True)
    for name, record in records_of(folder).items():
        link, blob = snapshot / name, blobs / record.sha256
        if not blob.exists():
            shutil.copyfile(folder / name, blob).chmod(0o444)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(blob, link.parent))
    return snapshot
