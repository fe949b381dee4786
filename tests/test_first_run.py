"""The one command for a first run on a GPU, with its processes on the stand-in."""

import json

import pytest

from benchmarks import first_run

pytestmark = pytest.mark.slow

ON_THE_STAND_IN = """if True:
    import runpy, sys
    from s1rt.runtime.bundle.bundle import Bundle
    from tests.support.stand_in import stand_in_device
    with stand_in_device(Bundle.open(sys.argv[1])):
        _, _, how, what, *sys.argv[1:] = sys.argv
        runpy.run_module(what, run_name="__main__") if how == "-m" else exec(what)
"""


def test_an_encoder_goes_through_every_step_and_past_one_that_crashes(tiny_encoder, tmp_path, monkeypatch):
    def on_the_stand_in(arguments, run_step=first_run.run_step):
        taken.append(arguments)
        if len(taken) == 3:
            return run_step(["-c", "import os; os.kill(os.getpid(), 9)"])
        return run_step(
            arguments if len(taken) < 3 else ["-c", ON_THE_STAND_IN, tmp_path / "bundle", *arguments]
        )

    taken, used = [], iter(range(100, 10**6))
    monkeypatch.setattr(first_run, "run_step", on_the_stand_in)
    monkeypatch.setattr(first_run, "nvidia_smi", lambda fields: str(next(used)))
    assert not first_run.first_run(str(tiny_encoder("deberta-v3")[0]), tmp_path / "report.json", tmp_path)

    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["failed"], report["verdict"]) == (["first start"], "qualified on a GPU")
    start = report["steps"]["second start"]
    assert start["peak_host_bytes"] > 10**7 and start["peak_gpu_bytes"] > 0
    assert start["output"]["load_seconds"] > 0 and 2048 in start["output"]["cuda_graph_tokens"]
    assert report["workloads"] and all(each["ratio"] > 1 for each in report["workloads"].values())
    assert "triton" in report["versions"]
