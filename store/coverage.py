"""What must have been compared on a GPU before engines count as qualified. It follows from the manifest."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TypeAlias

from s1rt.runtime.bundle.manifest import Manifest
from s1rt.runtime.bundle.shapes import CHUNK, bucketed
from s1rt.runtime.plan import Mode

Lengths: TypeAlias = tuple[int, tuple[int, ...]]
"""The tokens in a tree's prefix, and in each of its blocks."""

BACKBONE = "the backbone"
"""Stands for the input graph, the engines and the kernels, which all run in every pass."""
SHARED_PASS = "a shared pass"
SAVED_STATES = "two trees that fork in one pass"

_PREFIXES = (1, 37, CHUNK, CHUNK + 1, 1100)
_BLOCKS = (1, 21, 0, CHUNK, CHUNK + 6)


@dataclass(frozen=True)
class Coverage:
    """What was compared on a GPU. A record that lacks a field covers nothing of it."""

    sizes: dict[str, dict[str, list[int]]] = field(default_factory=dict)
    """By head, encoder or `BACKBONE`, and by axis: the sizes that ran, without padding."""
    branches: tuple[str, ...] = ()
    """The ways through the index tables, as `branches_of` names them."""
    each_alone: bool = False
    """Whether each engine and kernel was compared alone, which needs the full bundle."""

    def gaps(self, manifest: Manifest, mode: Mode) -> list[str]:
        """Name what `mode` asks for, and did not run."""
        gaps = [] if self.each_alone else ["each engine and kernel alone, which needs the full bundle"]
        for graph, axes in required_sizes(manifest, mode).items():
            if graph not in self.sizes:
                gaps.append(graph)
                continue
            for axis, buckets in axes.items():
                ran = self.sizes[graph].get(axis, ())
                if missing := [_span(each) for each in buckets if not any(size in each for size in ran)]:
                    gaps.append(f"{graph} with {', '.join(missing)} {axis}")
        return gaps + sorted(required_branches(manifest, mode).difference(self.branches))


def required_sizes(manifest: Manifest, mode: Mode) -> dict[str, dict[str, list[range]]]:
    """List, for each axis of each graph, the ranges in which a size must have run.

    They are its buckets, and the limit of each profile. Fast mode asks only for a pass in each profile.
    """
    assert manifest.build is not None
    profiles = [profile.limits for profile in manifest.build.profiles]
    required: dict[str, dict[str, list[range]]] = {}
    for graph in manifest.running_order(manifest.build.kind):
        own = required.setdefault(graph.name if graph.role in ("encoder", "head") else BACKBONE, {})
        axes = {
            axis for spec in graph.variants["bf16"].inputs for axis in spec.shape if isinstance(axis, str)
        }
        for axis in sorted({"chunks"} if graph.mixer else axes) if mode != "fast" else ():
            own[axis] = own.get(axis) or _ranges(axis, profiles)
    if mode == "fast":
        required[BACKBONE]["tokens"] = _between({limits["tokens"] for limits in profiles})
    return required


def _ranges(axis: str, profiles: Sequence[Mapping[str, int]]) -> list[range]:
    if axis in ("features", "image_tokens"):  # an image's features must fit the pass that reads them
        limits = {min(each.get("image_tokens", 1), each["tokens"]) for each in profiles}
    else:
        limits = {each[axis] for each in profiles}
    largest = [range(limit, limit + 1) for limit in sorted(limits)]
    if axis == "chunks":  # each bucket of tokens brings its own count
        return largest
    edges = {bucketed({axis: size}, profiles[-1])[axis] for size in range(1, max(limits) + 1, CHUNK)}
    return list(dict.fromkeys([*_between({edge for edge in edges if edge < max(limits)} | limits), *largest]))


def _between(edges: set[int]) -> list[range]:
    return [range(low + 1, high + 1) for low, high in pairwise([0, *sorted(edges)])]


def _span(sizes: range) -> str:
    return f"{sizes[0]:,} to {sizes[-1]:,}" if len(sizes) > 1 else f"{sizes[0]:,}"


def full_length(manifest: Manifest) -> int:
    """Return the tokens in the longest sequence that the engines take."""
    assert manifest.build is not None
    return min(manifest.backbone.max_tokens, manifest.build.profiles[-1].limits["tokens"])


def short_trees(manifest: Manifest) -> list[Lengths]:
    """List trees whose segments end before, at and after the edge of a chunk, alone and in every pairing."""
    trees: list[Lengths] = [(prefix, (0,)) for prefix in _PREFIXES]
    trees += [(prefix, _BLOCKS) for prefix in _PREFIXES] if manifest.backbone.causal else []
    return [(prefix, blocks) for prefix, blocks in trees if prefix + sum(blocks) <= full_length(manifest)]


def long_trees(manifest: Manifest) -> list[Lengths]:
    """List one sequence of the full length and, for a decoder, the longest prefix that forks and block."""
    full, edge = full_length(manifest), CHUNK + 1
    forks = [(full - 2 * edge, (edge, edge)), (edge, (full - 2 * edge, edge))]
    return [(full, (0,)), *(forks if manifest.backbone.causal and full > 3 * edge else ())]


def required_branches(manifest: Manifest, mode: Mode) -> set[str]:
    if mode == "fast":
        return {SHARED_PASS}
    return branches_of([*short_trees(manifest), *long_trees(manifest)], manifest)


def branches_of(trees: Sequence[Lengths], manifest: Manifest) -> set[str]:
    """Name the ways that the trees of one pass take through the index tables."""
    full = full_length(manifest)

    def kind(tokens: int) -> str:
        if tokens > CHUNK and tokens >= full - 2 * (CHUNK + 1):
            return "the full length" if tokens == full else "nearly the full length"
        if tokens < CHUNK:
            return "one token" if tokens == 1 else "part of a chunk"
        return "several chunks" if tokens % CHUNK else "whole chunks"

    def of_tree(prefix: int, blocks: Sequence[int]) -> Iterator[str]:
        if len(filled := list(filter(None, blocks))) < 2:  # so the tables make it one segment
            yield f"a sequence of {kind(prefix + sum(filled))}"
        else:
            yield from (f"a block of {kind(block)} after a prefix of {kind(prefix)}" for block in filled)

    forking = sum(len(list(filter(None, blocks))) > 1 for _, blocks in trees)
    together = [SHARED_PASS] * (len(trees) > 1) + [SAVED_STATES] * (forking > 1)
    return {*together, *(name for tree in trees for name in of_tree(*tree))}
