import pytest

from s1rt.export.families.open import open_checkpoint
from tests.support import bundles
from tests.support.checkpoints import edited_json, refused


def test_the_encoder_model_is_refused_with_what_is_supported(vela):
    (vela / "config.json").write_text('{"model_type": "vela2-encoder", "architectures": ["ModernBertModel"]}')
    with refused("'vela2-encoder'", "decoders", "vela2-decoder", "qwen3_5"):
        open_checkpoint(str(vela))


@pytest.mark.parametrize("content", ["", "[]", '{"model_type": 1}', '{"model_type": "vela2-decoder"}'])
def test_a_config_that_is_none_is_named(vela, content):
    (vela / "config.json").write_text(content)
    with refused(vela / "config.json"):
        open_checkpoint(str(vela))


def test_a_wrong_folder_is_told_what_it_is(vela_bundle, tmp_path):
    hints = {
        tmp_path: "no config.json",
        vela_bundle.folder: "a bundle already",
        bundles.CUA_ADAPTERS / "text": "--adapter",
    }
    for folder, hint in hints.items():
        with refused(folder, hint):
            open_checkpoint(str(folder))


def test_code_in_a_checkpoint_is_never_run(vela, tmp_path):
    (vela / "modeling.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with edited_json(vela / "config.json") as config:
        config["auto_map"] = config["backbone_config"]["auto_map"] = {"AutoModel": "modeling.Model"}
    bundles.exported(vela, tmp_path / "bundle")
    assert not (tmp_path / "ran").exists()
