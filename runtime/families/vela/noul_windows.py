"""Chooses the windows in which a yes/no question reads all of a long text."""

from collections.abc import Iterator, Mapping, Sequence

DEFAULT_WINDOW = 512
"""Tokens. Much longer windows would let padding drown what the question looks for."""
SMALLEST_WINDOW = 16


def plan_noul_windows(
    lengths: Mapping[str, int], targets: Sequence[str], room: int, size: int
) -> Iterator[dict[str, slice]]:
    """Yield the tokens of each part that each window holds, at most `room` in all.

    Each long target is read in turn, `size` tokens at a time, beside the starts of the other parts.
    Windows overlap by a quarter, so any passage of that length lies whole in one of them.
    """
    if sum(lengths.values()) <= room and all(lengths[role] <= size for role in targets):
        yield {role: slice(0, length) for role, length in lengths.items()}
        return
    others = len(lengths) - 1
    size = min(size, room // 2 if others else room)
    share = (room - size) // max(others, 1)
    beside = {
        role: slice(0, min(length, share, size if role in targets else share))
        for role, length in lengths.items()
    }
    for role in [role for role in targets if lengths[role] > beside[role].stop] or targets[:1]:
        last = max(0, lengths[role] - size)
        for start in (*range(0, last, size - size // 4), last):
            yield beside | {role: slice(start, start + size)}
