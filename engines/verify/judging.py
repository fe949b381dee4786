"""Holds one target to the frozen cases: graph by graph, then the logits, then the answers."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from s1rt.engines.verify.answers import change_of, response_differences
from s1rt.engines.verify.comparing import Limits, Pair
from s1rt.engines.verify.findings import Findings
from s1rt.engines.verify.results import Subject
from s1rt.engines.verify.running import Finished, Outputs
from s1rt.engines.verify.trials import Replay, columns_of
from s1rt.export.frozen.gates import Gate, Gates
from s1rt.runtime.bundle.manifest import Graph, Manifest
from s1rt.runtime.execution.packing import Piece
from s1rt.runtime.execution.passes import Pass
from s1rt.scoring.arrays import Floats

_SUMS = 10
"""A response's numbers are sums of at most this many probabilities, such as a score over its levels."""


@dataclass(frozen=True, eq=False)
class Judge:
    target: str
    exact: bool
    gates: Gates
    manifest: Manifest
    replays: Sequence[Replay]
    findings: Findings
    _cached: set[str] = field(default_factory=set)
    """The graphs whose outputs came from the cache."""

    def graphs(self, run: Iterator[Finished], graphs: Sequence[Graph]) -> bool:
        """Judge the states as each graph finishes. False if one of them gave no output."""
        for graph in graphs:
            with self.findings.timeline.activity(f"verify {self.target} {graph.name}") as activity:
                finished = next(run)
                activity.cached = finished.cached
                if finished.failure:
                    subject: Subject = "logits" if graph.role == "head" else "states"
                    self.findings.require_none(self.target, subject, graph.name, [finished.failure])
                    return False
                if finished.cached:
                    self._cached.add(graph.name)
                if graph.role != "head":
                    self._states(graph)
        return True

    def logits(self, limits: dict[str, Limits]) -> None:
        """`limits` are by head."""
        pairs: dict[str, dict[str, Pair]] = defaultdict(dict)
        for replay in self.replays:
            trial = replay.trial
            for branch, logits in zip(trial.branches, replay.logits(), strict=True):
                pairs[branch.head][trial.label(branch)] = Pair(trial.case.logits[branch.index], logits)
        for head, own in pairs.items():
            self._compare("logits", head, own, limits.get(head), head in self._cached)

    def answers(self) -> None:
        cached = all(
            branch.head in self._cached for replay in self.replays for branch in replay.trial.branches
        )
        pairs: dict[str, dict[str, Pair]] = defaultdict(dict)
        faults = []
        for replay in (replay for replay in self.replays if replay.trial.case.response is not None):
            case, plan, logits = replay.trial.case, replay.trial.plan, replay.logits()
            if not all(np.isfinite(each).all() for each in logits):
                faults.append(f"In {case.name}, the logits are not finite, so there is no answer.")
                continue
            for before, after in zip(plan.decisions(case.logits), plan.decisions(logits), strict=True):
                if before.scores.size:
                    pairs[before.kind][f"{case.name}, question {before.question}"] = Pair(
                        before.scores, after.scores
                    )
                gate = self.gates.answers.get(before.kind)
                slack = None if self.exact or gate is None else gate.bf16
                if change := change_of(self.target, case.name, before, after, slack, self.gates.margin):
                    self.findings.changes.append(change)
                    if not change.allowed:
                        faults.append(
                            f"In {case.name}, question {change.question} changed: {change.description}"
                        )
            if self.exact:
                tolerance = _SUMS * max((gate.fp32 for gate in self.gates.answers.values()), default=0)
                faults += [
                    f"In {case.name}, {d}."
                    for d in response_differences(case.response, plan.respond(logits), tolerance)
                ]
        for kind, own in pairs.items():
            self._compare(
                "answers", f"{kind} questions", own, self._limits(self.gates.answers.get(kind)), cached
            )
        self.findings.require_none(self.target, "answers", "outcomes", faults)

    def packed_against_alone(self, shared: Outputs, groups: Sequence[Sequence[Piece]]) -> None:
        alone = {
            piece: (replay.trial, [logits for _, logits in packed.logits(outputs)])
            for replay in self.replays
            for piece, (packed, outputs) in zip(replay.pieces, replay.passes.items(), strict=True)
        }
        pairs: dict[str, dict[str, Pair]] = defaultdict(dict)
        for group, (packed, outputs) in zip(groups, shared.items(), strict=True):
            for piece, together in zip(group, _by_piece(group, packed, outputs), strict=True):
                if piece in alone:
                    trial, own = alone[piece]
                    for branch, expected, actual in zip(piece.branches, own, together, strict=True):
                        pairs[branch.head][trial.label(branch)] = Pair(expected, actual)
        for head, compared in pairs.items():
            limits = self._limits(self.gates.tensors.get(head))
            self._compare("logits", f"{head}, packed against alone", compared, limits, head in self._cached)

    def _states(self, graph: Graph) -> None:
        read_only = graph.name == self.manifest.last_stage
        for name, columns in columns_of(graph, self.manifest).items():
            pairs = {}
            for replay in self.replays:
                if recording := replay.trial.case.recordings.get(name):
                    rows = replay.rows(graph.name, recording.tokens, read_only)
                    pairs[replay.trial.case.name] = Pair(
                        recording.values, None if rows is None else rows[:, columns]
                    )
            if pairs:  # which recordings a case must have is checked before anything runs
                self._compare(
                    "states",
                    name,
                    pairs,
                    self._limits(self.gates.tensors.get(name)),
                    graph.name in self._cached,
                )

    def _limits(self, gate: Gate | None) -> Limits | None:
        return None if gate is None else Limits.of(gate, self.exact)

    def _compare(
        self, subject: Subject, place: str, pairs: dict[str, Pair], limits: Limits | None, cached: bool
    ) -> None:
        if limits is None:
            self.findings.require_none(self.target, subject, place, ["No gate was frozen for it."])
        else:
            self.findings.compare(self.target, subject, place, pairs, limits, cached)


def _by_piece(group: Sequence[Piece], packed: Pass, outputs: dict[str, Floats]) -> Iterator[list[Floats]]:
    logits = (each for _, each in packed.logits(outputs))
    return ([next(logits) for _ in piece.branches] for piece in group)
