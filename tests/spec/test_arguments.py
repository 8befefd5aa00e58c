"""Faulty calls get an error that names the cause."""

import numpy as np
import pyarrow as pa
import pytest

import fastols
from fastols.spec.execution import thread_count
from tests.samples import B_X, B_Y

DATA = {"price": B_X, "y": B_Y, "tags": [[1]] * 4, "w": [1, 1, 1.5, 1], "Intercept": B_X}
X = np.ones((4, 2))


@pytest.mark.parametrize(
    ("data", "arguments", "message"),
    [
        (DATA, {"formula": "y ~ prise"}, "no column 'prise'. Did you mean 'price'"),
        (DATA, {"y": "Y", "x": "price"}, "Did you mean 'y'"),
        (DATA, {"formula": "y ~ price", "by": "zzzz"}, "The choices are 'price'"),
        (DATA, {"formula": "y ~ tags"}, "'tags' has type list"),
        (DATA, {"formula": "y ~ price", "weights": "tags"}, "'tags' has type list.*a weight"),
        (DATA, {"formula": "y ~ price", "weights": np.ones(4)}, "takes column names"),
        (DATA, {"formula": "y ~ price", "weights": "w", "weight_kind": "frequency"}, "fractional"),
        (DATA, {"formula": "y ~ price", "weight_kind": "counts"}, "weight_kind must be one of"),
        (DATA, {"formula": "y ~ price", "threads": 0}, "threads must be a whole number"),
        (DATA, {"formula": "y ~ price", "intercept": False}, "sets its own intercept"),
        (DATA, {"formula": "y ~ price", "x": "price"}, "not both"),
        (DATA, {"formula": "y ~ price +"}, "Cannot read the formula"),
        (DATA, {"formula": "price"}, "must have the form"),
        (DATA, {"formula": "y ~ 0"}, "a predictor or an intercept"),
        (DATA, {"y": "y", "x": "Intercept"}, "named 'Intercept'"),
        (DATA, {"y": "y"}, "both y= and x="),
        (DATA, {"y": "y", "x": ["price", "price"]}, "names 'price' twice"),
        ({"x": B_X, "y": B_Y[:3]}, {"formula": "y ~ x"}, "'x' has 4 rows, 'y' has 3 rows"),
        ({"x": [1, "a", 2, 3], "y": B_Y}, {"formula": "y ~ x"}, "'x' is not a flat array"),
        ({"x": X, "y": B_Y}, {"formula": "y ~ x"}, "must have one dimension"),
        ({"x": 3, "y": B_Y}, {"formula": "y ~ x"}, "'x' is a single int"),
        (
            pa.table([B_X, B_X, B_Y], ["x", "x", "y"]),
            {"formula": "y ~ x"},
            "several columns named 'x'",
        ),
        (X, {"formula": "y ~ x"}, "cannot read data from a ndarray"),
        ("y ~ x", {"formula": DATA}, "The data comes first"),
        (None, {}, "Pass data"),
        (None, {"x": "price", "y": "y"}, "names columns"),
        (None, {"x": X, "y": np.ones(5)}, "'x' has 4 rows, 'y' has 5 rows"),
        (None, {"x": X.astype(complex), "y": B_Y}, "array of numbers"),
        (None, {"x": np.ones((2, 4, 1)), "y": B_Y}, r"y must have shape \(2, 4\)"),
        (None, {"x": np.ones((1, 1, 4, 1)), "y": B_Y}, "x has shape"),
        (None, {"x": np.ones((4, 10_001)), "y": B_Y}, "the limit is 10,000"),
    ],
)
def test_faulty_calls(data, arguments, message):
    with pytest.raises(fastols.FastOLSError, match=message):
        fastols.ols(data, **arguments)


def test_a_level_must_be_a_probability():
    with pytest.raises(fastols.ArgumentError, match=r"such as 0\.95"):
        fastols.ols(x=B_X, y=B_Y).coefficients(level=95)


def test_threads_come_from_the_call_then_the_environment(monkeypatch):
    monkeypatch.setenv("FASTOLS_THREADS", "3")
    assert (thread_count(None), thread_count(5)) == (3, 5)
    monkeypatch.setenv("FASTOLS_THREADS", "many")
    with pytest.raises(fastols.ArgumentError, match="FASTOLS_THREADS"):
        thread_count(None)
