import json
import os
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors
from safetensors.numpy import save_file

from s1rt.runtime.errors import BundleError
from s1rt.runtime.files.digests import records_of
from s1rt.runtime.files.text import read_json
from s1rt.store.frozen.cua_boundary import (
    SCHEMA,
    BoundaryCase,
    ConfigFiles,
    ModelTensors,
    Provenance,
    read_boundary,
    write_boundary,
)
from s1rt.store.frozen.cua_boundary.format import BoundaryManifest, TensorRecord, answer_of
from s1rt.store.frozen.cua_boundary.relations import BaseConfig, tensor_relations
from tests.support.cua_cases import ADAPTERS, BASE, load_case, planner_for

CONFIGS = ConfigFiles(
    BASE / "config.json", BASE / "preprocessor_config.json", ADAPTERS["multimodal"] / "adapter_config.json"
)
TEXT = json.loads(CONFIGS.base.read_bytes())["text_config"]
SECOND = "tensors/two-1.safetensors"


def case_of(name, recorded="image-two-questions"):
    """A recorded request with its recorded logits, and random features and embeddings."""
    case, random = load_case(recorded), np.random.default_rng(0)
    plan = planner_for("multimodal").plan(case["request"])
    table = random.standard_normal((TEXT["vocab_size"], TEXT["hidden_size"]), np.float32)
    features = random.standard_normal((len(plan.image.tokens), TEXT["hidden_size"]), np.float32)
    outputs = []
    for prompt in plan.prompts:
        embeds = table[prompt.ids]
        embeds[plan.image.tokens] = features
        logits = np.array(case["questions"][prompt.name]["letter_logits"], np.float32)
        outputs.append(ModelTensors(features, embeds, table[0], logits))
    return BoundaryCase(name, case["request"], plan, outputs)


def write(folder, cases=None, dtype="float32"):
    cases = [case_of("two")] if cases is None else cases
    write_boundary(folder, cases, CONFIGS, planner_for("multimodal").letter_ids, Provenance(), dtype)
    return folder


@pytest.fixture(scope="module", params=["float32", "bfloat16"])
def original(request, tmp_path_factory):
    return write(tmp_path_factory.mktemp("boundary") / request.param, dtype=request.param)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "boundary")


@pytest.fixture
def upstream():
    folder = Path(os.environ.get("S1RT_EXTRA_FIXTURES", "absent")) / "cua" / "boundary"
    if not folder.is_dir():
        pytest.skip("needs S1RT_EXTRA_FIXTURES")
    return folder


def edit_manifest(folder, edit=lambda manifest: None):
    """Renew the files' digests, so that only a relation can find the change; then edit the manifest."""
    manifest = json.loads((folder / "manifest.json").read_bytes())
    records = records_of(folder)
    manifest["files"] = {name: asdict(records[name]) for name in records if name != "manifest.json"}
    edit(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


def edit_tensors(folder, edit, schema=SCHEMA):
    dtypes = {"I64": np.int64, "F32": np.float32, "BF16": ml_dtypes.bfloat16}
    tensors = {
        name: np.frombuffer(stored["data"], dtypes[stored["dtype"]]).reshape(stored["shape"]).copy()
        for name, stored in safetensors.deserialize((folder / SECOND).read_bytes())
    }
    edit(tensors)
    save_file(tensors, folder / SECOND, {"schema": schema})
    records = {name: asdict(TensorRecord.of(tensor)) for name, tensor in tensors.items()}
    edit_manifest(folder, lambda manifest: manifest["questions"][1].update(tensors=records))


def refusal(folder):
    with pytest.raises(BundleError) as caught:
        read_boundary(folder)
    return str(caught.value)


def test_what_is_written_is_read_back(original):
    case, boundary = case_of("two"), read_boundary(original)
    assert boundary.dtype == original.name
    assert len(boundary.files) == 7
    assert [(each.case, each.question) for each in boundary.questions] == [("two", "next"), ("two", "second")]
    for question, outputs in zip(boundary.questions, case.outputs, strict=True):
        assert question.request == case.request
        assert question.tensors.inputs_embeds.dtype == np.float32
        assert np.array_equal(question.tensors.inputs_embeds[0], outputs.inputs_embeds.astype(boundary.dtype))


def test_two_runs_give_equal_manifests(folder, original):
    write(folder, dtype=original.name)
    assert (folder / "manifest.json").read_bytes() == (original / "manifest.json").read_bytes()


def test_the_writer_reproduces_upstreams_bundle(upstream, tmp_path):
    theirs, planner = read_boundary(upstream), planner_for("multimodal")
    assert (theirs.dtype, len(theirs.questions), len(theirs.files)) == ("float32", 8, 25)
    cases = []
    for name, request in {question.case: question.request for question in theirs.questions}.items():
        outputs = [
            ModelTensors(t.image_features, t.inputs_embeds[0], t.last_hidden_state[0], t.candidate_logits)
            for t in (question.tensors for question in theirs.questions if question.case == name)
        ]
        cases.append(BoundaryCase(name, request, planner.plan(request), outputs))
    ours = read_boundary(write(tmp_path / "ours", cases))
    assert ours.files.keys() == theirs.files.keys()
    for our, their in zip(ours.questions, theirs.questions, strict=True):
        for name, tensor in vars(their.tensors).items():
            tolerance = 2e-7 if name == "candidate_probabilities" else 0
            np.testing.assert_allclose(getattr(our.tensors, name), tensor, 0, tolerance, strict=True)


def test_a_foreign_folder_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(BundleError, match="not an earlier output"):
        write(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_inconsistent_tensors_do_not_replace_an_earlier_bundle(folder, original):
    case = case_of("two")
    outputs = [replace(each, image_features=each.image_features + 1) for each in case.outputs]
    with pytest.raises(BundleError, match="inputs_embeds do not hold image_features"):
        write(folder, [replace(case, outputs=outputs)])
    assert records_of(folder) == records_of(original)


@pytest.mark.parametrize("names", [["../up"], [""], ["x" * 300], ["same", "same"]])
def test_case_names_must_make_distinct_files(tmp_path, names):
    with pytest.raises(BundleError, match="cannot name its files"):
        write(tmp_path / "out", map(case_of, names))
    assert not any(tmp_path.iterdir())


def test_text_requests_are_refused(tmp_path):
    request = load_case("text-basic")["request"]
    with pytest.raises(BundleError, match="multimodal adapter"):
        write(tmp_path, [BoundaryCase("text", request, planner_for("text").plan(request), [])])


def test_one_changed_byte_in_any_file_is_found(folder):
    for name in read_boundary(folder).files:
        content = (folder / name).read_bytes()
        (folder / name).write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
        assert f"{name} does not match" in refusal(folder)
        (folder / name).write_bytes(content)


def test_the_files_must_be_exactly_those_listed(folder):
    (folder / "inputs" / "stray.txt").touch()
    assert "stray.txt is not listed" in refusal(folder)
    (folder / SECOND).unlink()
    assert f"{SECOND} is missing" in refusal(folder)


@pytest.mark.parametrize("name", ["inputs", SECOND])
def test_links_may_not_leave_the_folder(folder, name):
    (folder / name).symlink_to((folder / name).rename(folder.parent / "outside"))
    assert f"{name}: it is a link" in refusal(folder)


@pytest.mark.parametrize(
    ("name", "content", "fault"),
    [
        (SECOND, b"\0" * 64, "not a safetensors file"),
        ("inputs/two.png", b"other", "not the image in inputs/two.json"),
        ("inputs/two.json", b"{}", "model must be"),
        ("inputs/two.json", b"[", "is not valid"),
        ("configs/processor.json", b"{}", "is not valid"),
    ],
)
def test_files_must_hold_what_their_names_say(folder, name, content, fault):
    (folder / name).write_bytes(content)
    edit_manifest(folder)
    assert name in refusal(folder) and fault in refusal(folder)


def entry(**changes):
    return lambda manifest: manifest["questions"][1].update(changes)


def answer(edit):
    return lambda manifest: edit(manifest["questions"][1]["answer"])


MANIFEST_FAULTS = [
    ("schema is not", lambda m: m.update(schema="cua-s1-multimodal-reference-v2")),
    ("missing required field `execution`", lambda m: m.pop("execution")),
    ("environment.dtype", lambda m: m["environment"].update(dtype="float16")),
    ("outside the folder", lambda m: m["files"].update({"../x": {"sha256": "", "size": 0}})),
    ("does not match its recorded", lambda m: m["files"][SECOND].update(size=1)),
    ("lists no questions", lambda m: m.update(questions=[])),
    ("no question names", lambda m: m["questions"].pop()),
    ("does not list the questions", lambda m: m["questions"].reverse()),
    ("does not list the questions", lambda m: m["questions"].append(m["questions"][0])),
    ("not among its files", entry(image="../two.png")),
    ("ordinary_score_equal", entry(ordinary_score_equal=False)),
    ("image_size_wh", entry(image_size_wh=[240, 320])),
    ("option_keys", entry(option_keys=["cancel", "continue"])),
    ("prompt is not", entry(prompt="<|image_pad|>")),
    ("entry lacks tensor rope_deltas", lambda m: m["questions"][1]["tensors"].pop("rope_deltas")),
    ("input_ids does not match", lambda m: m["questions"][1]["tensors"]["input_ids"].update(sha256="0")),
    ("input_ids does not match", lambda m: m["questions"][1]["tensors"]["input_ids"].update(shape=[236])),
    ("input_ids does not match", lambda m: m["questions"][1]["tensors"]["input_ids"].update(dtype="int32")),
    ("answer does not follow", answer(lambda a: a.update(choice="continue"))),
    ("answer does not follow", answer(lambda a: a.update(confidence=a["confidence"] + 1e-12))),
    ("answer does not follow", answer(lambda a: a.pop("confidence"))),
    ("answer does not follow", answer(lambda a: a["probabilities"].update(cancel=0.66))),
    (
        "answer does not follow",
        answer(lambda a: a.update(probabilities=dict(sorted(a["probabilities"].items())))),
    ),
]


@pytest.mark.parametrize(("fault", "edit"), MANIFEST_FAULTS, ids=[fault for fault, _ in MANIFEST_FAULTS])
def test_a_manifest_that_breaks_one_relation_is_refused(folder, fault, edit):
    edit_manifest(folder, edit)
    assert fault in refusal(folder)


def add(name, index, amount=1):
    def edit(tensors):
        tensors[name][index] += amount

    return edit


def move_last_placeholder(tensors):
    last = tensors["image_token_indices"][-1]
    for name in ("input_ids", "mm_token_type_ids", "inputs_embeds"):
        tensors[name][0, [last, last + 1]] = tensors[name][0, [last + 1, last]]
    tensors["image_token_indices"][-1] += 1


def change_features_throughout(tensors):
    tensors["image_features"] *= 2
    tensors["inputs_embeds"][0, tensors["image_token_indices"]] = tensors["image_features"]


TENSOR_FAULTS = {
    "it lacks tensor attention_mask": lambda t: t.pop("attention_mask"),
    "it has the extra tensor more": lambda t: t.update(more=np.zeros(1)),
    "input_ids has the type I32": lambda t: t.update(input_ids=t["input_ids"].astype(np.int32)),
    "candidate_logits has the type F16": lambda t: t.update(candidate_logits=np.zeros(2, np.float16)),
    "last_hidden_state has the shape": lambda t: t.update(last_hidden_state=t["last_hidden_state"][0]),
    "last_hidden_state is not finite": add("last_hidden_state", (0, 3), np.inf),
    "image_grid_thw is not": add("image_grid_thw", 0, [0, 4, -4]),
    "pixel_values are not": add("pixel_values", (7, 7), 1e-6),
    "input_ids lie outside": add("input_ids", (0, 0), 10_000),
    "attention_mask is not": add("attention_mask", (0, 0), -1),
    "mm_token_type_ids miss": add("mm_token_type_ids", (0, 0)),
    "image_token_indices are not": add("image_token_indices", slice(None)),
    "are not one run": move_last_placeholder,
    "do not hold image_features": add("image_features", (5, 5)),
    "one token two embeddings": add("inputs_embeds", (0, 0, 0)),
    "position_ids do not follow": add("position_ids", (1, 0, 100)),
    "rope_deltas is not": add("rope_deltas", 0),
    "candidate_token_ids are not": add("candidate_token_ids", 1),
    "not the softmax": add("candidate_probabilities", 0, 3e-7),
    "image_features differ": change_features_throughout,
}


@pytest.mark.parametrize("fault", TENSOR_FAULTS)
def test_tensors_that_break_one_relation_are_refused(folder, fault):
    edit_tensors(folder, TENSOR_FAULTS[fault])
    message = refusal(folder)
    assert SECOND in message and fault in message


def test_a_tensor_file_must_declare_the_schema(folder):
    edit_tensors(folder, lambda tensors: None)
    assert len(read_boundary(folder).questions) == 2
    edit_tensors(folder, lambda tensors: None, schema="other")
    assert "schema in its metadata" in refusal(folder)


def test_probabilities_from_torchs_fp32_softmax_are_accepted(tmp_path):
    import torch

    logits = np.random.default_rng(0).normal(20, 3, (2000, 26)).astype(np.float32)
    rounded, exact = (torch.from_numpy(logits).softmax(-1, dtype) for dtype in (torch.float32, torch.float64))
    errors = (rounded - exact).abs().amax(-1)
    worst = int(errors.argmax())
    assert errors[worst] > 1e-7  # which is why the check allows for FP32's own rounding

    case = case_of("two", "image-26-options")
    write(tmp_path, [replace(case, outputs=[replace(case.outputs[0], candidate_logits=logits[worst])])])
    [question] = read_boundary(tmp_path).questions
    [entry] = read_json(tmp_path / "manifest.json", BoundaryManifest).questions
    probabilities = rounded[worst].numpy()
    relations = tensor_relations(
        replace(question.tensors, candidate_probabilities=probabilities),
        replace(entry, answer=answer_of(entry.option_keys, probabilities)),
        case.plan.image.patches,
        read_json(CONFIGS.base, BaseConfig),
    )
    assert [fault for holds, fault in relations if not holds] == []
