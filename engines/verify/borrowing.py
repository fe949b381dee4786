"""Makes audit cases that were not frozen, with the CPU graphs standing in for the reference.

The CPU graphs share neither their delta rule, their convolution nor their attention with the engines, and
those are what chunk edges and long passes put to the test.
"""

from collections.abc import Mapping
from dataclasses import replace

from s1rt.engines.verify.running import run_by_graph
from s1rt.engines.verify.trials import MismatchError, Replay, Trial, columns_of, passes_of
from s1rt.export.frozen.format import FrozenCase, Recording, spread, token_ids_of
from s1rt.runtime.backends.ort.cpu import CpuBackend
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.execution.packing import Size
from s1rt.runtime.files.text import Json
from s1rt.runtime.plan import Planner


def borrowed_trials(bundle: Bundle, planner: Planner, requests: Mapping[str, Json]) -> list[Trial]:
    manifest, backend = bundle.manifest, CpuBackend(bundle)
    recordings: dict[Replay, dict[str, Recording]] = {}
    for name, request in requests.items():
        plan = planner.plan(request)
        trial = Trial(FrozenCase(name, request, None, token_ids_of(plan.trees), {}, []), plan, plan.trees)
        recordings[Replay(trial, Size.capacity(backend.limits), manifest, backend.graphs)] = {}

    for finished in run_by_graph(bundle, backend, passes_of(recordings), manifest.graphs):
        if finished.failure:
            raise MismatchError(finished.failure)
        graph, read_only = finished.graph, finished.graph.name == manifest.last_stage
        for replay, own in recordings.items():
            tokens = None if graph.role == "encoder" else spread(replay.tokens(read_only), len(requests))
            if graph.role != "head" and (rows := replay.rows(graph.name, tokens, read_only)) is not None:
                own |= {
                    name: Recording(rows[:, part], tokens)
                    for name, part in columns_of(graph, manifest).items()
                }
    return [
        replace(replay.trial, case=replace(replay.trial.case, recordings=own, logits=replay.logits()))
        for replay, own in recordings.items()
    ]
