"""What one model asks of Ray, whether it is an actor of Ray Data or a replica of Ray Serve."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

from s1rt.runtime.backends.names import BackendChoice
from s1rt.runtime.errors import S1rtError

_THREADS_BESIDE_A_GPU = 4
"""Few are needed, since they only tokenise and score."""


class ActorOptions(TypedDict):
    num_cpus: int
    num_gpus: int
    runtime_env: dict[str, dict[str, str]]


@dataclass(frozen=True)
class Node:
    cpus: int
    gpus: int


@dataclass(frozen=True)
class Actors:
    count: int
    backend: BackendChoice
    threads: int

    @classmethod
    def probe_pass(
        cls,
        nodes: Sequence[Node],
        backend: BackendChoice,
        count: int | None,
        threads: int | None = None,
        *,
        or_fewer: bool = False,
    ) -> "Actors":
        """Fit `count` actors on the nodes, each with `threads`, or with as many as leave room for all.

        By default there are as many as fit, but on the CPU backend without `threads`, one for each node.
        """
        if backend == "auto" and not any(node.gpus for node in nodes):
            backend = "cpu"

        def room(threads: int) -> list[int]:
            return [min(node.cpus // threads, node.cpus if backend == "cpu" else node.gpus) for node in nodes]

        most = sum(room(threads or 1))
        count = count or (sum(map(bool, room(1))) if backend == "cpu" and not threads else most)
        count = min(count, most) if or_fewer else count
        if not 0 < count <= most:
            cpus = f"{threads} CPUs" if threads and threads > 1 else "a CPU"
            raise S1rtError(
                f"The Ray cluster has room for {most} models, not {count or 1}: each needs "
                f"{cpus if backend == 'cpu' else f'a GPU and {cpus}'}. "
                "Add nodes, or change --actors, --threads or --backend."
            )
        widest = max(node.cpus for node in nodes) if backend == "cpu" else _THREADS_BESIDE_A_GPU
        return cls(count, backend, threads or next(n for n in range(widest, 0, -1) if sum(room(n)) >= count))

    def options(self, forwarded: Sequence[str] = ()) -> ActorOptions:
        """Return Ray's options for one actor, which takes the variables in `forwarded` from this process."""
        # A model would otherwise start a thread for every core of its node, whatever Ray has set aside.
        variables = {"S1RT_THREADS": str(self.threads)} | {
            name: os.environ.get(name, "") for name in forwarded
        }
        return ActorOptions(
            num_cpus=self.threads, num_gpus=int(self.backend != "cpu"), runtime_env={"env_vars": variables}
        )
