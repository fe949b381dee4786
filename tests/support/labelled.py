"""Decisions and labelled files for the tests of eval, compare and calibrate."""

import json

import numpy as np

from s1rt.runtime.batch.rows import Row
from s1rt.runtime.plan import OptionDecision, Scaling
from s1rt.scoring.probabilities import sigmoid, softmax
from tests.support.commands import run


def row(number, state="text"):
    return Row(number, number + 1, "null", {"state": state})


def decided(kind, names, probabilities):
    return OptionDecision("q", kind, tuple(names), np.array(probabilities), 0.5 if kind == "set" else None)


def scaled(kind, logits, temperature):
    """A decision about the options "0", "1" and so on, or about no and yes."""
    scaling = Scaling(kind, temperature, np.array(logits, float), sigmoid if kind == "set" else softmax)
    names = ("no", "yes") if kind == "noul" else tuple(map(str, range(len(logits))))
    threshold = 0.5 if kind == "set" else None
    return OptionDecision("q", kind, names, scaling.probabilities(temperature), threshold, scaling)


def write_lines(path, lines):
    path.write_text("".join(f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in lines))
    return path


def found(capfd, *arguments, status=0):
    """Run a command on the CPU, and return its JSON, which must not hold NaN."""
    result = run(capfd, *arguments, "--backend", "cpu", "--json")
    assert result.status == status, result.err
    return json.loads(result.out, parse_constant=lambda name: 1 / 0)
