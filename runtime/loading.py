"""Loads a bundle as a model, and checks it against its known answer."""

import contextlib
import weakref
from os import PathLike

from s1rt.runtime.backends.names import BackendChoice
from s1rt.runtime.backends.selection import start_backend
from s1rt.runtime.bundle.bundle import MODEL, Bundle
from s1rt.runtime.bundle.verdict import read_verdict
from s1rt.runtime.errors import S1rtError
from s1rt.runtime.execution.scheduler import MAX_QUEUE, Scheduler
from s1rt.runtime.families.contract import Family
from s1rt.runtime.families.registry import family_named
from s1rt.runtime.files.digests import refusing_changes
from s1rt.runtime.known_answer import check_known_answer
from s1rt.runtime.model import Model
from s1rt.runtime.plan import Planner


def open_planner(bundle: Bundle, legacy: bool = False, /, **options: object) -> Planner:
    """Open the bundle's planner, which checks and tokenises requests and needs no backend."""
    graphs = [graph.name for graph in bundle.manifest.graphs]
    family: Family[Planner] = family_named(bundle.manifest.family)
    with refusing_changes(bundle.folder, bundle.files_under(MODEL)):
        bundle.check(bundle.files_under(MODEL))
        return family.open_planner(bundle.folder / MODEL, graphs, legacy, **options)


def load(
    bundle: str | PathLike[str],
    backend: BackendChoice = "auto",
    *,
    max_queue: int = MAX_QUEUE,
    precision: str | None = None,
    device: int = 0,
    threads: int | None = None,
    **options: object,
) -> Model[Planner]:
    """Check a bundle's hashes, start a backend, and replay a known answer on it.

    `bundle` is a folder, or a reference that `s1rt push` printed, which is first pulled into the cache.
    `backend` is "tensorrt", "cuda", "cpu", or "auto" for the first of those that the machine has.
    `precision` insists on "bf16", "fp32" or "int8"; by default it is the backend's own, which on the CPU is
    FP32 unless the bundle was slimmed to INT8. `device` is the GPU's number, and `threads` the CPU backend's.
    Requests beyond `max_queue` waiting ones are refused with status 429. `options` go to the model's
    family: all take `overflow`, Vela `noul_calibration`, and Decider those of `DeciderOptions`.
    """
    opened = Bundle.open(bundle)
    planner = open_planner(opened, **options)
    return start_model(opened, planner, backend, max_queue, device, precision, threads)


def start_model(
    bundle: Bundle,
    planner: Planner,
    backend: BackendChoice,
    max_queue: int,
    device: int = 0,
    precision: str | None = None,
    threads: int | None = None,
    *,
    eager: bool = False,
) -> Model[Planner]:
    """Start a backend, warm it up and check the known answer. This is the slow part of `load`."""
    if not isinstance(max_queue, int) or max_queue < 1:
        raise S1rtError(f"max_queue must be a whole number of at least 1, not {max_queue!r}.")
    if not isinstance(device, int) or device < 0:
        raise S1rtError(f"device must be the number of a GPU, from 0, not {device!r}.")
    if threads is not None and (not isinstance(threads, int) or threads < 1):
        raise S1rtError(f"threads must be a whole number of at least 1, not {threads!r}.")
    bundle.refuse_if_failed()
    with contextlib.ExitStack() as on_failure:
        with refusing_changes(bundle.folder, bundle.manifest.files):
            started = start_backend(bundle, backend, device, precision, threads, eager=eager)
            scheduler = Scheduler(started, bundle.manifest, max_queue)
            on_failure.callback(scheduler.close)
            started.warm_up()
        check_known_answer(bundle, planner, scheduler)
        on_failure.pop_all()
    model = family_named(bundle.manifest.family).make_model(planner, scheduler)
    model.verdict = read_verdict(bundle)
    weakref.finalize(model, scheduler.close)
    return model
