"""Bundles are compiled once per run, with a cache of the run's own. Copy one before you change it."""

import logging
import os

import pytest

from tests.support import bundles

# Tests also import ONNX Runtime themselves, and start Polygraphy, which does.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

PARALLEL = "PYTEST_XDIST_WORKER" in os.environ
if PARALLEL:  # thread pools that spin for each other's cores are many times slower
    os.environ |= {"S1RT_THREADS": "1", "OMP_NUM_THREADS": "1"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A quick run compiles only the tiny Vela."""
    for item in items:
        if {"cua_text_bundle", "cua_image_bundle"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    """Set S1RT_TEST_CACHE to keep traces, graphs and engines from one run to the next."""
    own = tmp_path_factory.getbasetemp()
    folder = os.environ.get("S1RT_TEST_CACHE") or (own.parent if PARALLEL else own) / "cache"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("S1RT_CACHE", str(folder))
        yield folder


@pytest.fixture(scope="session")
def vela_bundle(cache, tmp_path_factory):
    return bundles.compiled(bundles.VELA, tmp_path_factory.mktemp("vela"))


@pytest.fixture(scope="session")
def cua_text_bundle(cache, tmp_path_factory):
    return bundles.compiled(
        bundles.CUA_BASE, tmp_path_factory.mktemp("text"), adapter=bundles.CUA_ADAPTERS / "text"
    )


@pytest.fixture(scope="session")
def cua_image_bundle(cache, tmp_path_factory):
    adapter = bundles.CUA_ADAPTERS / "multimodal"
    return bundles.compiled(bundles.CUA_BASE, tmp_path_factory.mktemp("image"), adapter=adapter)


@pytest.fixture
def s1rt_log(caplog, monkeypatch):
    """`caplog` with all of s1rt's records, even after a test of the command line has taken its logger."""
    monkeypatch.setattr(logging.getLogger("s1rt"), "propagate", True)
    caplog.set_level(logging.DEBUG, "s1rt")
    return caplog
