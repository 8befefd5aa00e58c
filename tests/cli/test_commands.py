"""The command line."""

import io
import os
import subprocess
import sys
from html.parser import HTMLParser

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from pyarrow import csv

import fastols
from fastols.cli import main
from fastols.data.output import files as output
from tests.samples import grouped, with_columns

TABLE = grouped([20, 30, 2])


def run(*arguments, given=None):
    return CliRunner().invoke(
        main, [str(argument) for argument in arguments], given, catch_exceptions=False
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


def piped(result):
    assert result.exit_code == 0, result.stderr
    return csv.read_csv(io.BytesIO(result.stdout_bytes))


def assert_same_table(table, expected):
    assert table.column_names == expected.column_names
    assert table.cast(expected.schema).to_pandas().round(9).equals(expected.to_pandas().round(9))


def test_a_nightly_run(data, tmp_path):
    first, second, day = (
        tmp_path / name for name in ("first.parquet", "second.parquet", "day.csv")
    )
    new = grouped([5, 5, 5, 9], seed=1)
    csv.write_csv(new, day)
    assert run("fit", data, "y ~ x0", "--by", "g", "--save", first).exit_code == 0
    assert "4 models, 4 ok" in run("update", first, day, "--save", second).stdout
    fit = fastols.ols(pa.concat_tables([TABLE, new]), "y ~ x0", by="g")
    result = run(
        "predict",
        second,
        "-",
        "--keep",
        "g",
        "--interval",
        "prediction",
        "--level",
        0.8,
        given=day.read_bytes(),
    )
    assert_same_table(piped(result), fit.predict(new, "prediction", 0.8, keep="g"))
    assert "one of the inputs" in run("predict", first, day, "-o", first).stderr


def test_a_nightly_update_is_safe_to_run_again(data, tmp_path):
    model, day = tmp_path / "model.parquet", tmp_path / "day.csv"
    csv.write_csv(grouped([9, 9], seed=1), day)
    run("fit", data, "y ~ x0", "--filter", "w > 1", "--save", model)
    update = ["update", model, day, "--save", model]
    refusal = run(*update).stderr
    assert "w > 1" in refusal
    assert "--no-filter" in refusal
    assert run(*update, "--no-filter").exit_code == 0
    saved, again = model.read_bytes(), run(*update, "--no-filter")
    assert (again.exit_code, model.read_bytes()) == (1, saved)
    assert "--allow-repeats" in again.stderr
    assert run(*update, "--no-filter", "--allow-repeats").exit_code == 0


@pytest.mark.parametrize("command", [["fit"], ["diagnose"], ["select"], ["knn", "-k", "3"]])
def test_null_models_are_counted_and_can_be_an_error(data, tmp_path, command):
    job = [*command, data, "y ~ x0 + x1", "--by", "g", "--filter", "g < 2 or w > 99"]
    assert "null" not in run(*job, "--strict").stderr
    pq.write_table(with_columns(TABLE, y=[*TABLE["y"].to_pylist()[:50], None, None]), data)
    job = [*command, data, "y ~ x0 + x1", "--by", "g", "-o", tmp_path / "out.csv"]
    assert run(*job, "--strict").exit_code == 1
    assert not (tmp_path / "out.csv").exists()
    result = run(*job)
    assert result.exit_code == 0
    assert "1 of 3 models came out null" in result.stderr
    result = run(*job, "--filter", "g == 2")
    assert result.exit_code == 1
    assert "No model could be fitted: 1 too_few_rows" in result.stderr


def test_null_rows_are_counted_and_can_be_an_error(data, tmp_path):
    model, out = tmp_path / "model.parquet", tmp_path / "out.csv"
    run("fit", data, "y ~ x0 + x1", "--by", "g", "--save", model)
    assert run("predict", model, data, "-o", out, "--strict").exit_code == 1
    assert not out.exists()
    assert "2 of 52 rows came out null" in run("predict", model, data, "-o", out).stderr
    assert run("roll", data, "y ~ x0", "--window", 9, "--strict").exit_code == 0
    assert "no window is full" in run("roll", data, "y ~ x0", "--window", 99).stderr


@pytest.mark.parametrize("kind", ["csv", "tsv", "jsonl", "parquet", "arrow"])
def test_one_command_feeds_another(data, kind):
    rows = run("diagnose", data, "y ~ x0", "--column", "x1", "--column", "residual", "--to", kind)
    result = run("fit", "-", "residual ~ x1", "--from", kind, "-o", "-", given=rows.stdout_bytes)
    expected = fastols.ols(
        fastols.ols(TABLE, "y ~ x0").diagnostics(["x1", "residual"]), "residual ~ x1"
    )
    assert_same_table(piped(result), expected.coefficients())
    assert "1 model, ok" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["diagnose", "--checks"], lambda **job: fastols.ols(**job).checks()),
        (
            ["fit", "--filter", "w > 1", "-o", "-", "--table", "anova"],
            lambda **job: fastols.ols(**job, filter="w > 1").anova(),
        ),
        (
            ["select", "--method", "backward", "--table", "coefficients"],
            lambda **job: fastols.stepwise(**job, direction="backward").best().coefficients(),
        ),
        (
            ["select", "--method", "all", "--table", "inclusion"],
            lambda **job: fastols.all_subsets(**job).inclusion(),
        ),
        (
            ["roll", "--window", 9, "--order-by", "w"],
            lambda **job: fastols.rolling(**job, window=9, order_by="w").coefficients(wide=True),
        ),
        (
            ["roll", "--window", "expanding", "--half-life", 2.5, "--table", "diagnostics"],
            lambda **job: fastols.rolling(**job, window=None, half_life=2.5).diagnostics(),
        ),
        (
            ["scan", "--controls", "x2"],
            lambda **job: fastols.scan(**job, controls="x2").coefficients(),
        ),
        (
            ["knn", "-k", "cv", "--scale"],
            lambda **job: fastols.knn(**job, k="cv", scale=True).statistics(),
        ),
        (
            ["knn", "--table", "errors", "--folds", 3],
            lambda **job: fastols.knn(**job).cross_validate(folds=3),
        ),
        (
            ["knn", "--table", "compare", "--filter", "g < 2"],
            lambda formula, **job: fastols.compare(formulas=formula, filter="g < 2", **job).best(),
        ),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_commands_mirror_the_functions(data, arguments, expected):
    result = run(arguments[0], data, "y ~ x0 + x1", "--by", "g", *arguments[1:])
    assert_same_table(piped(result), expected(data=TABLE, formula="y ~ x0 + x1", by="g"))


def test_knn_predicts_now_or_later(data, tmp_path):
    now = run("knn", data, "y ~ x0", "-k", 3, "--predict", data, "--save", tmp_path / "knn.parquet")
    later = run("predict", tmp_path / "knn.parquet", data)
    assert now.stdout == later.stdout
    assert_same_table(piped(now), fastols.knn(TABLE, "y ~ x0", k=3).predict(TABLE))
    assert (
        "no intervals"
        in run("predict", tmp_path / "knn.parquet", data, "--interval", "confidence").stderr
    )


def test_select_lists_its_terms(data):
    terms = piped(run("select", data, "y ~ x0 + x1"))["terms"].to_pylist()
    assert (terms[0], terms[-1]) == ("[]", '["x0", "x1"]')


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_short_table(data):
    import pty

    reader, terminal = pty.openpty()
    command = [sys.executable, "-m", "fastols", "diagnose", data, "y ~ x0", "--column", "leverage"]
    subprocess.run(command, stdout=terminal, check=True, timeout=300)
    lines = os.read(reader, 2**16).decode().splitlines()
    assert (lines[0].strip(), lines[-1]) == (
        "leverage",
        "and 12 more rows. Use -o, or a pipe, for all.",
    )


def test_a_closed_pipe_is_no_fault(tmp_path):
    pq.write_table(grouped([200_000]), tmp_path / "long.parquet")
    command = [sys.executable, "-m", "fastols", "diagnose", tmp_path / "long.parquet", "y ~ x0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b'"fitted"')
        process.stdout.close()
        assert process.stderr.read() == b""


def test_a_message_names_the_option(tmp_path):
    (tmp_path / "data.csv").write_text("x,y\n1,1\n?,3\n3,2\n4,4\n")
    assert "missing= is --missing" in run("fit", tmp_path / "data.csv", "y ~ x").stderr
    assert "3 rows used" in run("fit", tmp_path / "data.csv", "y ~ x", "--missing", "?").stdout


@pytest.mark.parametrize("command", main.commands)
def test_each_command_has_an_example(command):
    assert f"fastols {command}" in run(command, "--help").stdout.partition("Example")[2]


@pytest.mark.parametrize("by", [[], ["--by", "key"]], ids=["one model", "a batch"])
def test_the_report_is_one_page_of_inert_text(tmp_path, by):
    table = grouped([20, 30, 2]).rename_columns({"x0": "<i>x"})
    keys = pa.array(["<script>alert(1)</script>", "$a$", "&amp;"]).take(table["g"])
    pq.write_table(table.append_column("key", keys), tmp_path / "data.parquet")
    result = run(
        "report", tmp_path / "data.parquet", "y ~ `<i>x` + x1", *by, "-o", tmp_path / "page.html"
    )
    assert result.exit_code == 0
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed((tmp_path / "page.html").read_text("utf-8"))
    assert not {"script", "i", "link"} & {tag for tag, _ in tags}
    sources = [attributes["src"] for tag, attributes in tags if tag == "img"]
    assert sources
    assert all(source.startswith("data:image/png") for source in sources)
    wanted = (
        {"The worst models, by R-squared", *keys.to_pylist()} if by else {"Checks", "Durbin-Watson"}
    )
    assert wanted | {"<i>x"} <= set(texts)
