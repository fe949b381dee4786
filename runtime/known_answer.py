"""A few frozen requests that every load replays, since a backend that starts may still compute nonsense."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from s1rt.runtime.bundle.bundle import KNOWN_ANSWER, Bundle
from s1rt.runtime.bundle.precision import Precision
from s1rt.runtime.errors import BackendError, BundleError, RequestError
from s1rt.runtime.execution.packing import Size, split
from s1rt.runtime.execution.scheduler import Scheduler
from s1rt.runtime.files.text import Json, read_json
from s1rt.runtime.plan import Planner, Tree
from s1rt.scoring.arrays import Floats


@dataclass(frozen=True)
class KnownAnswer:
    request: Json
    logits: list[float]
    """Those of all blocks, flattened."""
    fp32_limit: float
    bf16_limit: float
    others: tuple["KnownAnswer", ...] = ()
    """Further requests, which reach the heads that this one does not."""
    int8_limit: float = 0.0
    """Bundles of format 1 have none, and no INT8 graphs."""

    def limit(self, precision: Precision) -> float:
        limits = self.fp32_limit, self.bf16_limit, self.int8_limit
        return dict(zip(Precision, limits, strict=True))[precision]


def check_known_answer(bundle: Bundle, planner: Planner, scheduler: Scheduler) -> None:
    """Run the known requests together, so that they share a pass, and fail if one's logits are off."""
    first = read_json(bundle.folder / KNOWN_ANSWER, KnownAnswer, BundleError)
    try:
        planned = [
            (known, planner.plan(_allowing_cuts(known.request)).trees) for known in (first, *first.others)
        ]
        # Engines built with a low --max-tokens may be too small for the others.
        planned[1:] = [pair for pair in planned[1:] if _fits(pair[1], scheduler)]
        company = [] if len(planned) > 1 else [_neighbour_of(planned[0][1][0])]
        blocks = iter(
            scheduler.run([*company, *(tree for _, trees in planned for tree in trees)])[len(company) :]
        )
    except RequestError as refusal:
        raise BundleError(f"{bundle.folder} refuses its own known-answer request: {refusal}") from refusal
    for known, trees in planned:
        logits = np.concatenate([next(blocks).ravel() for tree in trees for _ in tree.blocks])
        if fault := _fault(known, logits, known.limit(scheduler.backend.precision)):
            name = scheduler.backend.name
            raise BackendError(
                f"The {name} backend failed the known-answer check: {fault}. "
                f"`s1rt verify --backend {name}` shows where they go wrong."
            )


def _allowing_cuts(request: Json) -> Json:
    """Let a request be cut, since those stored for a model with a tiny context may have been."""
    questions = {name: {"overflow": "truncate", **each} for name, each in request["questions"].items()}
    return request | {"questions": questions}


def _fits(trees: Sequence[Tree], scheduler: Scheduler) -> bool:
    try:
        return bool(split(trees, Size.capacity(scheduler.backend.limits)))
    except RequestError:
        return False


def _neighbour_of(tree: Tree) -> Tree:
    """Make other tokens to share a pass with. They have no image, since a pass holds only one."""
    return replace(tree, prefix=tree.prefix[::-1], blocks=tree.blocks[:1], image=None)


def _fault(known: KnownAnswer, logits: Floats, limit: float) -> str | None:
    if any(known.logits) and not logits.any():  # which would be within the limit of logits that are all small
        return "its logits are all zero"
    error = np.abs(logits - known.logits).max() if len(logits) == len(known.logits) else np.inf
    return None if error <= limit else f"its logits are off by {error:.3g}, and the limit is {limit:.3g}"
