import pytest


@pytest.fixture(scope="session")
def three_stages(shared):
    """A Vela bundle without engines, which has a middle stage."""
    return shared.get("three_stages")
