"""The manifest of format 2: its checksum, what it can describe, and what it keeps to itself."""

import codecs
import shutil
from dataclasses import replace

import pytest

import s1rt
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.bundle.formats import MANIFEST
from s1rt.runtime.bundle.manifest import Build, GraphFile, Kernel, Source, TensorSpec
from s1rt.runtime.bundle.manifest_file import with_checksum
from s1rt.runtime.bundle.precision import Precision
from s1rt.runtime.errors import BundleError
from s1rt.store.bundles import write_manifest
from tests.support import bundles
from tests.support.vela_cases import assert_same, read

COMMIT = "0123456789" * 4
SAVED = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 BE, CRLF": lambda text: codecs.BOM_UTF16_BE + text.replace("\n", "\r\n").encode("utf-16-be"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-le"),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n\n")).encode(),
    "no last line end": lambda text: text.rstrip().encode(),
}


def without_variants(folder, drop):
    """A copy of a stored bundle that lacks the variants for which `drop(graph, variant)` holds."""
    manifest = Bundle.open(shutil.copytree(bundles.FIXTURES / "format-1", folder)).manifest
    graphs = tuple(
        replace(graph, variants={v: file for v, file in graph.variants.items() if not drop(graph.name, v)})
        for graph in manifest.graphs
    )
    write_manifest(folder, replace(manifest, graphs=graphs))
    return folder


def test_any_changed_or_lost_byte_is_noticed(bundle):
    path = bundle.folder / MANIFEST
    whole = path.read_bytes()
    for place, byte in enumerate(whole):
        # A tab for a space leaves the JSON's meaning as it was. The last line end may be lost.
        for other in (bytes([byte ^ 1]), b"\t", b"" if place < len(whole) - 1 else b"\0"):
            path.write_bytes(whole[:place] + other + whole[place + 1 :])
            with pytest.raises(BundleError, match=r"manifest\.json (is damaged|is not|does not have the f)"):
                Bundle.open(bundle.folder)


@pytest.mark.parametrize("version", "012456789")
def test_a_changed_version_is_damage_and_not_another_format(bundle, version):
    path = bundle.folder / MANIFEST
    path.write_bytes(path.read_bytes().replace(b'"version": 3', f'"version": {version}'.encode()))
    with pytest.raises(BundleError, match=r"is damaged.*Copy or compile it again"):
        Bundle.open(bundle.folder)


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_how_an_editor_saved_it_makes_no_difference(bundle, save):
    path = bundle.folder / MANIFEST
    text = path.read_text(encoding="utf-8")
    path.write_bytes(save(text))
    assert Bundle.open(bundle.folder).manifest == bundle.manifest
    path.write_bytes(save(text.replace('"max_tokens": 64', '"max_tokens": 65')))
    with pytest.raises(BundleError, match="is damaged"):
        Bundle.open(bundle.folder)


def test_a_nested_key_named_checksum_is_data_like_any_other(bundle):
    written = write_manifest(bundle.folder, replace(bundle.manifest, tools={"checksum": "a" * 64}))
    assert Bundle.open(bundle.folder).manifest == written


def test_several_outputs_bf16_tensors_targets_and_kernels_are_kept(bundle):
    outputs = (
        TensorSpec("hidden", "bfloat16", ("tokens", 8)),
        TensorSpec("rotary", "float32", ("tokens", 4)),
    )
    first, stage, head = bundle.manifest.graphs
    stage = replace(stage, variants={"bf16": GraphFile("s.onnx", (), (), outputs, Precision.BF16)})
    kernel = Kernel("attention", "attend", 90, "kernels/a.cubin", (8, 1), 128, 1024, ("q", "k"), {"k": 64})
    build = Build("rtx4090", "rtx", "1.0", (), {}, 0, targets=(89, 90), kernels=(kernel,))
    manifest = replace(bundle.manifest, graphs=(first, stage, head), build=build)
    write_manifest(bundle.folder, manifest)
    opened = Bundle.open(bundle.folder)
    assert opened.manifest == manifest
    assert (list(opened.graphs("cpu")), list(opened.graphs("bf16"))) == (["input", "head"], ["stage"])


def test_a_graph_without_any_variant_is_refused(bundle):
    *others, head = bundle.manifest.graphs
    fields = vars(bundle.manifest) | {"graphs": [*others, replace(head, variants={})]}
    (bundle.folder / MANIFEST).write_bytes(with_checksum(fields))
    with pytest.raises(BundleError, match="each graph must have a variant"):
        Bundle.open(bundle.folder)


def test_a_backend_needs_only_its_own_variant(tmp_path):
    folder = without_variants(tmp_path / "bundle", lambda graph, variant: variant != "cpu")
    case = read(folder / "frozen/0.json")
    with s1rt.load(folder, "cpu", noul_calibration=False) as model:
        assert_same(model.system_one_request(case["request"]), case["response"], 1e-4)


@pytest.mark.parametrize("lacking", ["stage0", "span_broad"])
def test_a_backend_whose_variant_a_graph_lacks_is_refused_at_loading(tmp_path, lacking):
    folder = without_variants(tmp_path / "bundle", lambda *pair: pair == (lacking, "cpu"))
    with pytest.raises(s1rt.S1rtError, match=lacking):
        s1rt.load(folder, "cpu").close()


@pytest.mark.parametrize(
    ("given", "written"),
    [
        (("/home/me/base", None, "/home/me/adapters/text/"), ("base", None, "text")),
        (("../private/base", None, "~/text"), ("base", None, "text")),
        (("owner/base", COMMIT, "/home/me/text"), ("owner/base", COMMIT, "text")),
        (("/home/me/base", None, f"owner/cua/text@{COMMIT}"), ("base", None, f"owner/cua/text@{COMMIT}")),
    ],
)
def test_a_source_loses_its_folders_and_keeps_its_hub_ids(bundle, given, written):
    write_manifest(bundle.folder, replace(bundle.manifest, source=Source(*given, "0")))
    assert Bundle.open(bundle.folder).manifest.source == Source(*written, "0")


@pytest.mark.slow
def test_no_file_of_a_compiled_bundle_names_a_folder_of_the_build_machine(cua_text_bundle, cache):
    folders = (bundles.FIXTURES.parent, cache, cua_text_bundle.folder.parent)
    source = cua_text_bundle.manifest.source
    assert (source.checkpoint, source.adapter) == ("base", "text")
    for name in (MANIFEST, *cua_text_bundle.manifest.files):
        content = (cua_text_bundle.folder / name).read_bytes()
        assert not [folder for folder in folders if f"{folder}/".encode() in content], name
