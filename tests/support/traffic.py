"""Requests for the tiny models, and a way to hold their passes so that tests need no timing."""

import contextlib
import threading

import pytest

from s1rt.runtime.backends.contract import Backend
from s1rt.runtime.families.registry import family_named
from tests.support.servers import PATIENCE, wait_until

CHOICE = {"type": "choice", "instructions": "Which team?", "criteria": {"billing": None, "shipping": None}}


def request_for(model, state="My card was charged twice.", **questions):
    """Both families take it, in text mode."""
    return {"model": model.name, "state": state, "questions": questions or {"team": CHOICE}}


def samples_for(model):
    return list(family_named(model.family).samples("standard", model.planner).values())


class Passes:
    """Passes wait at the backend's door until `release`. `before` is called for each, and may raise."""

    def __init__(self):
        self.started = 0
        self.before = lambda program: None
        self._released = threading.Event()

    def wait_for_one(self):
        wait_until(lambda: self.started)

    def release(self):
        self._released.set()

    def enter(self, program):
        self.started += 1
        assert self._released.wait(PATIENCE)
        self.before(program)


@contextlib.contextmanager
def held_passes():
    passes, run = Passes(), Backend.run

    def held(backend, program):
        passes.enter(program)
        return run(backend, program)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Backend, "run", held)
        try:
            yield passes
        finally:
            passes.release()
