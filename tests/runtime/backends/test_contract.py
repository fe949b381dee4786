from typing import ClassVar

import numpy as np
import pytest

from s1rt.runtime.backends.contract import Backend, Program, Step
from s1rt.runtime.bundle.manifest import GraphFile, TensorSpec
from s1rt.runtime.errors import BackendError

_HIDDEN, _ROWS = TensorSpec("hidden", "float32", ("tokens", 2)), TensorSpec("rows", "int32", ("reads",))
_REACH, _READ = TensorSpec("reach", "int32", ("tokens",)), TensorSpec("output", "float32", ("reads", 2))
INPUTS = {
    "hidden": np.zeros((8, 2), np.float32),
    "reach": np.zeros(8, np.int32),
    "rows": np.zeros(3, np.int32),
}


class AxesBackend(Backend):
    """Answers with the sizes that the contract worked out."""

    graphs: ClassVar = {"stage": GraphFile("", (), (_HIDDEN, _REACH, _ROWS), (_READ,))}
    limits: ClassVar = {"tokens": 8, "reads": 4}

    def _run(self, program, axes):
        return axes

    def close(self):
        pass


def run(*inputs):
    steps = tuple(Step("stage", each, f"step {number}") for number, each in enumerate(inputs))
    return AxesBackend().run(Program(steps, ()))


def test_sizes_follow_outputs_into_later_steps():
    second = {"hidden": "step 0", "reach": np.zeros(3, np.int32), "rows": np.zeros(1, np.int32)}
    assert run(INPUTS, second) == [{"tokens": 8, "reads": 3}, {"tokens": 3, "reads": 1}]
    with pytest.raises(BackendError, match="reach of graph stage has shape"):
        run(INPUTS, INPUTS | {"hidden": "step 0"})


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"rows": None}, "rows of graph stage is missing"),
        ({"rows": np.zeros(3, np.int64)}, "is int64, not int32"),
        ({"hidden": np.zeros((8, 3), np.float32)}, r"shape \(8, 3\)"),
        ({"hidden": np.zeros(8, np.float32)}, r"shape \(8,\)"),
        ({"rows": np.zeros((3, 1), np.int32)}, r"shape \(3, 1\)"),
        ({"reach": np.zeros(7, np.int32)}, r"shape \(7,\)"),
        ({"rows": np.zeros(0, np.int32)}, "takes 1 to 4 reads, not 0"),
        ({"rows": np.zeros(5, np.int32)}, "takes 1 to 4 reads, not 5"),
    ],
)
def test_an_input_that_the_graph_does_not_declare_never_reaches_a_backend(fault, message):
    with pytest.raises(BackendError, match=message):
        run(INPUTS | fault)


def test_an_output_expires_after_its_last_reader_unless_it_is_fetched():
    reads = {"a": (), "b": ("a",), "unread": ("a",), "kept": ("b",), "last": ("kept", "b")}
    steps = tuple(Step("graph", {name: name for name in names}, output) for output, names in reads.items())
    expiries = Program(steps, ("kept", "last")).expiries()
    assert [sorted(names) for names in expiries] == [[], [], ["a", "unread"], [], ["b"]]
