"""What transformers and PEFT save must answer as they do themselves, with the whole model loaded."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers

import s1rt
from s1rt.export.exporter import export
from s1rt.export.families.open import open_checkpoint
from s1rt.store.frozen.read import read_frozen
from tests.support import bundles, commands
from tests.support.checkpoints import StockBackbone, all_tensors, edited_json, edited_tensors, refused
from tests.support.cua_cases import load_case
from tests.support.vela_cases import assert_same

pytestmark = pytest.mark.slow

CLASSES = {
    "text": transformers.AutoModelForCausalLM,
    "multimodal": transformers.AutoModelForImageTextToText,
}
CASES = {"text": "text-goals", "multimodal": "image-two-questions"}
EMBEDDINGS = "model.language_model.embed_tokens.weight"
SHARD = "model.safetensors-00001-of-00002.safetensors"


def stock(mode):
    return CLASSES[mode].from_pretrained(bundles.CUA_BASE, dtype=torch.float32)


def save(model, folder, **options):
    """As transformers 5 saves a model and its processor, whose own class needs torchvision."""
    model.save_pretrained(folder, **options)
    transformers.AutoTokenizer.from_pretrained(bundles.CUA_BASE).save_pretrained(folder)
    processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(bundles.CUA_BASE)
    nested = {"image_processor": processor.to_dict(), "processor_class": "Qwen3VLProcessor"}
    (folder / "processor_config.json").write_text(json.dumps(nested))
    return folder


def trained(model, folder, **options):
    """Give a model an adapter that moves every trainable tensor, and save it."""
    torch.manual_seed(0)
    adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | options))
    with torch.no_grad():
        for parameter in (p for p in adapted.parameters() if p.requires_grad):
            parameter += 0.03 * torch.randn_like(parameter)
    adapted.save_pretrained(folder)
    return adapted.eval()


def assert_answers_as_recorded(checkpoint, mode, folder):
    case = load_case(CASES[mode])
    with s1rt.load(export(checkpoint, folder).folder, "cpu") as model:
        assert_same(model.system_one_request(case["request"])["answers"], case["response"]["answers"], 1e-4)


@pytest.mark.parametrize("mode", CLASSES)
def test_a_merged_model_answers_as_its_adapter_did(mode, tmp_path):
    merged = peft.PeftModel.from_pretrained(stock(mode), bundles.CUA_ADAPTERS / mode).merge_and_unload()
    folder = str(save(merged, tmp_path / "merged"))
    with refused("--family cua-s1", "merged"):
        open_checkpoint(folder)
    assert_answers_as_recorded(open_checkpoint(folder, family="cua-s1"), mode, tmp_path / "bundle")


def test_a_base_that_was_saved_again_answers_as_before(tmp_path):
    folder = save(stock("multimodal"), tmp_path / "base", max_shard_size="1MB")
    assert not (folder / "preprocessor_config.json").exists()
    checkpoint = open_checkpoint(
        str(folder), family="cua-s1", adapter=str(bundles.CUA_ADAPTERS / "multimodal")
    )
    assert_answers_as_recorded(checkpoint, "multimodal", tmp_path / "bundle")


def test_a_text_model_may_have_either_prefix_and_a_stale_index(tmp_path):
    folder = save(stock("text"), tmp_path / "text")
    digest = open_checkpoint(str(folder), family="cua-s1").source.digest
    shutil.copy(bundles.CUA_BASE / "model.safetensors.index.json", folder)
    assert open_checkpoint(str(folder), family="cua-s1").source.digest == digest
    (folder / "model.safetensors.index.json").unlink()
    with edited_tensors(folder / "model.safetensors") as tensors:
        for name in list(tensors):
            tensors[name.replace("language_model.", "")] = tensors.pop(name)
    assert open_checkpoint(str(folder), family="cua-s1").source.digest == digest


def test_a_tied_model_may_store_its_output_matrix_if_that_is_equal(cua):
    def digest():
        return open_checkpoint(
            str(cua / "base"), family="cua-s1", adapter=str(cua / "adapter/text")
        ).source.digest

    without = digest()
    with edited_tensors(cua / "base" / SHARD) as tensors:
        tensors["lm_head.weight"] = all_tensors(cua / "base")[EMBEDDINGS].float()
    assert digest() == without
    with edited_tensors(cua / "base" / SHARD) as tensors:
        tensors["lm_head.weight"][40, 0] += 1
    with refused("lm_head.weight", "tie_word_embeddings false"):
        digest()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": r".*\.[12]\.(self_attn|linear_attn)\.(q_proj|in_proj_qkv|in_proj_a)"},
        {"target_modules": "all-linear", "use_rslora": True},
        {
            "target_modules": ["q_proj", "up_proj", "down_proj", "not_in_this_model"],
            "rank_pattern": {"up_proj": 2, r"^model\.layers\.1\.mlp\.down_proj": 7},
            "alpha_pattern": {r"layers\.[02]\..*": 11},
        },
        {
            "target_modules": ["up_proj", "v_proj"],
            "layers_to_transform": [0, 2],
            "exclude_modules": ["v_proj"],
        },
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["o_proj"], "modules_to_save": ["lm_head", "input_layernorm"]},
    ],
    ids=["regex", "rsLoRA", "patterns", "layers", "tables", "tied tables", "saved modules"],
)
def test_a_plain_lora_gives_the_logits_that_peft_does(options, tmp_path):
    trained(stock("text"), tmp_path / "lora", **options)
    checkpoint = open_checkpoint(str(bundles.CUA_BASE), adapter=str(tmp_path / "lora"), family="cua-s1")
    bundle = export(checkpoint, tmp_path / "bundle")
    case = read_frozen(bundle.folder / "frozen").cases[0]
    with torch.inference_mode():
        whole = peft.PeftModel.from_pretrained(stock("text"), tmp_path / "lora").eval()
        logits = whole(torch.tensor(case.token_ids).long()[None]).logits[0, -1, 32:34]
    np.testing.assert_allclose(case.logits[0], logits, atol=1e-4)
    with s1rt.load(bundle.folder, "cpu") as model:
        probabilities = model.system_one_request(case.request)["answers"]["next"]["probabilities"]
    np.testing.assert_allclose(list(probabilities.values()), logits.softmax(0), atol=1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_lora_on_the_whole_vision_tower_merges_as_in_peft_and_verifies(tmp_path, capfd):
    adapted = trained(
        stock("multimodal"), tmp_path / "lora", target_modules=["proj", "qkv", "pos_embed"], bias="all"
    )
    checkpoint = open_checkpoint(str(bundles.CUA_BASE), adapter=str(tmp_path / "lora"), family="cua-s1")
    expected = adapted.merge_and_unload().model.visual.state_dict()
    for name, weight in checkpoint.model.graphs[0].weights.items():
        torch.testing.assert_close(weight.read(), expected[name.replace("projection.", "patch_embed.proj.")])
    assert commands.run(capfd, "verify", export(checkpoint, tmp_path / "bundle").folder).status == 0


@pytest.mark.parametrize("whole_model", [True, False])
def test_a_lora_on_vela_compiles_under_a_name_of_its_own(whole_model, tmp_path, capfd):
    backbone, ids = StockBackbone(bundles.VELA), np.arange(100, 180)
    unadapted, key = backbone(ids[:-1]), torch.nn.Linear(96, 32, bias=False)
    key.weight.data = all_tensors(bundles.VELA)["head.key.weight"]
    key.out_features = len(key.weight)
    vela = torch.nn.ModuleDict({"backbone": backbone.model, "head": torch.nn.ModuleDict({"key": key})})
    adapted = trained(
        vela if whole_model else backbone.model,
        tmp_path / "pii",
        target_modules=["up_proj", "in_proj_qkv", "key"],
    )
    outcome = commands.run(
        capfd, "compile", bundles.VELA, "--adapter", tmp_path / "pii", "-o", tmp_path / "out"
    )
    assert outcome.status == 0, outcome.err
    with s1rt.load(tmp_path / "out", "cpu") as model:
        assert model.name == json.loads((bundles.VELA / "config.json").read_bytes())["model_name"] + "+pii"
        np.testing.assert_allclose(model.hidden_states(ids), backbone(ids), atol=2e-4)
    assert np.abs(backbone(ids)[:-1] - unadapted).max() > 0.05
    graphs = open_checkpoint(str(bundles.VELA), adapter=str(tmp_path / "pii")).model.graphs
    adapted.merge_and_unload()
    (candidate,) = (graph for graph in graphs if graph.name == "candidate")
    torch.testing.assert_close(candidate.weights["key.weight"].read(), key.weight.data)


def test_older_spellings_in_a_config_mean_what_they_do_in_transformers(vela):
    original = open_checkpoint(str(vela)).model.backbone
    with edited_json(vela / "config.json") as config:
        fields = config["backbone_config"]
        rope = fields.pop("rope_parameters")
        fields |= {name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor")}
        fields |= {"rope_scaling": rope, "layer_types": None, "full_attention_interval": 4}
        config["best_loss"] = float("nan")
    assert open_checkpoint(str(vela)).model.backbone == original
    theirs = transformers.Qwen3_5TextConfig(**fields)
    assert tuple(theirs.layer_types) == original.config.layer_types
    assert theirs.rope_parameters["rope_theta"] == original.config.rope_parameters.rope_theta
