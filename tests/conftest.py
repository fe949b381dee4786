"""Bundles are compiled once per run, with a cache of the run's own. Copy one before you change it."""

import gc
import logging
import os
from pathlib import Path

import pytest

from s1rt.runtime.bundle import verdict
from tests.support import parse_once
from tests.support.shared_bundles import SharedBundles

# Tests also import ONNX Runtime themselves, and start Polygraphy, which does.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# With torch and transformers loaded, collecting at Python's default rate takes an eighth of an export.
gc.set_threshold(50_000)
parse_once.install()

PARALLEL = "PYTEST_XDIST_WORKER" in os.environ
if PARALLEL:  # thread pools that spin for each other's cores are many times slower
    os.environ |= {"S1RT_THREADS": "1", "OMP_NUM_THREADS": "1"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A quick run compiles only the tiny Vela. Slow files go first, so that the workers end together."""
    for item in items:
        if {"cua_text_bundle", "cua_image_bundle"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)
    slow_files = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow_files)


@pytest.fixture(scope="session")
def run_folder(tmp_path_factory):
    """A folder that all the workers of this run share."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if PARALLEL else own


@pytest.fixture(scope="session", autouse=True)
def cache(run_folder):
    """Set S1RT_TEST_CACHE to keep traces, graphs and engines from one run to the next."""
    folder = Path(os.environ.get("S1RT_TEST_CACHE") or run_folder / "cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("S1RT_CACHE", str(folder))
        yield folder


@pytest.fixture(scope="session")
def shared(request, cache, run_folder):
    """Verifying a shared bundle records no verdict, which would change it under the other tests."""
    write = verdict.write_atomically
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            verdict, "write_atomically", lambda path, data: path.parents[1] == run_folder or write(path, data)
        )
        yield SharedBundles(
            run_folder, {name for item in request.session.items for name in item.fixturenames}
        )


@pytest.fixture(scope="session")
def vela_bundle(shared):
    return shared.get("vela_bundle")


@pytest.fixture(scope="session")
def cua_text_bundle(shared):
    return shared.get("cua_text_bundle")


@pytest.fixture(scope="session")
def cua_image_bundle(shared):
    return shared.get("cua_image_bundle")


@pytest.fixture(scope="session")
def toy_bundle(shared):
    """The trained toy Vela, with no engines."""
    return shared.get("toy_bundle")


@pytest.fixture(scope="session")
def tiny_encoder(shared):
    """Gives the checkpoint of one of `encoders.TINY`, and its bundle, with INT8 graphs but no engines."""
    return shared.encoder


@pytest.fixture(autouse=True)
def own_logger(monkeypatch):
    """The command line takes s1rt's logger, and points it at a stream that closes with the test."""
    logger = logging.getLogger("s1rt")
    monkeypatch.setattr(logger, "handlers", [*logger.handlers])
    monkeypatch.setattr(logger, "propagate", logger.propagate)


@pytest.fixture
def s1rt_log(caplog, monkeypatch):
    """`caplog` with all of s1rt's records."""
    monkeypatch.setattr(logging.getLogger("s1rt"), "propagate", True)
    caplog.set_level(logging.DEBUG, "s1rt")
    return caplog
