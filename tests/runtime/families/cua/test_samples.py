import pytest

from s1rt.runtime.families.cua.samples import samples
from tests.support.cua_cases import planner_for

pytestmark = pytest.mark.slow


def lengths(planner, request):
    return [len(prompt.ids) for prompt in planner.plan(request).prompts]


@pytest.mark.parametrize("mode", ["text", "multimodal"])
def test_standard_is_small_and_starts_with_the_shortest_request(mode):
    planner = planner_for(mode)
    fast, standard = samples("fast", planner), samples("standard", planner)
    assert list(fast.items()) == list(standard.items())[:1]
    tokens = [lengths(planner, request) for request in standard.values()]
    assert sum(tokens[0]) == min(map(sum, tokens))
    assert sum(map(sum, tokens)) <= 1500
    assert max(map(len, tokens)) > 1


def test_the_screenshots_grids_are_not_square():
    planner = planner_for("multimodal")
    grids = [planner.plan(request).image.patches for request in samples("standard", planner).values()]
    assert {(grid.rows > grid.columns) - (grid.rows < grid.columns) for grid in grids} == {-1, 1}


@pytest.mark.parametrize(
    ("mode", "max_pixels"),
    [("text", None), ("multimodal", None), ("multimodal", 1920 * 1080), ("multimodal", 5000)],
)
def test_audit_reaches_the_edges_and_the_limits(mode, max_pixels):
    planner = planner_for(mode, max_pixels)
    requests = samples("audit", planner)
    assert list(requests.items())[:3] == list(samples("standard", planner).items())
    edges = [lengths(planner, requests[f"chunk-edge-{name}"])[0] for name in ("below", "at", "above")]
    assert [length % 64 for length in edges] == [63, 0, 1]
    assert len(planner.plan(requests["26-options"]).prompts[0].option_keys) == 26
    assert lengths(planner, requests["longest-prompt"]) == [planner.config.max_tokens]
    if mode == "multimodal":
        assert len(planner.plan(requests["largest-image"]).image.tokens) == planner.config.max_image_tokens
