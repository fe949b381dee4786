"""Runs the command line in this process."""

from dataclasses import dataclass

import pytest

from s1rt.cli import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str


def run(capfd, *arguments):
    with pytest.raises(SystemExit) as exit:
        main([str(argument) for argument in arguments])
    return Outcome(exit.value.code, *capfd.readouterr())
