"""Tries s1rt on a GPU from start to end, and writes all that it finds to one file, for you to send back.

    python -m benchmarks.first_run [CHECKPOINT] [-o first-run.json]

Each step is a process of its own, so that the next runs even if one crashes or loses the GPU. The file holds
no request of yours. It exits with 1 if a step failed.
"""

import argparse
import contextlib
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path

from benchmarks.pass_costs import PEAKS, costs
from s1rt.engines.build.gpus import card_named
from s1rt.runtime.api.files import plan_all, with_model
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.errors import S1rtError
from s1rt.runtime.families.registry import family_named
from s1rt.runtime.files.text import Json, read_json
from s1rt.runtime.loading import open_planner

CHECKPOINT = "cross-encoder/nli-deberta-v3-small"
STEP_SECONDS = 7200
_POLL_SECONDS = 0.2
_WORKLOADS = {"vela": "workloads", "decider": "workloads/decider"}
_PACKAGES = ("s1rt", "tensorrt", "cuda", "nvidia", "triton", "onnx", "polygraphy", "torch", "transformers")
_START = """if True:
    import json, sys, time
    import s1rt
    start = time.perf_counter()
    with s1rt.load(sys.argv[1], "tensorrt") as model:
        backend, ready = model.scheduler.backend, time.perf_counter()
        backend.finish_warm_up()
        times = {"load_seconds": ready - start, "warm_up_seconds": time.perf_counter() - ready}
        print(json.dumps(times | backend.details))
"""


@dataclass(frozen=True)
class Step:
    status: int
    seconds: float
    peak_host_bytes: int
    peak_gpu_bytes: int | None
    """The most that the card's memory grew while it ran, by nvidia-smi."""
    output: Json | None
    log: str
    """The end of it."""


def nvidia_smi(fields: str) -> str | None:
    """Ask about the first GPU that CUDA shows. None if there is no answer."""
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    command = ["nvidia-smi", f"--id={gpu}", f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout.strip()
    return None


def run_step(arguments: Sequence[object]) -> Step:
    """Run Python with these arguments, and watch its memory."""
    start, used = time.perf_counter(), [nvidia_smi("memory.used")]
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=out, stderr=log)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            if time.perf_counter() - start > STEP_SECONDS:
                process.kill()
            used.append(nvidia_smi("memory.used"))
            time.sleep(_POLL_SECONDS)
        process.returncode = os.waitstatus_to_exitcode(ended[1])
        out.seek(0)
        log.seek(0)
        output = None
        with contextlib.suppress(ValueError):  # a step that failed may have printed nothing
            output = json.load(out)
        mebibytes = [int(each) for each in used if each and each.isdecimal()]
        gpu = (max(mebibytes) - mebibytes[0]) << 20 if mebibytes else None
        seconds = time.perf_counter() - start
        return Step(process.returncode, seconds, ended[2].ru_maxrss << 10, gpu, output, log.read()[-8000:])


def write_workloads(bundle: Bundle, folder: Path) -> dict[str, Json]:
    """Write a file for each request to time: the family's workloads, or else its built-in requests."""
    family, planner = bundle.manifest.family, open_planner(bundle)
    if family in _WORKLOADS:
        paths = sorted((Path(__file__).parent / _WORKLOADS[family]).glob("*.json"))
        requests = {path.stem: read_json(path, Json) for path in paths}
    else:
        requests = family_named(family).samples("standard", planner)
    for name, body in requests.items():
        (folder / f"{name}.json").write_text(json.dumps(body))
    return {name: with_model(body, planner.name) for name, body in requests.items()}


def against_floors(bundle: Bundle, requests: dict[str, Json], bench: Json) -> dict[str, Json]:
    """Set each median beside its estimated floor: this card's or, if that is unknown, an RTX 4090's."""
    card = "rtx4090"
    with contextlib.suppress(S1rtError):
        card = name if (name := card_named(bench["hardware"]).name) in PEAKS else card
    trees = {name: plan.trees for name, plan in plan_all(open_planner(bundle), requests).items()}
    floors = dict(zip(trees, costs(bundle, bundle.manifest.engine_kind, trees, PEAKS[card]), strict=True))
    return {
        each["name"]: {
            **{key: each[key] for key in ("tokens", "p50", "launch")},
            "estimated_floor": floors[each["name"]].seconds,
            "floor_of": card,
            "ratio": each["p50"] / floors[each["name"]].seconds,
        }
        for each in bench["timings"]
    }


def first_run(checkpoint: str, output: Path, folder: Path, build_options: Sequence[str] = ()) -> bool:
    """Take every step, and say whether all passed. The file is written after each."""
    installed = {each.name.lower(): each.version for each in metadata.distributions()}
    report: Json = {
        "checkpoint": checkpoint,
        "gpu": nvidia_smi("name,driver_version,memory.total,compute_cap"),
        "versions": {"python": platform.python_version(), "system": platform.platform()}
        | {name: installed[name] for name in sorted(installed) if name.startswith(_PACKAGES)},
        "verdict": "not reached",
        "failed": [],
        "steps": {},
    }

    def note(name: str, failed: bool) -> None:
        report["failed"] += [name] * failed
        print(f"{'FAILED' if failed else 'ok':8}{name}", flush=True)
        output.write_text(json.dumps(report, indent=1))

    def take(name: str, *arguments: object) -> Json | None:
        report["steps"][name] = asdict(step := run_step(arguments))
        note(name, bool(step.status))
        return step.output

    path, on_gpu = folder / "bundle", ("--backend", "tensorrt", "--json")
    note("versions", failed=False)
    take("export", "-m", "s1rt", "export", checkpoint, "-o", path)
    take("build", "-m", "s1rt", "build", path, *build_options)
    take("first start", "-c", _START, path)
    take("second start", "-c", _START, path)
    # Engines that fail verification no longer load, so they are timed before it.
    try:
        requests = write_workloads(Bundle.open(path), folder)
        files = [folder / f"{name}.json" for name in requests]
        if bench := take("bench", "-m", "s1rt", "bench", path, *files, "--runs", 20, *on_gpu):
            report["workloads"] = against_floors(Bundle.open(path), requests, bench)
            note("floors", failed=False)
    except Exception as error:  # whatever it is, the verdict is still wanted
        report["steps"]["floors"] = {"log": repr(error)}
        note("floors", failed=True)
    if verified := take("verify", "-m", "s1rt", "verify", path, "--mode", "audit", "--require-gpu", *on_gpu):
        report["verdict"] = "qualified on a GPU" if verified["passed"] else verified["first_failure"]
    note("verdict", failed=report["verdict"] != "qualified on a GPU")
    return not report["failed"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
        allow_abbrev=False,
        epilog="Any other option goes to `s1rt build`, such as --engines=staged or --tensorrt=classic.",
    )
    parser.add_argument("checkpoint", nargs="?", default=CHECKPOINT, help=f"by default, {CHECKPOINT}")
    parser.add_argument("-o", "--output", type=Path, default=Path("first-run.json"))
    given, others = parser.parse_known_args()
    with tempfile.TemporaryDirectory(dir=given.output.parent) as folder:
        passed = first_run(given.checkpoint, given.output, Path(folder), others)
    print(f"Wrote {given.output}.")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
