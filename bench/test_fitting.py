"""Fitting, from the user's input to the user's output. Answers are checked before timing."""

import numpy as np
import polars as pl
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import statsmodels.api as sm

import fastols
from bench import peers, workloads
from bench.agreement import assert_allclose
from bench.peers import SAMPLE
from bench.targets import INTERFACES, SHAPES, VARIANTS
from bench.workloads import MAIN, Shape, table_of


def arrays(fit):
    return fit.params, fit.bse, fit.rsquared


def fit_table(data, shape, **options):
    return fastols.ols(data, y="y", x=shape.names, by=shape.by, **options)


def agrees(table, shape, tolerance, read=lambda result: result[0], weights=None):
    """Make a check of the first group's slopes against statsmodels, in units of their errors."""
    rows = table.filter(pc.equal(table["key"], pc.min(table["key"]))).to_pandas().dropna()
    x = rows[shape.names].astype(float)
    oracle = sm.WLS(
        rows["y"].astype(float), sm.add_constant(x - x.mean()), rows[weights] if weights else 1
    ).fit("qr")

    def check(result):
        slopes = np.atleast_2d(read(result))[0, 1:]
        assert_allclose(slopes / oracle.bse[1:], oracle.tvalues[1:], atol=tolerance, rtol=0)

    return check


@pytest.mark.parametrize("contender", ["fastols", "NumPy", "statsmodels", "choleskey"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_shapes(timed, shape, contender):
    table = table_of(shape)
    if contender == "fastols":
        timed(
            str(shape),
            contender,
            lambda: arrays(fit_table(table, shape)),
            agrees(table, shape, 1e-8),
        )
    elif contender == "statsmodels":
        count = max(shape.groups // 100, 1)
        x, y = (values[:count] for values in peers.packed(table, shape))
        check = agrees(table, shape, 1e-4, lambda result: result[0, 0])
        timed(
            str(shape),
            "statsmodels loop",
            lambda: peers.statsmodels_loop(x, y),
            check,
            shape.groups / count,
        )
    elif contender == "NumPy":
        x, y = peers.packed(table, shape)
        check = agrees(table, shape, 0.1, np.asarray)
        timed(str(shape), "batched NumPy", lambda: peers.numpy_batched(x, y), check)
    else:
        time_polars(timed, str(shape), table, shape, contender, True)


def time_polars(timed, case, table, shape, solver, is_sorted, read=None):
    frame = None if read else peers.polars_frame(table, is_sorted)

    def call():
        return peers.polars_coefficients(read() if read else frame, shape, solver)

    def check(result):
        assert peers.polars_values(result).shape == (shape.groups, shape.predictors + 1)
        agrees(table, shape, 0.1, peers.polars_values)(result)

    timed(case, f"polars-ds ({solver})", call, check)


@pytest.mark.parametrize("contender", ["fastols", "polars-ds", "statsmodels"])
def test_coefficient_table(timed, contender):
    table, case = table_of(MAIN), "coefficient table"
    x, y = (values[:SAMPLE] for values in peers.packed(table, MAIN))
    expected = peers.statsmodels_loop(x[:50], y[:50])

    def check_table(result):
        for index, name in enumerate(result.column_names[3:]):
            assert_allclose(result[name][:300], expected[:, index].ravel(), rtol=1e-6)

    def check_report(result):
        assert_allclose(peers.polars_values(result, "std_err")[:50], expected[:, 1], rtol=1e-3)

    if contender == "fastols":
        timed(case, contender, lambda: fit_table(table, MAIN).coefficients(), check_table)
    elif contender == "polars-ds":
        frame = peers.polars_frame(table)
        timed(case, "polars-ds report", lambda: peers.polars_report(frame, MAIN), check_report)
    else:
        check = agrees(table, MAIN, 1e-6, lambda result: result[0, 0])
        timed(
            case,
            "statsmodels loop",
            lambda: peers.statsmodels_loop(x, y),
            check,
            MAIN.groups / SAMPLE,
        )


@pytest.mark.parametrize("contender", ["fastols", "choleskey"])
@pytest.mark.parametrize("case", ["shuffled rows", "shuffled rows, text keys"])
def test_shuffled(timed, case, contender):
    table = workloads.shuffled(table_of(MAIN))
    table = workloads.with_text_keys(table) if "text" in case else table
    if contender == "fastols":
        timed(case, contender, lambda: arrays(fit_table(table, MAIN)), agrees(table, MAIN, 1e-8))
    else:
        time_polars(timed, case, table, MAIN, contender, False)


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants(timed, variant):
    table = {
        "text keys": workloads.with_text_keys,
        "1% nulls": workloads.with_nulls,
        "weights": workloads.with_weights,
        "float32": workloads.as_float32,
        "groups of 10 rows": lambda _: workloads.make_table(Shape(500_000, 10, 5)),
        "skewed sizes": lambda _: workloads.make_table(MAIN, workloads.skewed_sizes(MAIN)),
        "data that forces QR": workloads.nearly_collinear,
    }[variant](table_of(MAIN))
    weights = "weight" if variant == "weights" else None
    check = agrees(table, MAIN, 1e-5 if "QR" in variant else 1e-8, weights=weights)
    timed(variant, "fastols", lambda: arrays(fit_table(table, MAIN, weights=weights)), check)


@pytest.mark.parametrize("contender", ["fastols", "peer"])
@pytest.mark.parametrize("interface", INTERFACES)
def test_interfaces(timed, tmp_path, interface, contender):
    table, case = table_of(MAIN), f"from {interface}"
    x, y = peers.packed(table, MAIN)
    data = {
        "pandas": table.to_pandas,
        "Polars": lambda: peers.polars_frame(table),
        "Parquet": lambda: (
            pq.write_table(table, tmp_path / "data.parquet") or tmp_path / "data.parquet"
        ),
    }.get(interface, lambda: table)()
    if contender == "fastols":
        stacks = np.ascontiguousarray(x[:, :, 1:])
        fit = {
            "formula": lambda: fastols.ols(data, f"y ~ {' + '.join(MAIN.names)}", by="key"),
            "stacked arrays": lambda: fastols.ols(x=stacks, y=y[:, :, 0]),
        }.get(interface, lambda: fit_table(data, MAIN))
        timed(case, contender, lambda: arrays(fit()), agrees(table, MAIN, 1e-8))
    elif interface == "stacked arrays":
        timed(
            case,
            "batched NumPy",
            lambda: peers.numpy_batched(x, y),
            agrees(table, MAIN, 0.1, np.asarray),
        )
    else:
        read = {
            "pandas": lambda: pl.from_pandas(data),
            "Parquet": lambda: pl.scan_parquet(data),
        }.get(interface)
        time_polars(timed, case, table, MAIN, "choleskey", True, read)
