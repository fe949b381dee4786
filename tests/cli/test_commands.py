import io
import json
import sys
from functools import partial

import pytest

from s1rt.runtime.backends import selection
from s1rt.runtime.errors import BackendError
from s1rt.runtime.http.app import create_app
from tests.support import bundles, commands
from tests.support.stand_in import stand_in_device
from tests.support.tampering import copy_of, edit_weight, reseal

pytestmark = pytest.mark.slow

REQUEST = bundles.FIXTURES / "demo/vela.json"


@pytest.fixture
def s1rt(capfd):
    return partial(commands.run, capfd)


def test_compiling_again_takes_everything_from_the_cache(s1rt, vela_bundle, tmp_path):
    assert s1rt("compile", bundles.VELA, "-o", tmp_path / "bundle").status == 0
    again = s1rt("compile", bundles.VELA, "-o", tmp_path / "bundle", "--json")
    report = json.loads(again.out)
    slow = [a for a in report["activities"] if a["name"].startswith(("export", "freeze", "build", "verify"))]
    assert report["passed"] and len(slow) > 20 and all(activity["cached"] for activity in slow)
    assert "preliminary" in again.err and "(cached)" in again.err


def test_compiling_again_keeps_the_qualification_and_a_refused_build_keeps_the_bundle(
    s1rt, vela_bundle, tmp_path, monkeypatch
):
    bundle = copy_of(vela_bundle, tmp_path / "bundle", engines=True)
    with stand_in_device(bundle):
        s1rt("verify", bundle.folder, "--mode", "fast")
    assert "These engines passed" in s1rt("compile", bundles.VELA, "-o", bundle.folder, "--mode", "fast").out
    monkeypatch.setattr("s1rt.engines.build.memory.RESERVE_BYTES", 24_530 << 20)
    assert "--max-tokens" in s1rt("compile", bundles.VELA, "-o", bundle.folder).err
    assert s1rt("verify", bundle.folder, "--mode", "fast", "--require-gpu").status == 0


def test_a_crash_is_not_taken_for_a_failed_check(s1rt, vela_bundle, monkeypatch):
    monkeypatch.setattr("s1rt.engines.verify.verify.verify", lambda *_: 1 / 0)
    outcome = s1rt("verify", vela_bundle.folder)
    assert outcome.status == 3 and "ZeroDivisionError" in outcome.err


def test_the_steps_work_one_by_one(s1rt, vela_bundle, tmp_path):
    bundle, frozen = tmp_path / "bundle", tmp_path / "frozen"
    assert s1rt("export", bundles.VELA, "-o", bundle).status == 0
    assert "no engines. `s1rt build` adds them" in s1rt("verify", bundle, "--mode", "fast").out
    built = s1rt("build", bundle, "--json")
    assert "weights" in built.err and json.loads(built.out)["gpu"] == "rtx4090"
    assert s1rt("freeze", bundles.VELA, "-o", frozen, "--requests", REQUEST).status == 0
    verified = s1rt("verify", bundle, "--frozen", frozen)
    assert verified.status == 0 and verified.out.startswith("PASSED")


def test_inspect_shows_the_kind_the_targets_and_the_kernels_for_any_gpu(s1rt, vela_bundle, tmp_path):
    def shown():
        return " ".join(s1rt("inspect", bundle).out.split())

    bundle = copy_of(vela_bundle, tmp_path / "bundle", engines=True).folder
    assert s1rt("build", bundle, "--gpu", "16GiB").status == 0
    text = shown()
    assert ", split," in text and "SM80, SM86, SM89, SM120, SM121" in text and "16 GiB GPU" in text
    assert "attention, for SM80, SM86, SM89, SM90" in text
    assert s1rt("build", bundle, "--gpu", "L4", "--engines", "staged").status == 0
    text = shown()
    assert ", staged," in text and "the L4" in text and "Kernels" not in text


def test_compile_builds_the_kind_of_engines_that_it_is_asked_for(s1rt, tmp_path):
    outcome = s1rt("compile", bundles.VELA, "-o", tmp_path, "--engines", "staged", "--mode", "fast", "--json")
    assert outcome.status == 0 and json.loads(outcome.out)["build"]["kind"] == "staged"


@pytest.mark.parametrize("command", ["ask {request}", "batch {tmp}/in.jsonl -o {tmp}/out", "serve --port 0"])
def test_the_device_reaches_the_backend(s1rt, vela_bundle, tmp_path, command):
    (tmp_path / "in.jsonl").write_text(json.dumps(json.loads(REQUEST.read_text())))
    name, *rest = (part.format(request=REQUEST, tmp=tmp_path) for part in command.split())
    with stand_in_device(vela_bundle) as gpu:
        gpu.count, gpu.capabilities = 2, {1: (7, 5)}
        outcome = s1rt(name, vela_bundle.folder, *rest, "--backend", "tensorrt", "--device", "1")
    assert outcome.status == 2 and "SM75" in outcome.err


def test_the_device_reaches_an_apps_backend(vela_bundle):
    with stand_in_device(vela_bundle) as gpu, pytest.raises(BackendError, match="SM75"):
        gpu.count, gpu.capabilities = 2, {1: (7, 5)}
        create_app(vela_bundle.folder, "tensorrt", device=1)


def test_a_mismatch_exits_1_and_names_the_place(s1rt, vela_bundle, tmp_path):
    bundle = copy_of(vela_bundle, tmp_path / "bundle")
    edit_weight(bundle, "stage0", "norm.weight", lambda weight: weight + 0.01)
    outcome = s1rt("verify", reseal(bundle.folder).folder, "--mode", "fast")
    assert outcome.status == 1 and "First failure: cpu, stage0" in outcome.out


def test_an_error_leaves_no_earlier_report(s1rt, vela_bundle, tmp_path):
    assert s1rt("verify", vela_bundle.folder, "--mode", "fast", "--report", tmp_path).status == 0
    assert s1rt("verify", vela_bundle.folder, "--tighten", "2", "--report", tmp_path).status == 2
    assert not (tmp_path / "report.json").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_ask_reads_a_file_or_standard_input(s1rt, vela_bundle, monkeypatch, encoding):
    from_file = s1rt("ask", vela_bundle.folder, REQUEST)
    content = REQUEST.read_text().replace("\n", "\r\n").encode(encoding)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    assert s1rt("ask", vela_bundle.folder).out == from_file.out
    assert list(json.loads(from_file.out)["answers"]) == ["team", "angry"]


def test_inspect_shows_whether_the_engines_ran_on_a_gpu(s1rt, vela_bundle, tmp_path):
    bundle = copy_of(vela_bundle, tmp_path / "bundle", engines=True)
    assert json.loads(s1rt("inspect", bundle.folder, "--json").out)["gpu_qualification"] is None
    assert s1rt("verify", bundle.folder, "--mode", "fast", "--backend", "cpu", "--require-gpu").status == 1
    with stand_in_device(bundle):
        assert s1rt("verify", bundle.folder, "--mode", "fast", "--backend", "tensorrt").status == 0
    assert "passed fast verification" in s1rt("inspect", bundle.folder).out


def test_a_slim_bundle_answers_alike_and_says_why_it_cannot_be_verified(s1rt, vela_bundle, tmp_path):
    assert s1rt("slim", vela_bundle.folder, "-o", tmp_path, "--backend", "cpu").status == 0
    assert (
        s1rt("ask", tmp_path, REQUEST).out == s1rt("ask", vela_bundle.folder, REQUEST, "--backend", "cpu").out
    )
    assert "slimmed" in s1rt("verify", tmp_path).err


def test_bench_accounts_for_every_graph_on_the_cpu_and_on_a_device(s1rt, vela_bundle):
    arguments = ["bench", vela_bundle.folder, REQUEST, "--runs", "1", "--clients", "2"]
    assert "p50 / floor" in s1rt(*arguments, "--backend", "cpu").out
    with stand_in_device(vela_bundle) as gpu:
        gpu.count, gpu.capabilities[0] = 2, (9, 0)
        text = s1rt(*arguments, "--backend", "tensorrt", "--device", "1").out
        result = json.loads(s1rt(*arguments, "--backend", "tensorrt", "--device", "1", "--json").out)
    (timing,) = result["timings"]
    assert list(timing["graphs"]) == ["backbone", "candidate"]
    assert timing["launch"] == ("captured" if timing["tokens"] <= 512 else "direct")
    assert result["details"]["cuda_graph_tokens"] == [64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048]
    assert timing["launch"] in text and f"Execution contexts: {result['details']['contexts']}" in text
    assert timing["floor_ratio"] is None and result["device_bytes"] == vela_bundle.manifest.build.device_bytes
    assert (
        timing["tokens"] == json.loads(s1rt("ask", vela_bundle.folder, REQUEST).out)["usage"]["input_tokens"]
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("compile ./nowhere -o {tmp}/out", "no folder"),
        ("compile {bundle} -o {tmp}/out", "bundle already"),
        ("compile {vela} -o {tmp}", "not an earlier output"),
        ("compile {vela} -o {tmp}/out --gpu b200", "rtx4090"),
        ("compile {vela} -o {tmp}/out --max-tokens 0", "--max-tokens"),
        ("compile {vela} -o {tmp}/out --report {tmp}/out/report", "inside the bundle"),
        ("freeze {vela} -o {tmp}/out --format boundary", "native"),
        ("freeze {vela} -o {tmp}/out --requests {tmp}/bad.json", "questions: Field required"),
        ("verify {tmp}", "not a bundle"),
        ("verify {bundle} --frozen {tmp}", "no frozen tensors"),
        ("verify {bundle} --frozen {bundle}", "s1rt-frozen"),
        ("verify {bundle} --backend cuda", "CUDA"),
        ("ask {bundle} {tmp}/missing.json", "missing.json"),
        ("ask {bundle} {tmp}/bad.json", "(422)"),
        ("bench {bundle} {tmp}/bad.json", "questions: Field required"),
        ("batch {bundle} {tmp}/bad.json -o {tmp}/out --ray auto --device 1", "its own GPU"),
        ("slim {bundle} -o {bundle} --backend cpu", "elsewhere"),
    ],
)
def test_bad_input_exits_2_with_its_cause_and_writes_nothing(s1rt, vela_bundle, tmp_path, arguments, cause):
    (tmp_path / "bad.json").write_text('{"state": "[bold]"}')
    places = {"tmp": tmp_path, "bundle": vela_bundle.folder, "vela": bundles.VELA}
    outcome = s1rt(*(argument.format(**places) for argument in arguments.split()))
    assert outcome.status == 2 and outcome.out == ""
    assert cause in outcome.err.partition("error: ")[2]
    assert [path.name for path in tmp_path.iterdir()] == ["bad.json"]


def test_a_run_on_a_cpu_advises_on_backends_only_if_asked(capfd, monkeypatch, tmp_path):
    monkeypatch.setattr(selection, "_NVIDIA_DRIVER", tmp_path / "absent")
    monkeypatch.setitem(sys.modules, "cuda.bindings.runtime", None)
    commands.run(capfd, "slim", bundles.FIXTURES / "format-1", "--backend", "cpu", "-o", tmp_path / "slim")
    quiet, verbose = (
        commands.run(capfd, "ask", tmp_path / "slim", "--text", "Hi.", "-q", "Is it?", *flags).err
        for flags in ((), ["--verbose"])
    )
    assert len(quiet.splitlines()) == 1 and "tensorrt" not in quiet
    assert "`s1rt build` on the full bundle" in verbose


@pytest.mark.parametrize("command", [(), ("serve",)], ids=str)
def test_a_flag_is_shown_without_a_value(capfd, command):
    page = commands.run(capfd, *command, "--help").out
    assert "--help" in page and "bool" not in page
