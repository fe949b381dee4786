import shutil

import pytest

import s1rt
from s1rt.engines.slim import slim
from s1rt.runtime.backends.selection import backend_class
from s1rt.runtime.bundle.bundle import FROZEN, MODEL, Bundle
from s1rt.runtime.bundle.formats import MANIFEST
from tests.support.stand_in import stand_in_device
from tests.support.traffic import request_for

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("backend", ["cpu", "tensorrt"])
def test_a_slim_bundle_holds_one_backends_files_and_gives_the_same_answer(vela_bundle, tmp_path, backend):
    slim(vela_bundle, tmp_path / "slim", backend)
    moved = (tmp_path / "slim").rename(tmp_path / "moved")
    files = {path.relative_to(moved).as_posix() for path in moved.rglob("*") if path.is_file()}
    frozen = vela_bundle.files_under(FROZEN) if backend == "tensorrt" else []
    assert all((moved / name).stat().st_nlink == 1 for name in files)
    assert files == {
        MANIFEST,
        *frozen,
        *vela_bundle.files_under(MODEL),
        *backend_class(backend).files(vela_bundle),
    }
    with stand_in_device(vela_bundle):
        with s1rt.load(vela_bundle.folder, backend) as full:
            expected = full.system_one_request(request_for(full))
        with s1rt.load(moved) as model:
            assert (model.backend, model.system_one_request(request_for(model))) == (backend, expected)


def test_a_bundle_slimmed_for_another_backend_says_so(vela_bundle, tmp_path):
    engines = slim(vela_bundle, tmp_path / "engines", "tensorrt")
    with pytest.raises(s1rt.BackendError, match="slimmed for another backend"):
        s1rt.load(engines.folder, "cpu")
    with pytest.raises(s1rt.BundleError, match="slimmed for another backend"):
        slim(engines, tmp_path / "cpu", "cpu")


def test_slimming_never_replaces_the_bundle_or_a_users_files(vela_bundle, tmp_path):
    bundle = Bundle.open(shutil.copytree(vela_bundle.folder, tmp_path / "bundle"))
    for output in (bundle.folder, bundle.folder / "slim", tmp_path):
        with pytest.raises(s1rt.BundleError):
            slim(bundle, output, "cpu")
    bundle.check(bundle.manifest.files)


def test_a_bundle_slimmed_for_tensorrt_keeps_the_kernels_and_their_taps_but_no_graph(vela_bundle, tmp_path):
    engines = slim(vela_bundle, tmp_path / "engines", "tensorrt")
    assert sorted(engines.files_under("kernels")) == sorted(vela_bundle.files_under("kernels")) != []
    assert engines.files_under("graphs") == [f"graphs/mixer{layer}.bin" for layer in range(3)]
    assert not slim(vela_bundle, tmp_path / "cpu", "cpu").files_under("kernels")
