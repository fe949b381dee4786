"""Cuts a bundle down to what one backend reads."""

from dataclasses import replace
from pathlib import Path

from s1rt.runtime.backends.names import BackendName
from s1rt.runtime.backends.selection import backend_class, precision_for
from s1rt.runtime.bundle.bundle import FROZEN, MODEL, Bundle
from s1rt.runtime.bundle.precision import Precision
from s1rt.runtime.bundle.verdict import read_verdict, write_verdict
from s1rt.runtime.errors import BundleError
from s1rt.store.bundles import rewritten, write_manifest
from s1rt.store.qualification import carry_records


def slim(bundle: Bundle, output: Path, backend: BackendName, precision: str | None = None) -> Bundle:
    """Write a copy with only what a backend reads in one precision, by default its own."""
    source, target = bundle.folder.resolve(), output.resolve()
    if target.is_relative_to(source):
        raise BundleError(f"{output} is, or lies inside, the bundle itself. Write the slim one elsewhere.")
    chosen = backend_class(backend, precision_for(bundle, precision) if backend == "cpu" else precision)
    if chosen.precision is Precision.INT8:
        bundle.require_int8()
    names = {*bundle.files_under(MODEL), *chosen.files(bundle)}
    if backend == "tensorrt":  # so that the engines can be qualified on another GPU
        names |= {*bundle.files_under(FROZEN)}
    bundle.refuse_if_failed()
    bundle.check(names)
    build = bundle.manifest.build
    has_engines = build is not None and all(engine.path in names for engine in build.engines.values())
    files = {name: bundle.manifest.files[name] for name in sorted(names)}
    manifest = replace(bundle.manifest, files=files, build=build if has_engines else None)
    with rewritten(bundle, output, names) as staging:
        carry_records(source, Bundle(staging, manifest))
        if verdict := read_verdict(bundle):
            write_verdict(Bundle(staging, manifest), verdict)
        manifest = write_manifest(staging, manifest)
    return Bundle(output, manifest)
