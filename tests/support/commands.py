"""Runs the command line in this process."""

import logging
from dataclasses import dataclass

import pytest

from s1rt.cli import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str


def run(capfd, *arguments):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as exit:
        logger = logging.getLogger("s1rt")
        for setting in ("level", "handlers", "propagate"):  # which the command line takes over
            patch.setattr(logger, setting, getattr(logger, setting))
        main([str(argument) for argument in arguments])
    return Outcome(exit.value.code, *capfd.readouterr())
