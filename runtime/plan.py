"""What a model family hands to the rest of s1rt: trees of tokens to run, and how to read their logits.

Packing, the backends and the verifier know requests only through these types.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol, Self, runtime_checkable

import numpy as np

from s1rt.runtime.errors import BackendError
from s1rt.runtime.files.text import Json
from s1rt.scoring.arrays import Array, Doubles, Floats, Ints
from s1rt.scoring.outcomes import MarkedSpan as MarkedSpan
from s1rt.scoring.outcomes import Outcome
from s1rt.scoring.probabilities import softmax
from s1rt.scoring.values import Found

Mode = Literal["fast", "standard", "audit"]
"""Which built-in requests are wanted: a short one; one of every kind; or also the edges and the longest."""


@dataclass(frozen=True, eq=False)
class GraphCall:
    """One run of a head or an encoder. Zeros appended to its inputs must not change its result."""

    graph: str
    inputs: Mapping[str, Array] = field(default_factory=dict)
    rows: Mapping[str, Ints] = field(default_factory=dict)
    """Further inputs, which name tokens by their index in prefix + block. The head's hidden states are those
    of all the tokens named, in order, even by an entry that the graph does not take."""
    batchable: bool = False
    """Output row i depends on row i of each input alone, so the calls of one pass can run as one."""


class Readout(Protocol):
    """Turns the hidden states of one block into its logits."""

    def calls(self) -> Sequence[GraphCall]:
        """List the head calls to run on the block's hidden states. There is at least one."""

    def logits(self, outputs: Sequence[Floats]) -> Floats:
        """Return the block's logits, from the outputs of `calls`."""


@dataclass(frozen=True, eq=False)
class Block:
    """Tokens that see their tree's prefix and themselves. There may be none."""

    name: str
    """Says which block this is in reports, such as the question's id. Unique within a plan."""
    ids: Ints
    readout: Readout


@dataclass(frozen=True, eq=False)
class Image:
    """Features that replace the embeddings of some prefix tokens."""

    tokens: Ints
    """Indices in the prefix, one per feature row."""
    features: Floats | GraphCall
    """[rows, hidden], or the encoder call that computes them."""


@dataclass(frozen=True, eq=False)
class Tree:
    """A prefix of at least one token, and the blocks that continue it. An encoder's blocks are empty."""

    prefix: Ints
    blocks: tuple[Block, ...]
    image: Image | None = None
    positions: Ints | None = None
    """[3, prefix] rotary positions; by default 0, 1, 2, ... Blocks count on from the highest."""
    trim: bool = False
    """Whether to drop each block's tokens after the last one that is read, on which nothing then depends."""
    token_types: Ints | None = None
    """[prefix]: which text of a pair each token belongs to, for a backbone that embeds that. By default 0."""


@dataclass(frozen=True, eq=False)
class Scaling:
    """How a temperature governs a decision, whose probabilities are `link(logits / temperature)`."""

    setting: str
    """The temperature's name in `FittedSettings`. Questions that share it are fitted together."""
    temperature: float
    logits: Doubles
    link: Callable[[Doubles], Doubles] = softmax
    """Also takes logits that are stacked on a new first axis. Decisions with equal links are stacked."""

    def probabilities(self, temperature: float) -> Doubles:
        return self.link(self.logits / temperature)


@dataclass(frozen=True, eq=False)
class OptionDecision:
    """The outcome of a question about options, in the form that the gates judge."""

    question: str
    kind: str
    names: tuple[str, ...]
    """In the request's order. Those of a noul are "no" and "yes"."""
    probabilities: Doubles
    threshold: float | None = None
    """Options above it are selected, and a noul above it says yes. With None, the likeliest is chosen."""
    scaling: Scaling | None = None
    """None if the model has no temperature for this question."""
    threshold_setting: str | None = None
    """The threshold's name in the family's `FittedSettings`. None unless the model itself supplied it."""
    window: range | None = None
    """If a noul read in windows, the state's tokens in the one that gave the answer."""

    @property
    def scores(self) -> Doubles:
        """What the gate for its kind applies to."""
        return self.probabilities

    @property
    def outcome(self) -> Outcome:
        values = self.probabilities
        picked = [values.argmax()] if self.threshold is None else np.flatnonzero(values > self.threshold)
        if self.kind == "noul" and self.threshold is not None:
            picked = np.array([int(values[1] > self.threshold)])
        return Outcome(self.names, values, tuple(self.names[index] for index in picked))


@dataclass(frozen=True, eq=False)
class SpanDecoder:
    """Finds the spans for any probabilities, trimmed as labels are. Ranges count in the whole text."""

    names: tuple[str, ...]
    words: Ints
    """[words, 2]: the range of each row of the logits."""
    inputs: Mapping[str, tuple[int, int]]
    """The ranges that the response reports on, and counts its offsets in, by name. A sole one needs none."""
    decode: Callable[[Doubles, float], tuple[MarkedSpan, ...]]
    """Takes [words, labels] probabilities and a threshold."""


@dataclass(frozen=True, eq=False)
class SpanDecision:
    """The outcome of a question about words, in the form that the gates judge."""

    question: str
    text: str
    logits: Doubles
    """[words, labels], merged over windows and divided by the temperature."""
    threshold: float
    """On probabilities."""
    spans: tuple[MarkedSpan, ...]
    windowed: bool = False
    probe_threshold: float | None = None
    """If there is one, the number of spans at this threshold chose `threshold`."""
    scaling: Scaling | None = None
    threshold_setting: str | None = None
    decoder: SpanDecoder | None = None
    tokens: int = 0
    """Of the text, if the threshold depends on them."""
    reported: Sequence[Found[str]] = ()
    """The spans as a response gives them, which a family may have cut to its inputs, or made whole."""
    highest: float = 0.0
    """The probability of the likeliest word in the inputs."""
    names_inputs: bool = False
    """Whether each span of a response names its input."""
    kind: ClassVar[str] = "span"

    @property
    def scores(self) -> Doubles:
        return self.logits


Decision = OptionDecision | SpanDecision


class Plan(Protocol):
    """A checked and tokenised request. `logits` hold one array per block, in the order of `trees`.

    `SystemOnePlan` implements it for every family.
    """

    @property
    def trees(self) -> Sequence[Tree]: ...

    @property
    def truncated(self) -> bool:
        """Whether text was cut to fit the context length, so that some question did not see all of it."""

    def respond(self, logits: Sequence[Floats]) -> Json:
        """Write the System One response."""

    def decisions(self, logits: Sequence[Floats]) -> Sequence[Decision]:
        """Return one decision per question."""


def require_finite(logits: Sequence[Floats]) -> None:
    """Refuse to answer from NaN or infinity. NaN passes no threshold, so it would read as "nothing found"."""
    if not all(np.isfinite(values).all() for values in logits):
        raise BackendError("The model gave logits that are not finite. Check it with `s1rt verify`.")


@dataclass(frozen=True)
class ModelCard:
    """A model's entry in `GET /v1/models`."""

    name: str
    release_date: str
    description: str


class Planner(Protocol):
    """A family's request handling. It needs no backend, and is safe to call from many threads."""

    @classmethod
    def open(cls, folder: Path, graphs: Collection[str], options: Any, legacy: bool = False) -> Self:
        """Read a bundle's model folder. `graphs` names its graphs; `options` are the family's `Options`.

        With `legacy`, requests are read by the publisher's unsafe rules. That is only for what was recorded
        under those: frozen tensors and batch journals that do not say otherwise, and the publishers' own.
        """

    @property
    def name(self) -> str:
        """The model name that requests give."""

    @property
    def card(self) -> ModelCard: ...

    def plan(self, body: object) -> Plan:
        """Check and tokenise a System One body, or raise `RequestError`."""


@runtime_checkable
class WindowPlanner(Planner, Protocol):
    """A planner that can put a noul to windows of a text, and say where one lies."""

    def characters(self, state: str, tokens: range) -> tuple[int, int]:
        """Find where the tokens of an `OptionDecision.window` start and end."""
