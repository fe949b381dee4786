"""Saves what was compared in Polygraphy's own formats, with the commands that repeat the comparison."""

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from polygraphy.json import save_json
from polygraphy.logger import G_LOGGER

from s1rt.engines.reports.folder import POLYGRAPHY
from s1rt.engines.verify.comparing import Output, run_results
from s1rt.scoring.arrays import Array


def write_polygraphy_files(
    report: Path, outputs: Mapping[str, Sequence[Output]], inputs: Mapping[str, Mapping[str, Array]]
) -> list[str]:
    """`outputs` are by target and `inputs` by graph. The commands are to be run in the report's folder."""
    (report / POLYGRAPHY).mkdir(parents=True, exist_ok=True)
    commands = []
    with G_LOGGER.verbosity(G_LOGGER.CRITICAL):
        for graph, feed in inputs.items():
            save_json([dict(feed)], str(report / POLYGRAPHY / f"{_plain(graph)}.inputs.json"))
        for target, own in outputs.items():
            named = {_plain(output.name): output for output in own}
            if not named:
                continue
            computed, frozen = f"{POLYGRAPHY}/{target}.json", f"{POLYGRAPHY}/{target}.frozen.json"
            run_results(target, {name: o.actual for name, o in named.items()}).save(str(report / computed))
            run_results("frozen", {name: o.expected for name, o in named.items()}).save(str(report / frozen))
            limits = (f"{name}:{output.limit!r}" for name, output in named.items())
            options = ["--check-error-stat", "max", "--rtol", "0", "--atol", *limits]
            commands.append(shlex.join(["polygraphy", "run", "--load-outputs", computed, frozen, *options]))
    return commands


def _plain(name: str) -> str:
    return re.sub(r"\W+", "_", name)
