import json
from pathlib import Path

from s1rt.store.frozen.format import write_frozen
from s1rt.store.frozen.read import read_frozen

RELEASED = Path(__file__).parents[3] / "fixtures/format-1/frozen"


def test_released_gates_are_written_as_they_were_read(tmp_path):
    write_frozen(tmp_path, [], read_frozen(RELEASED).gates, "digest", {})

    def filled(pairs):
        """Leave out the fields that were added since, which are empty."""
        return {key: value for key, value in pairs if value not in (None, {})}

    written, released = (
        json.loads((folder / "gates.json").read_bytes(), object_pairs_hook=filled)
        for folder in (tmp_path, RELEASED)
    )
    assert written == released
