"""Whether the frozen cases are enough for a pass to mean something, and what they leave out."""

from collections.abc import Iterator, Sequence

from s1rt.engines.verify.trials import Trial, columns_of
from s1rt.export.frozen.format import Frozen
from s1rt.export.frozen.gates import Gates
from s1rt.runtime.bundle.manifest import Manifest
from s1rt.runtime.plan import SpanDecision

_LOOSE = 0.25


def missing_recordings(trials: Sequence[Trial], frozen: Frozen, manifest: Manifest) -> Iterator[str]:
    """Our own format must record every graph before the heads. No format may record one that is not there."""
    if not trials:
        yield "There is no case to check."
    for trial in trials:
        has_image = any(tree.image for tree in trial.trees)
        graphs = [g for g in manifest.graphs if g.role != "head" and (has_image or g.role != "encoder")]
        expected = {name for graph in graphs for name in columns_of(graph, manifest)}
        recorded = trial.case.recordings.keys()
        for name in sorted(recorded - expected):
            yield f"In {trial.case.name}, {name} is frozen, but the bundle has no such output."
        for name in sorted(expected - recorded) if frozen.gates else ():
            yield f"In {trial.case.name}, {name} is not frozen."


def blind_spots(trials: Sequence[Trial], gates: Gates, manifest: Manifest) -> Iterator[str]:
    if loose := [
        kind for kind, gate in gates.answers.items() if kind != SpanDecision.kind and gate.bf16 > _LOOSE
    ]:
        kinds = " and ".join(loose)
        yield f"The model itself drifts so far in BF16 that the gate on {kinds} questions says little."
    reached = {branch.head for trial in trials for branch in trial.branches}
    if idle := [
        graph.name for graph in manifest.graphs if graph.role == "head" and graph.name not in reached
    ]:
        yield f"No case reaches {' or '.join(idle)}, so nothing was checked there."
    decisions = (decision for trial in trials for decision in trial.plan.decisions(trial.case.logits))
    spans = [decision for decision in decisions if isinstance(decision, SpanDecision)]
    if not spans:
        return
    if not any(decision.spans for decision in spans):
        yield "No case has a positive span, so span decoding was not checked."
    elif not any(decision.windowed for decision in spans):
        yield "No frozen case has windows, so their merging was not checked. `freeze --mode audit` adds one."
    elif not any(decision.spans for decision in spans if decision.windowed):
        yield "No windowed case has a positive span, so the merging of windows was not checked."
