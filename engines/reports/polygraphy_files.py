"""Saves what was compared in Polygraphy's own formats, with the commands that repeat the comparison."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from polygraphy.json import save_json
from polygraphy.logger import G_LOGGER

from s1rt.engines.reports.folder import NOTICE, SIGNATURE
from s1rt.engines.verify.compare import run_results
from s1rt.engines.verify.results import Verification
from s1rt.runtime.files.paths import write_atomically

POLYGRAPHY = "polygraphy"

_LOADER = '''"""Feeds Polygraphy the file INPUTS. Numpy has no BF16, so those inputs go as torch tensors."""

import os

import torch
from polygraphy.json import load_json


def load_data():
    bf16 = os.environ["BF16"].split(",")
    for feed in load_json(os.environ["INPUTS"]):
        yield {name: torch.tensor(x).bfloat16() if name in bf16 else x for name, x in feed.items()}
'''


def write_polygraphy_files(verification: Verification, report: Path) -> list[str]:
    """Write the files, and return the commands, which are to be run in the report's folder."""
    (report / POLYGRAPHY).mkdir(parents=True, exist_ok=True)
    commands = []
    with G_LOGGER.verbosity(G_LOGGER.CRITICAL):
        for inputs in {each.graph: each for each in verification.twin_inputs}.values():
            save_json([dict(inputs.feed)], str(report / POLYGRAPHY / f"{_plain(inputs.graph)}.inputs.json"))
        for target in dict.fromkeys(arrays.target for arrays in verification.compared):
            named = {_plain(each.name): each for each in verification.compared if each.target == target}
            computed, frozen = f"{POLYGRAPHY}/{target}.json", f"{POLYGRAPHY}/{target}.frozen.json"
            run_results(target, {name: o.actual for name, o in named.items()}).save(str(report / computed))
            run_results("frozen", {name: o.expected for name, o in named.items()}).save(str(report / frozen))
            limits = (f"{name}:{output.limit!r}" for name, output in named.items())
            options = ["--check-error-stat", "max", "--rtol", "0", "--atol", *limits]
            commands.append(shlex.join(["polygraphy", "run", "--load-outputs", computed, frozen, *options]))
    return commands


def write_engine_commands(verification: Verification, report: Path) -> list[str]:
    """Return a command for each engine that holds it to its FP32 twin, with Polygraphy's runners alone."""
    build, bundle = verification.build, Path(verification.bundle).absolute()
    if build is None:
        return []
    commands = []
    for inputs in {
        each.graph: each for each in verification.twin_inputs if each.graph in build.engines
    }.values():
        feed, outputs = (f"{POLYGRAPHY}/{_plain(inputs.graph)}.{kind}.json" for kind in ("inputs", "twin"))
        twin = ["polygraphy", "run", str(bundle / inputs.twin), "--onnxrt", "--load-inputs", feed]
        settings = [
            f"POLYGRAPHY_USE_TENSORRT_RTX={int(build.flavour == 'rtx')}",
            f"INPUTS={feed}",
            f"BF16={','.join(inputs.bf16)}",
        ]
        engine = [
            "polygraphy",
            "run",
            str(bundle / build.engines[inputs.graph].path),
            "--model-type",
            "engine",
            "--trt",
        ]
        options = ["--data-loader-script", f"{POLYGRAPHY}/inputs.py", "--load-outputs", outputs]
        gate = ["--check-error-stat", "median", "--rtol", "0.02", "--atol", "1e-5"]
        first, second = (
            shlex.join([*twin, "--save-outputs", outputs]),
            shlex.join([*settings, *engine, *options, *gate]),
        )
        commands.append(f"{first} && {second}")
    if commands:
        (report / POLYGRAPHY / "inputs.py").write_text(_LOADER, "utf-8")
    return commands


def _plain(name: str) -> str:
    return re.sub(r"\W+", "_", name)


def write_notice(polygraphy: Path, commands: Sequence[str] = (), on_gpu: Sequence[str] = ()) -> None:
    notice = f"This folder is part of an {SIGNATURE}. The next report deletes it, with all that is in it.\n"
    if commands:
        notice += "\n\n".join(["To repeat the comparison, run these in the folder above:", *commands]) + "\n"
    if on_gpu:
        notice += (
            "\n".join(["\nOn a GPU, these run each engine with Polygraphy's own runner:\n", *on_gpu]) + "\n"
        )
    write_atomically(polygraphy / NOTICE, notice.encode(errors="surrogateescape"))
