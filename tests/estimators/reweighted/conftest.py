import pytest

from fastols.fitting.reweighting import estimation


@pytest.fixture(params=["in the cache", "by passes"])
def _either_way(request, monkeypatch):
    """Run a test once as a small model is fitted, and once as a large one is."""
    if request.param == "by passes":
        monkeypatch.setattr(estimation, "CACHED_CELLS", 0)
