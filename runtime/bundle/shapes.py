"""The dynamic axes of the graphs: how large each may be, and the few sizes that engines are run at."""

from collections.abc import Mapping

from s1rt.runtime.bundle.manifest import Backbone, Manifest, TensorSpec

CHUNK = 64
"""Tokens per chunk of the delta rule."""

SHORT_TOKENS = 2048
"""The size of the short profile, and the most tokens that a pass shared by several requests holds."""

_SPARE_CHUNKS = (0, 4, 16, 64)
"""Each segment ends in a partly empty chunk, so a pass has more chunks than its tokens alone would fill."""

_SHORT_TEXT = 8
"""An encoder's passes have a chunk for every so many tokens, so that short texts can fill them."""


def pass_tokens(backbone: Backbone) -> int:
    """Return the most tokens in one pass. An encoder's context may be far shorter than a good pass."""
    return backbone.max_tokens if backbone.causal else max(backbone.max_tokens, SHORT_TOKENS)


def axis_limits(manifest: Manifest, max_tokens: int) -> dict[str, int]:
    """The largest size of every axis, in passes of up to `max_tokens` tokens."""
    names = {
        axis
        for graph in manifest.all_graphs
        for variant in graph.variants.values()
        for spec in variant.inputs
        for axis in spec.shape
        if isinstance(axis, str)
    }
    spare = _SPARE_CHUNKS[-2] if max_tokens <= SHORT_TOKENS else _SPARE_CHUNKS[-1]
    limits = dict.fromkeys(sorted(names), max_tokens) | manifest.axis_limits
    texts = 0 if manifest.backbone.causal else max_tokens // _SHORT_TEXT
    return limits | {"chunks": max(chunks_in(max_tokens) + spare, texts)}


def shared_limits(manifest: Manifest, max_tokens: int) -> dict[str, int]:
    """The limits on a pass that several requests share, on a backend that runs up to `max_tokens`."""
    return axis_limits(manifest, min(SHORT_TOKENS, max_tokens))


def shape_at(spec: TensorSpec, sizes: Mapping[str, int]) -> tuple[int, ...]:
    """A tensor's shape when the dynamic axes have these sizes."""
    return tuple(sizes[axis] if isinstance(axis, str) else axis for axis in spec.shape)


def chunks_in(tokens: int) -> int:
    return -(-tokens // CHUNK)


def bucketed(sizes: Mapping[str, int], limits: Mapping[str, int]) -> dict[str, int]:
    """Round the axes of one step up to one of few sizes, so that kernels and CUDA graphs are reused.

    Axes that carry tokens through large matrices waste at most a third. The others are cheap, and
    multiply the number of distinct shapes, so they grow in steps of eight.
    """
    padded = {axis: min(_bucket(axis, size), limits[axis]) for axis, size in sizes.items()}
    if "image_tokens" in sizes:  # an image's features must fit the pass that reads them
        padded["image_tokens"] = max(sizes["image_tokens"], min(padded["image_tokens"], limits["tokens"]))
    if "chunks" in sizes:
        choices = (chunks_in(padded["tokens"]) + spare for spare in _SPARE_CHUNKS)
        fitting = next((count for count in choices if count >= sizes["chunks"]), limits["chunks"])
        padded["chunks"] = min(fitting, limits["chunks"])
    return padded


def bucketed_for_kernels(sizes: Mapping[str, int], limits: Mapping[str, int]) -> dict[str, int]:
    """Round the axes of a split backbone. Kernels skip empty chunks, so each bucket has one usual count."""
    padded = bucketed(sizes, limits)
    share = limits["chunks"] * padded["tokens"] // limits["tokens"]
    usual = min(max(chunks_in(padded["tokens"]) + _SPARE_CHUNKS[-2], share), limits["chunks"])
    reads = min(padded["reads"], max(padded["tokens"], sizes["reads"]))
    return padded | {"chunks": usual if sizes["chunks"] <= usual else padded["chunks"], "reads": reads}


def usual_sizes(limits: Mapping[str, int]) -> list[dict[str, int]]:
    """The bucketed sizes of passes with few blocks and no image: one or two for each bucket of tokens."""
    smallest = dict.fromkeys(limits, 1)
    sizes: list[dict[str, int]] = []
    for tokens in sorted({_bucket("tokens", size) for size in range(1, limits["tokens"] + 1, CHUNK)}):
        for spare in _SPARE_CHUNKS[:2]:
            padded = bucketed(smallest | {"tokens": tokens, "chunks": chunks_in(tokens) + spare}, limits)
            if padded not in sizes:
                sizes.append(padded)
    return sizes


def _bucket(axis: str, size: int) -> int:
    if (axis, size) == ("features", 1):
        return 1  # the dummy row of a pass without an image
    if axis in ("tokens", "image_tokens"):
        step = max(CHUNK, 1 << max(0, (size - 1).bit_length() - 2))  # 64, 128, 192, 256, 384, 512, 768, ...
        return -(-size // step) * step
    bucket = 64
    while bucket < size:
        bucket *= 8
    return bucket
