"""Cuts a request's trees into pieces that each fit one pass."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from s1rt.runtime.bundle.shapes import chunks_in
from s1rt.runtime.errors import RequestError
from s1rt.runtime.plan import Block, GraphCall, Tree
from s1rt.scoring.arrays import Ints


@dataclass(frozen=True)
class Size:
    """What something takes up in a pass."""

    tokens: int = 0
    chunks: int = 0
    batched_rows: int = 0
    """Rows of batchable head calls, whose axes are as long as the token axis may be."""
    images: int = 0

    @classmethod
    def capacity(cls, limits: Mapping[str, int]) -> "Size":
        return cls(limits["tokens"], limits["chunks"], limits["tokens"], images=1)

    def __add__(self, other: "Size") -> "Size":
        return Size(
            self.tokens + other.tokens,
            self.chunks + other.chunks,
            self.batched_rows + other.batched_rows,
            self.images + other.images,
        )

    def within(self, capacity: "Size") -> bool:
        return (
            self.tokens <= capacity.tokens
            and self.chunks <= capacity.chunks
            and self.batched_rows <= capacity.batched_rows
            and self.images <= capacity.images
        )


@dataclass(frozen=True, eq=False)
class TrimmedBlock:
    """A block as it is computed: with `Tree.trim`, without the tokens after the last one that is read."""

    index: int
    """The block's place among all the blocks of its request."""
    block: Block
    calls: Sequence[GraphCall]
    ids: Ints

    @property
    def head(self) -> str:
        """The graph that gives its logits."""
        return self.calls[0].graph

    @property
    def size(self) -> Size:
        joined = sum(row_count(call) for call in self.calls if call.batchable)
        return Size(len(self.ids), chunks_in(len(self.ids)), joined)


@dataclass(frozen=True, eq=False)
class Piece:
    """A tree's prefix, with as many of its blocks as fit one pass."""

    tree: Tree
    blocks: tuple[TrimmedBlock, ...]
    size: Size


def row_count(call: GraphCall) -> int:
    """The rows of a batchable call."""
    return len(next(iter(call.rows.values())))


def trimmed_blocks(trees: Sequence[Tree]) -> Iterator[tuple[Tree, list[TrimmedBlock]]]:
    first = 0
    for tree in trees:
        yield tree, [_trimmed(first + i, block, tree) for i, block in enumerate(tree.blocks)]
        first += len(tree.blocks)


def computed_tokens(trees: Sequence[Tree]) -> int:
    return sum(len(tree.prefix) + sum(len(each.ids) for each in own) for tree, own in trimmed_blocks(trees))


def split(trees: Sequence[Tree], capacity: Size) -> list[Piece]:
    """One piece per tree, or several that repeat the prefix if the tree is too large for one pass."""
    pieces = []
    for tree, blocks in trimmed_blocks(trees):
        prefix = Size(len(tree.prefix), chunks_in(len(tree.prefix)), images=int(tree.image is not None))
        taken: list[TrimmedBlock] = []
        size = prefix
        for trimmed in blocks:
            added = trimmed.size
            if not (prefix + added).within(capacity):
                raise RequestError(
                    413,
                    f"{trimmed.block.name!r} needs {prefix.tokens + added.tokens} tokens in one pass, "
                    f"but the backend runs at most {capacity.tokens}. Shorten the request, or raise that: "
                    "for tensorrt, build with a larger --max-tokens; "
                    "for cuda, load the model with more of the GPU's memory free.",
                )
            if not (size + added).within(capacity):
                pieces.append(Piece(tree, tuple(taken), size))
                taken, size = [], prefix
            taken.append(trimmed)
            size += added
        if taken:
            pieces.append(Piece(tree, tuple(taken), size))
    return pieces


def merge_equal_prefixes(pieces: Sequence[Piece]) -> list[Piece]:
    """Give all the blocks of pieces that have the same prefix to the first, so that it is computed once."""
    merged: dict[object, Piece] = {}
    for piece in pieces:
        tree = piece.tree
        tables = (tree.prefix, tree.positions, tree.token_types)
        key = piece if tree.image else tuple(None if each is None else each.tobytes() for each in tables)
        if first := merged.get(key):
            piece = Piece(
                first.tree, first.blocks + piece.blocks, sum((b.size for b in piece.blocks), first.size)
            )
        merged[key] = piece
    return [*merged.values()]


def require_whole_texts(trees: Sequence[Tree], context: int) -> None:
    """Refuse trees that an encoder would get wrong in silence."""
    for tree in trees:
        if tree.positions is not None or any(len(block.ids) for block in tree.blocks):
            raise RequestError(422, "An encoder reads whole texts from position 0. Give the tokens alone.")
        if len(tree.prefix) > context:
            raise RequestError(413, f"The model reads at most {context:,} tokens, not {len(tree.prefix):,}.")


def _trimmed(index: int, block: Block, tree: Tree) -> TrimmedBlock:
    calls = block.readout.calls()
    if not tree.trim:
        return TrimmedBlock(index, block, calls, block.ids)
    last_read = max(int(rows.max()) for call in calls for rows in call.rows.values())
    return TrimmedBlock(index, block, calls, block.ids[: max(0, last_read + 1 - len(tree.prefix))])
