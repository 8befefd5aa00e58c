"""Searches against fitting every subset."""

import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import fastols
from fastols.engine import searching
from tests.naive import subsets as naive
from tests.samples import (
    assert_same_fit,
    grouped,
    matrix,
    mixed,
    only_row,
    predictors,
    with_columns,
)

FLAWS = ["none", "duplicate", "constant", "collinear", "nearly", "ties", "perfect", "short"]
CRITERIA = ["aic", "bic", "cp", "adj_r2"]
FRAME = mixed(300)


def problem(seed, n_plain, flaw, is_structured):
    """Give data, a formula, each term's columns, and what terms need."""
    rng = np.random.default_rng(seed)
    n_rows = n_plain + 1 if flaw == "short" and not is_structured else 64
    x = rng.normal(size=(n_plain, n_rows)) + rng.normal(size=n_rows) * rng.choice([0, 3]) + 5
    if flaw == "ties":
        x = (-1.0) ** np.bitwise_count(np.arange(1, n_plain + 1)[:, None] & np.arange(64))
    x[-1] = {
        "duplicate": x[0],
        "constant": 0.3,
        "collinear": x[0] - 2 * x[1],
        "nearly": x[0] + 10.0 ** -rng.integers(3, 8) * x[-1],
    }.get(flaw, x[-1])
    slopes = (
        np.ones(n_plain)
        if flaw == "ties"
        else rng.normal(size=n_plain) * (rng.random(n_plain) < 0.5) + np.eye(n_plain)[0]
    )
    y = slopes @ x + {"perfect": 0, "ties": (-1.0) ** (np.arange(64) // 32)}.get(
        flaw, rng.normal(size=n_rows)
    )
    blocks = {f"x{index}": column for index, column in enumerate(x)}
    data, needs = {**blocks, "y": y}, []
    if is_structured:
        codes = rng.permutation(np.arange(n_rows) % 3)
        data |= {"f": np.array(list("abc"))[codes], "y": y + (flaw != "perfect") * codes * x[1]}
        dummies = np.eye(3)[codes][:, 1:]
        blocks |= {"f": dummies, "I(x0 ** 2)": x[0] ** 2, "x1:f": np.eye(3)[codes] * x[1][:, None]}
        needs = [("I(x0 ** 2)", "x0"), ("x1:f", "x1"), ("x1:f", "f")]
    return data, f"y ~ {' + '.join(blocks)}", blocks, needs


problems = st.tuples(
    st.integers(0, 2**32), st.integers(3, 9), st.sampled_from(FLAWS), st.booleans()
)


@pytest.fixture(params=[False, True], ids=["at once", "in rounds"])
def _budgets(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(searching, "_FIRST_NODES", 8)
        monkeypatch.setattr(searching, "_MOST_LOOPED", 3)


def rows_of(selection):
    return [(tuple(row["terms"]), row) for row in selection.models().to_pylist()]


@pytest.mark.slow
@pytest.mark.usefixtures("_budgets")
@settings(max_examples=120, suppress_health_check=list(HealthCheck))
@given(
    problems,
    st.sampled_from([1, 3]),
    st.booleans(),
    st.sampled_from([(), ("x2",)]),
    st.sampled_from([(0, None), (2, 3)]),
)
def test_the_best_of_each_size(case, n_best, hierarchy, forced, limits):
    data, formula, blocks, needs = problem(*case)
    every = naive.every_subset(blocks, data["y"], needs if hierarchy else (), forced)
    found = rows_of(
        fastols.best_subset(
            data,
            formula,
            n_best=n_best,
            hierarchy=hierarchy,
            include=forced,
            min_size=limits[0],
            max_size=limits[1],
        )
    )
    sizes = range(limits[0], (limits[1] or len(blocks)) + 1)
    expected = [
        rss
        for size in sizes
        for rss in sorted(rss for terms, (rss, _) in every.items() if len(terms) == size)[:n_best]
    ]
    tolerance = {"rtol": 1e-6 if case[2] == "nearly" else 1e-8, "atol": 1e-18 * data["y"].var()}
    assert_allclose([row["rss"] for _, row in found], expected, **tolerance)
    assert_allclose([every[terms][0] for terms, _ in found], expected, **tolerance)
    assert len(dict(found)) == len(found)


@pytest.mark.slow
@pytest.mark.usefixtures("_budgets")
@settings(max_examples=80, suppress_health_check=list(HealthCheck))
@given(
    problems.filter(lambda case: case[2] not in ("perfect", "short")),
    st.sampled_from(CRITERIA),
    st.sampled_from([None, 2]),
)
def test_the_best_by_a_criterion_and_every_subset(case, criterion, max_size):
    data, formula, blocks, needs = problem(*case)
    every, (rss, rank) = (
        naive.every_subset(blocks, data["y"], needs),
        naive.fit(blocks.values(), data["y"]),
    )
    values = {
        terms: naive.criterion(criterion, *own, 64, rss / (64 - rank))
        for terms, own in every.items()
        if len(terms) <= (max_size or 99)
    }
    options = {"criterion": criterion, "n_best": 4, "max_size": max_size}
    searches = [fastols.best_subset(data, formula, **options)]
    if criterion in ("aic", "bic"):
        searches.append(fastols.all_subsets(data, formula, **options))
        weights = np.exp((min(values.values()) - np.array(list(values.values()))) / 2)
        expected = [
            weights[[name in terms for terms in values]].sum() / weights.sum() for name in blocks
        ]
        assert_allclose(searches[1].inclusion()["probability"], expected, rtol=1e-5, atol=1e-12)
        assert searches[1].n_models == len(values)
    for search in searches:
        assert_allclose(
            [values[terms] for terms, _ in rows_of(search)],
            sorted(values.values())[:4],
            rtol=1e-7,
            atol=1e-6,
        )
        assert search.models()["place"].to_pylist() == [1, 2, 3, 4]


@settings(max_examples=100)
@given(
    problems.filter(lambda case: case[2] in ("none", "constant", "nearly")),
    st.sampled_from(["forward", "backward", "mixed"]),
    st.sampled_from(["aic", "bic"]),
)
def test_stepwise_takes_the_best_step_until_none_helps(case, direction, criterion):
    data, formula, blocks, needs = problem(*case)
    values = {
        frozenset(terms): naive.criterion(criterion, *own, 64)
        for terms, own in naive.every_subset(blocks, data["y"], needs).items()
    }
    walk = fastols.stepwise(data, formula, direction=direction, criterion=criterion)
    now = frozenset(blocks if direction == "backward" else ())
    for term in [*walk.path()["term"].to_pylist()[1:], None]:
        moves = [
            now ^ {name}
            for name in blocks
            if direction == "mixed" or (name in now) == (direction == "backward")
        ]
        best = min([values[now], *(values[move] for move in moves if move in values)])
        now = now if term is None else now ^ {term}
        assert values[now] == pytest.approx(best, abs=1e-5)
    assert set(walk.best().anova()["term"].to_pylist()) == now


@pytest.mark.parametrize("direction", ["forward", "backward", "mixed"])
def test_stepwise_by_p_values(direction):
    table = grouped([60] * 8, 7)
    table = with_columns(
        table, y=0.4 * table["x0"].to_numpy() + 0.3 * table["x1"].to_numpy() + table["w"].to_numpy()
    )
    walk = fastols.stepwise(
        table,
        y="y",
        x=predictors(table),
        by="g",
        direction=direction,
        criterion="p_value",
        p_enter=0.2,
        p_leave=0.25,
    )
    for group in range(8):
        rows, p_values = table[group * 60 : group * 60 + 60], walk.best()[group].pvalues[1:]
        chosen = [
            term for term, p in zip(walk.best().terms[1:], p_values, strict=True) if not np.isnan(p)
        ]
        assert direction == "forward" or not (p_values > 0.25).any()
        for other in set(predictors(table)) - set(chosen) if direction != "backward" else ():
            assert fastols.ols(rows, y="y", x=[*chosen, other]).pvalues[-1] >= 0.2


def test_more_terms_than_rows():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(30, 300))
    y = 5 * x[:, 7] - 3 * x[:, 250] + 0.01 * rng.normal(size=30)
    assert fastols.stepwise(x=x, y=y, max_size=2).best().terms == ["Intercept", "x7", "x250"]
    assert fastols.best_subset(x=x[:, :40], y=y, max_size=2).models()["terms"][1].as_py() == ["x7"]
    with pytest.raises(fastols.ArgumentError, match="need more than 30 rows"):
        fastols.stepwise(x=x, y=y, direction="backward")


@pytest.mark.parametrize("criterion", [None, "bic"])
def test_a_few_of_many_terms(criterion):
    rng = np.random.default_rng(0)
    blocks, y = (
        {f"x{index}": column for index, column in enumerate(rng.normal(size=(80, 40)))},
        rng.normal(size=40),
    )
    pairs = sorted(
        naive.fit([blocks[first], blocks[second]], y)[0]
        for first, second in itertools.combinations(blocks, 2)
    )
    found = fastols.best_subset(
        {**blocks, "y": y}, "y ~ .", min_size=2, max_size=2, n_best=30, criterion=criterion
    )
    assert_allclose(found.models()["rss"], pairs[:30])


def test_the_best_pair_need_not_hold_the_best_single():
    a, b, c = np.tile([1, -1], 4), np.tile([1, 1, -1, -1], 2), np.repeat([1, -1], 4)
    data = {"x": np.column_stack([10 * a + b, 10 * a - b, b + c]), "y": b + 0.1 * a * b}
    table = fastols.best_subset(**data).models()
    assert table["terms"].to_pylist()[1:3] == [["x2"], ["x0", "x1"]]
    assert_allclose(table["rss"][1:3], [4.08, 0.08])
    assert fastols.best_subset(**data, include=["x0", "x2"]).models()["rss"][
        0
    ].as_py() == pytest.approx(4.0601, abs=5e-5)


def test_the_intercept_alone_can_win():
    rng = np.random.default_rng(1)
    for search in (fastols.best_subset, fastols.all_subsets, fastols.stepwise):
        assert search(x=rng.normal(size=(500, 4)), y=rng.normal(size=500)).best("bic").terms == [
            "Intercept"
        ]


def test_a_perfect_fit_takes_the_fewest_terms():
    x = np.random.default_rng(0).normal(size=(50, 24))
    for search in (fastols.best_subset, fastols.all_subsets, fastols.stepwise):
        assert search(x=x, y=x[:, 3] - 2 * x[:, 11], criterion="bic").best().terms == [
            "Intercept",
            "x3",
            "x11",
        ]


@pytest.mark.parametrize("intercept", ["1", "0"])
@pytest.mark.parametrize(
    "options", [{}, {"weights": "w"}, {"weights": "k", "weight_kind": "frequency"}]
)
def test_the_best_is_an_ordinary_fit_to_the_same_rows(options, intercept):
    frame = FRAME.assign(
        time=FRAME["time"].mask(FRAME.index < 9), b=FRAME["b"].mask(FRAME.index == 20)
    )
    found = fastols.best_subset(
        frame, f"y ~ {intercept} + x + z + a + log(time + 1) + b", **options
    )
    best, row = found.best(size=3), found.models().to_pylist()[3]
    expected = fastols.ols(
        frame.assign(y=frame["y"].mask(frame.isna().any(axis=1))),
        f"y ~ {intercept} + {' + '.join(row['terms'])}",
        **options,
    )
    assert best.terms == expected.terms
    assert_same_fit(best, expected)
    for name in ("rss", "r2", "adj_r2", "aic", "bic"):
        assert row[name] == pytest.approx(only_row(expected.statistics())[name], rel=1e-10)
    assert_allclose(best.diagnostics()["dffits"], expected.diagnostics()["dffits"], rtol=1e-8)
    assert_allclose(
        best.predict(frame[["x", "z", "a"]])["prediction"], expected.predict(frame)["prediction"]
    )
    assert "ignore the search" in best.summary()


def test_each_group_chooses_its_own_terms():
    table = grouped([80, 80, 3, 80], 5)
    g, x = table["g"].to_numpy(), matrix(table, predictors(table))
    table = with_columns(
        table, y=np.where(g == 2, np.inf, 3 * x[np.arange(len(g)), g] + table["w"].to_numpy())
    )
    found = fastols.best_subset(
        table, y="y", x=predictors(table), by="g", criterion="bic", max_size=1
    )
    assert found.models()["terms"].to_pylist() == [["x0"], ["x1"], None, ["x3"]]
    assert "1 with nothing to search" in repr(found)
    best = found.best()
    assert best.statistics()["status"].to_pylist() == ["ok", "ok", "non_finite", "ok"]
    alone = fastols.ols(table[80:160], "y ~ x1")
    assert_allclose(best[1].bse[[0, 2]], alone.bse)
    assert_allclose(
        best.predict(table, "prediction")["upper"][80:160],
        alone.predict(table[80:160], "prediction")["upper"],
    )
    assert_allclose(
        matrix(best[1].checks(), ["reset_f", "condition_number"]),
        matrix(alone.checks(), ["reset_f", "condition_number"]),
    )
    assert best[1].anova()["df"].to_pylist() == [0, 1, 0, 0, 0]


def test_a_factor_can_be_split():
    found = fastols.best_subset(FRAME, "y ~ a + z", split_factors=True)
    assert found.terms == ["a[T.q]", "a[T.r]", "z"]
    assert np.isnan(found.best(size=2).params).tolist() == [False, False, True, False]


def test_every_model_and_their_average():
    every = fastols.all_subsets(FRAME, "y ~ x + w + b + time", criterion="aic", n_best=None)
    table = every.models().to_pandas()
    assert len(table) == every.n_models == 16
    weights = np.exp((table["aic"].min() - table["aic"]) / 2)
    each = [
        fastols.ols(FRAME, f"y ~ {' + '.join(['1', *terms])}").predict(FRAME)["prediction"]
        for terms in table["terms"]
    ]
    assert_allclose(every.predict(FRAME)["prediction"], np.average(each, axis=0, weights=weights))


@pytest.mark.parametrize("search", [fastols.best_subset, fastols.all_subsets, fastols.stepwise])
def test_cross_validation_repeats_the_search_in_each_fold(search):
    formula = "y ~ x + time + b + firm + w"
    found, expected = search(FRAME, formula, by="g", weights="z"), []
    for _, rows in FRAME.groupby("g"):
        errors = np.zeros(6)
        for _, held_out in rows.groupby("k"):
            inner = (fastols.stepwise if search is fastols.stepwise else fastols.best_subset)(
                rows.drop(held_out.index), formula, weights="z"
            )
            for size in range(6):
                errors[size] += (
                    held_out["z"]
                    @ (
                        held_out["y"]
                        - inner.best(size=size).predict(held_out)["prediction"].to_numpy()
                    )
                    ** 2
                )
        expected.append(errors / rows["z"].sum())
    assert_allclose(found.cross_validate("k")["mse"], np.ravel(expected), rtol=1e-9)
    assert (
        found.best("cv", folds="k").statistics()["df_model"].to_pylist()
        == np.argmin(expected, axis=1).tolist()
    )
    assert found.cross_validate(5).equals(found.cross_validate(5))
    assert not found.cross_validate(5).equals(found.cross_validate(5, seed=1))


def hard(n_predictors):
    rng = np.random.default_rng(0)
    return {"x": rng.normal(size=(300, n_predictors)), "y": rng.normal(size=300)}


def test_the_thread_count_changes_nothing():
    data = hard(34)
    data["x"][:, 5] = data["x"][:, 4]
    tables = [
        fastols.best_subset(**data, n_best=2, threads=threads).models() for threads in (1, 2, 5)
    ]
    assert tables[0].equals(tables[1])
    assert tables[0].equals(tables[2])
    shares = [fastols.all_subsets(**hard(23), threads=threads).inclusion() for threads in (1, 3)]
    assert shares[0].equals(shares[1])


def test_a_time_limit_gives_the_best_so_far():
    table = fastols.best_subset(**hard(150), time_limit=0.05).models()
    assert table["size"].to_pylist() == list(range(151))
    assert not any(table["exact"].to_pylist())
    assert all(fastols.best_subset(**hard(8), time_limit=60).models()["exact"].to_pylist())


def test_a_long_search_shows_progress(capsys):
    fastols.best_subset(**hard(34), progress=True)
    assert "branches" in capsys.readouterr().err


@pytest.mark.parametrize("search", [fastols.best_subset, fastols.all_subsets, fastols.stepwise])
def test_nothing_to_search(search):
    empty, usual = (search(frame, "y ~ x + z", by="g") for frame in (FRAME[:0], FRAME))
    assert empty.models().schema == usual.models().schema
    assert len(empty.models()) == len(empty.best()) == len(empty.cross_validate()) == 0
    assert search(FRAME, "y ~ 1").models()["terms"].to_pylist() == [[]]


@pytest.mark.parametrize(
    ("search", "options", "message"),
    [
        (fastols.all_subsets, hard(50), r"2\^50 subsets, or 1,125,899,906,842,624, .* best_subset"),
        (fastols.all_subsets, {**hard(25), "n_best": None}, "too many to return"),
        (fastols.best_subset, {**hard(3), "include": "x7"}, "not a term"),
        (
            fastols.best_subset,
            {**hard(3), "include": ["x0", "x1"], "max_size": 1},
            "must be in every model",
        ),
        (fastols.best_subset, {**hard(3), "cov": "HC1"}, "takes no cov="),
        (fastols.best_subset, {**hard(3), "min_size": 4}, "at most 3 terms"),
        (fastols.best_subset, {**hard(3), "criterion": "r2"}, "must be one of"),
        (fastols.best_subset, {**hard(300), "criterion": "cp"}, "Cp needs"),
        (fastols.stepwise, {**hard(3), "direction": "mixed", "p_enter": 0.2}, "p_enter must not"),
    ],
)
def test_faulty_calls(search, options, message):
    with pytest.raises(fastols.ArgumentError, match=message):
        search(**options)


# The best RSS of each size, from R's leaps.
LEAPS = {
    ("AirPollution", "mortality"): (
        "133694.53745 99841.07069 82388.52892 69154.11138 64633.78711 60538.75651 58385.71501 "
        "57379.20904 55358.04992 54221.57870 53921.81884 53712.66442 53696.00483 53683.31351 "
        "53680.02153"
    ),
    ("IbkTemperature", "temp"): (
        "21156.33938 17825.92028 16467.48647 15753.94859 15431.63548 15089.61812 14903.55314 "
        "14741.30784"
    ),
    ("diabetes64", "y"): ("1719581.81077 1416694.10732 1362707.67297 1321682.21163 1287878.72778"),
}


@pytest.mark.parametrize(("name", "target"), LEAPS)
def test_the_same_rss_as_leaps(reference_data, name, target):
    frame, expected = (
        pd.read_csv(reference_data / "subset" / f"{name}.csv"),
        np.array(LEAPS[name, target].split(), float),
    )
    found = fastols.best_subset(frame, f"{target} ~ .", min_size=1, max_size=len(expected))
    assert_allclose(found.models()["rss"], expected, rtol=1e-9)


def test_hitters(reference_data):
    frame = pd.read_csv(reference_data / "isl" / "Hitters.csv")
    found = fastols.best_subset(frame, "Salary ~ .")
    assert [len(found.best(name).terms) - 1 for name in ("bic", "cp", "adj_r2")] == [6, 10, 11]
    rows = found.models().to_pylist()
    assert_allclose(
        [rows[6]["rss"], rows[7]["rss"]], [26194903.93, 25906547.50], atol=0.005, rtol=0
    )
    assert rows[10]["cp"] == pytest.approx(5.009317, abs=5e-7)
    for direction, rss in (("forward", 25954217.08), ("backward", 25933487.45)):
        assert fastols.stepwise(frame, "Salary ~ .", direction=direction).models()["rss"][
            7
        ].as_py() == pytest.approx(rss, abs=0.005)


def test_every_row_of_a_long_table_matches_its_own_refit():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(6000, 8, 2)), rng.normal(size=(6000, 8))
    table = fastols.best_subset(x=x, y=y).models()
    assert table.num_rows == 18_000
    names = table["terms"][2].as_py()
    columns = dict(zip(names, x.transpose(2, 0, 1), strict=True))
    expected = []
    for row, terms in enumerate(table["terms"].to_pylist()):
        design = np.column_stack([np.ones(8), *(columns[term][row // 3] for term in terms)])
        expected.append(np.linalg.lstsq(design, y[row // 3])[1][0])
    assert_allclose(table["rss"], expected, rtol=1e-9)
