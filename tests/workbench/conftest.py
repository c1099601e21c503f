import pytest

from fd_backends.workbench import ceilings
from tests.workbench.simulated import CACHE_BYTES


@pytest.fixture(autouse=True)
def small_caches(monkeypatch):
    """Emptying real caches before each measurement would take most of these tests' time."""
    monkeypatch.setattr(ceilings, "last_level_cache_bytes", lambda: CACHE_BYTES)
