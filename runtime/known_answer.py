"""One frozen request that every load replays, since a backend that starts may still compute nonsense."""

from dataclasses import dataclass

import numpy as np

from s1rt.runtime.bundle.bundle import MODEL, Bundle
from s1rt.runtime.bundle.precision import Precision
from s1rt.runtime.errors import BackendError, BundleError, RequestError
from s1rt.runtime.execution.scheduler import Scheduler
from s1rt.runtime.files.text import Json, read_json
from s1rt.runtime.plan import Planner

KNOWN_ANSWER = f"{MODEL}/known-answer.json"


@dataclass(frozen=True)
class KnownAnswer:
    request: Json
    logits: list[float]
    """Those of all blocks, flattened."""
    fp32_limit: float
    bf16_limit: float

    def limit(self, precision: Precision) -> float:
        return {Precision.FP32: self.fp32_limit, Precision.BF16: self.bf16_limit}[precision]


def check_known_answer(bundle: Bundle, planner: Planner, scheduler: Scheduler) -> None:
    known = read_json(bundle.folder / KNOWN_ANSWER, KnownAnswer, BundleError)
    try:
        blocks = scheduler.run(planner.plan(known.request).trees)
    except RequestError as refusal:
        raise BundleError(f"{bundle.folder} refuses its own known-answer request: {refusal}") from refusal
    logits = np.concatenate([block.ravel() for block in blocks])
    limit = known.limit(scheduler.backend.precision)
    error = np.abs(logits - known.logits).max() if len(logits) == len(known.logits) else np.inf
    if any(known.logits) and not logits.any():  # which would be within the limit of logits that are all small
        fault = "its logits are all zero"
    elif not error <= limit:
        fault = f"its logits are off by {error:.3g}, and the limit is {limit:.3g}"
    else:
        return
    name = scheduler.backend.name
    raise BackendError(
        f"The {name} backend failed the known-answer check: {fault}. "
        f"`s1rt verify --backend {name}` shows where they go wrong."
    )
