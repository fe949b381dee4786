"""Saves what was compared in Polygraphy's own formats, with the commands that repeat the comparison."""

import re
import shlex
from pathlib import Path

from polygraphy.json import save_json
from polygraphy.logger import G_LOGGER

from s1rt.engines.verify.compare import run_results
from s1rt.engines.verify.results import Verification

POLYGRAPHY = "polygraphy"


def write_polygraphy_files(verification: Verification, report: Path) -> list[str]:
    """Write the files, and return the commands, which are to be run in the report's folder."""
    (report / POLYGRAPHY).mkdir(parents=True, exist_ok=True)
    commands = []
    with G_LOGGER.verbosity(G_LOGGER.CRITICAL):
        for inputs in verification.twin_inputs:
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


def _plain(name: str) -> str:
    return re.sub(r"\W+", "_", name)
