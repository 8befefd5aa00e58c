import os
from pathlib import Path

import pytest
from hypothesis import settings

from fastols.data.grouping import chunks
from fastols.data.sources import base as sources
from fastols.data.sources import bunches
from fastols.fitting import reducing
from fastols.inference.covariance import clustered
from fastols.spec.formula import survey

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def reference_data():
    """The folder of public data sets, which is kept outside the project."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        (pytest.fail if os.environ.get("CI") and folder.parent.is_dir() else pytest.skip)(
            "the reference data is not at ../shared/data"
        )
    return folder


@pytest.fixture
def _tiny_chunks(monkeypatch):
    """Make small data cross every boundary that large data does."""
    monkeypatch.setattr(sources, "_BLOCK_BYTES", 2**15)
    monkeypatch.setattr(bunches, "_MOST_FILES", 2)
    monkeypatch.setattr(chunks, "_SORT_CELLS", 2**15)
    monkeypatch.setattr(chunks, "_SMALLEST_TASK_CELLS", 2**8)
    monkeypatch.setattr(survey, "_TASK_ROWS", 2**6)
    monkeypatch.setattr(clustered, "_UNMERGED_CELLS", 2**4)
    monkeypatch.setattr(reducing, "_SHARD_CELLS", 2**11)
    monkeypatch.setattr(reducing, "_UNMERGED_BYTES", 2**12)
