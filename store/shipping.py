"""Pushes a bundle to a store, and pulls one into a folder."""

import logging
import tempfile
from pathlib import Path

from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.bundle.formats import MANIFEST, RECORDS
from s1rt.runtime.bundle.manifest import FORMAT
from s1rt.runtime.bundle.manifest_file import read_manifest
from s1rt.runtime.bundle.reference import MARK, Index, Reference
from s1rt.runtime.errors import BundleError
from s1rt.runtime.files.digests import FileRecord, damaged_files, record_of, records_of, refusing_changes
from s1rt.runtime.files.remote import RemoteStore, TransferLog, checked_url
from s1rt.runtime.files.text import encode_json
from s1rt.store.outputs import staged_output

_log = logging.getLogger("s1rt")


def push(bundle: Bundle, url: str) -> Reference:
    """Send the files that the store lacks, and last the index, without which no reference leads to them."""
    url, folder = checked_url(url), bundle.folder
    if MARK in url or Path(url.removeprefix("file://")).is_relative_to(folder.absolute()):
        raise BundleError(f"{url} is a reference, or lies inside the bundle. Give the store's own URL.")
    store = RemoteStore(url)
    bundle.refuse_if_failed()
    own = [name for name in (MANIFEST, *RECORDS) if (folder / name).exists()]
    files = records_of(folder, own) | bundle.manifest.files
    if read_manifest(folder) != bundle.manifest:
        raise BundleError(f"{folder} changed during the push. Push it again.")
    missing = {record: name for name, record in files.items() if not store.holds(record)}
    log = TransferLog("Sent", sum(record.size for record in missing))
    for record, name in missing.items():
        _send(store, folder, name, record, log)
    with tempfile.TemporaryDirectory() as temporary:
        (index := Path(temporary, "index")).write_bytes(encode_json(Index(files), order="deterministic"))
        if not store.holds(record := record_of(index)):
            store.put(index, record, log)
    _log.info("Sent %d of %d files, %.1f MB.", len(missing), len(files), log.done / 1e6)
    return Reference(url, record.sha256)


def pull(reference: Reference, output: Path) -> None:
    """Write the bundle to `output`. An earlier one there stays whole until this one is."""
    with staged_output(output, FORMAT) as staging, tempfile.TemporaryDirectory() as temporary:
        downloaded = reference.download(staging, Path(temporary, "index"), beside=[output])
    _log.info("Wrote %s. Downloaded %.1f MB.", output, downloaded / 1e6)


def _send(store: RemoteStore, folder: Path, name: str, record: FileRecord, log: TransferLog) -> None:
    """Store a file, but never other bytes under its digest, which later pushes would trust."""
    sent = False
    try:
        with refusing_changes(folder, [name]):
            if damage := damaged_files(folder, {name: record}):
                raise BundleError(f"{folder} is damaged: {damage[0]}. Copy or compile it again.")
            store.put(folder / name, record, log)
            sent = True
    except BundleError:
        if sent:
            store.remove(record)
        raise
    log.done += record.size
