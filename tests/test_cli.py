"""The command line."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import fastols
from fastols import output
from fastols.cli import main
from tests.samples import grouped

TABLE = grouped([20, 30, 2])


def run(*arguments):
    return CliRunner().invoke(
        main, [str(argument) for argument in arguments], catch_exceptions=False
    )


@pytest.fixture
def data(tmp_path):
    pq.write_table(TABLE, tmp_path / "data.parquet")
    return tmp_path / "data.parquet"


def test_fit_prints_a_summary_and_writes_the_coefficients(data, tmp_path):
    result = run(
        "fit", data, "y ~ x0 + x1", "--by", "g", "--weights", "w", "-o", tmp_path / "out.parquet"
    )
    assert result.exit_code == 0
    assert "3 models, 2 ok, 1 too_few_rows" in result.stdout
    expected = fastols.ols(TABLE, "y ~ x0 + x1", by="g", weights="w").coefficients()
    assert pq.read_table(tmp_path / "out.parquet").equals(expected)


def test_fit_takes_a_covariance_and_runs_the_checks(data):
    result = run("fit", data, "y ~ poly(x0, 2) + C(g)", "--cov", "HAC", "--lags", 2, "--checks")
    assert (
        result.stdout
        == fastols.ols(TABLE, "y ~ poly(x0, 2) + C(g)", cov="HAC", lags=2).summary() + "\n"
    )


def test_fit_writes_other_tables(data, tmp_path):
    assert (
        run("fit", data, "y ~ x0", "--table", "statistics", "-o", tmp_path / "out.arrow").exit_code
        == 0
    )
    assert (
        pa.ipc.open_file(tmp_path / "out.arrow")
        .read_all()
        .equals(fastols.ols(TABLE, "y ~ x0").statistics())
    )


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["y ~ x9"], 1, "no column 'x9'"),
        (["y"], 2, "quoted formula"),
        (["y ~ x0", "-o", "out.xyz"], 1, "must end in"),
        (["y ~ x0", "-o", "nowhere/out.parquet"], 1, "no folder nowhere"),
    ],
)
def test_a_mistake_gets_a_message(data, arguments, code, message):
    result = run("fit", data, *arguments)
    assert (result.exit_code, result.stdout) == (code, "")
    assert message in result.stderr


def test_an_output_never_replaces_an_input(data):
    assert "one of the inputs" in run("fit", data.parent, "y ~ x0", "-o", data).stderr
    assert pq.read_table(data).equals(TABLE)


def test_a_failed_write_leaves_the_old_file(data):
    def tables():
        yield TABLE[:1]
        raise OSError("No space left on device")

    with pytest.raises(fastols.DataError, match="No space left"):
        output.write_tables(tables(), data)
    assert pq.read_table(data).equals(TABLE)
    assert list(data.parent.iterdir()) == [data]


def test_the_demo_recovers_the_effects_that_it_made_up(tmp_path):
    result = run("demo", "--stores", 2000, "--keep", tmp_path / "sales.parquet")
    assert "2,000 models, 2,000 ok" in result.stdout
    assert "a second" in result.stdout
    median_of_price = next(
        line for line in result.stdout.splitlines() if line.startswith("price")
    ).split()[4]
    assert float(median_of_price) == pytest.approx(-12, abs=0.3)
    assert pq.read_metadata(tmp_path / "sales.parquet").num_rows == 100_000
