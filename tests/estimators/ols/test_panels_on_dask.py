"""Instruments and the errors of panels on local Dask workers equal those of one process."""

import pytest
from numpy.testing import assert_allclose

import fastols
from tests.data.test_dask import client
from tests.estimators.ols.test_instruments import FORMULA, market

__all__ = ["client"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("formula", "options"),
    [
        (FORMULA, {}),
        (FORMULA, {"cluster": ["firm", "year"], "by": "g"}),
        (FORMULA, {"cov": "HAC", "unit": "firm", "order_by": "year"}),
        (f"{FORMULA} | firm", {"cluster": "firm"}),
    ],
)
def test_workers_give_the_local_fit(client, tmp_path, formula, options):
    frame = market(1200)
    for first in range(0, 1200, 400):
        frame[first : first + 400].to_parquet(tmp_path / f"{first}.parquet")
    remote = fastols.ols(tmp_path, formula, client=client, **options)
    local = fastols.ols(frame, formula, **options)
    assert_allclose(remote.bse, local.bse, rtol=1e-9)
    assert_allclose(remote.first_stage()["f"], local.first_stage()["f"], rtol=1e-9)
    assert_allclose(remote.checks()["sargan"], local.checks()["sargan"], rtol=1e-9)
    assert remote.diagnostics().num_rows == 1200
