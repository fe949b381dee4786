import pytest

from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.bundle.manifest import Backbone, Graph, GraphFile, Manifest, Source, TensorSpec
from s1rt.runtime.files.digests import records_of
from s1rt.runtime.files.text import write_json
from s1rt.store.bundles import write_manifest


@pytest.fixture
def bundle(tmp_path):
    """The least that opens: two files, and a manifest of three graphs."""
    folder = tmp_path / "bundle"
    write_json(folder / "model/a.json", "a")
    write_json(folder / "models/b.json", "b")
    variants = {"cpu": GraphFile("g.onnx", (), (), (TensorSpec("y", "float32", ()),))}
    manifest = Manifest(
        family="vela",
        source=Source("modèle", None, None, "0"),
        tools={},
        backbone=Backbone(8, 8, 64, 4, 1),
        axis_limits={},
        graphs=tuple(Graph(role, role, variants) for role in ("input", "stage", "head")),
        files=records_of(folder),
    )
    write_manifest(folder, manifest)
    return Bundle(folder, manifest)
