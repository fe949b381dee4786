"""The model object that `s1rt.load` returns."""

from collections.abc import Sequence
from typing import Generic, Protocol, TypeVar

from s1rt.runtime.documents import Json
from s1rt.runtime.plan import Planner, Tree
from s1rt.scoring.arrays import Floats

P = TypeVar("P", bound=Planner, covariant=True)


class Runner(Protocol):
    def run(self, trees: Sequence[Tree]) -> list[Floats]:
        """The logits of every block, in order."""


class Model(Generic[P]):
    def __init__(self, planner: P, runner: Runner) -> None:
        self.planner = planner
        self._runner = runner

    def system_one_request(self, body: object) -> Json:
        """Answer one System One request, or raise `RequestError`."""
        plan = self.planner.plan(body)
        return plan.respond(self._runner.run(plan.trees))
