import pytest

from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.bundle.formats import MANIFEST, QUALIFICATION
from s1rt.runtime.bundle.manifest import (
    FORMAT,
    FORMAT_VERSION,
)
from s1rt.runtime.bundle.manifest_file import with_checksum
from s1rt.runtime.errors import BundleError
from s1rt.runtime.files.digests import FileRecord
from s1rt.runtime.files.text import write_json
from s1rt.store.outputs import staged_output


def replace_with_nothing(target):
    with staged_output(target, FORMAT):
        pass


def test_a_moved_bundle_opens_and_checks(bundle, tmp_path):
    moved = Bundle.open(str(bundle.folder.rename(tmp_path / "else where é")))
    moved.check(moved.manifest.files)
    assert moved.manifest == bundle.manifest
    assert moved.files_under("model") == ["model/a.json"]


@pytest.mark.parametrize(("path", "reason"), [("absent", "no such folder"), ("model", "no manifest.json")])
def test_what_is_no_bundle_says_how_to_make_one(bundle, path, reason):
    with pytest.raises(BundleError, match=f"{reason}.*s1rt compile"):
        Bundle.open(bundle.folder / path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": FORMAT_VERSION + 1, "graphs": "laid out otherwise"}, "Upgrade s1rt"),
        ({"format": "s1rt-frozen"}, "does not have the format s1rt-bundle. Give"),
        ({"graphs": []}, "an input graph, stages and heads"),
        ({"backbone": None}, r"not valid.*backbone"),
        ({"files": {"../x": FileRecord("0", 0)}}, "outside the folder"),
        ({"files": {"/x": FileRecord("0", 0)}}, "outside the folder"),
    ],
)
def test_a_manifest_that_cannot_be_trusted_is_refused(bundle, change, message):
    (bundle.folder / MANIFEST).write_bytes(with_checksum(vars(bundle.manifest) | change))
    with pytest.raises(BundleError, match=message):
        Bundle.open(bundle.folder)


def test_a_check_names_every_changed_and_missing_file_among_those_asked_for(bundle):
    write_json(bundle.folder / "model/a.json", "b")
    bundle.check(["models/b.json"])
    (bundle.folder / "models/b.json").unlink()
    with pytest.raises(BundleError, match=r"a\.json does not match.*b\.json is missing.*compile it again"):
        bundle.check(bundle.manifest.files)


def test_a_file_that_the_manifest_does_not_list_fails_the_check(bundle):
    write_json(bundle.folder / "graphs/x", "x")
    with pytest.raises(BundleError, match=r"does not hold graphs/x.*slimmed"):
        bundle.check(["graphs/x"])


def test_output_replaces_an_earlier_bundle_and_an_empty_folder(bundle):
    write_json(bundle.folder / QUALIFICATION, {})
    replace_with_nothing(bundle.folder)
    replace_with_nothing(bundle.folder)
    assert not any(bundle.folder.iterdir())


@pytest.mark.parametrize(
    "manifest", [None, {"name": "a web app"}, [1], {"format": "s1rt-frozen", "files": {}}]
)
def test_output_never_replaces_anything_else(tmp_path, manifest):
    path = tmp_path / "mine" / (MANIFEST if manifest else "notes.json")
    write_json(path, manifest)
    for target in (path.parent, path):
        with pytest.raises(BundleError, match=r"not an earlier output.*Choose another path"):
            replace_with_nothing(target)
    assert path.is_file()


@pytest.mark.parametrize("make", [lambda path: path.touch(), lambda path: path.symlink_to(path.parents[2])])
def test_output_never_deletes_what_a_user_put_in_a_bundle_even_meanwhile(bundle, make):
    with pytest.raises(BundleError, match="would delete model/mine"), staged_output(bundle.folder, FORMAT):
        make(bundle.folder / "model/mine")
    assert (bundle.folder / "model/mine").exists()
    bundle.check(bundle.manifest.files)
