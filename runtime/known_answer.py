"""One frozen request that every load replays, since a backend that starts may still compute nonsense."""

from dataclasses import dataclass

import numpy as np

from s1rt.runtime.bundle import MODEL, Bundle
from s1rt.runtime.documents import Json, read_json
from s1rt.runtime.errors import BackendError, BundleError
from s1rt.runtime.plan import Planner
from s1rt.runtime.scheduler import Scheduler

KNOWN_ANSWER = f"{MODEL}/known-answer.json"


@dataclass(frozen=True)
class KnownAnswer:
    request: Json
    logits: list[float]
    """Those of all blocks, flattened."""
    fp32_limit: float
    bf16_limit: float


def check_known_answer(bundle: Bundle, planner: Planner, scheduler: Scheduler) -> None:
    known = read_json(bundle.folder / KNOWN_ANSWER, KnownAnswer, BundleError)
    logits = np.concatenate([block.ravel() for block in scheduler.run(planner.plan(known.request).trees)])
    limit = known.fp32_limit if scheduler.backend.exact else known.bf16_limit
    error = np.abs(logits - known.logits).max() if len(logits) == len(known.logits) else np.inf
    # Logits that are all small would let zeros pass within the limit, so those are refused by name.
    if not error <= limit or (any(known.logits) and not logits.any()):
        name = scheduler.backend.name
        raise BackendError(
            f"The {name} backend failed the known-answer check: its logits are off by {error:.3g}, and the "
            f"limit is {limit:.3g}. `s1rt verify --backend {name}` shows where they go wrong."
        )
