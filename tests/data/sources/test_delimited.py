"""CSV and TSV files as people save them."""

import bz2
import csv as python_csv
import datetime
import gzip
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from pyarrow import csv

import fastols
from fastols.data.sources import delimited, file_cache
from fastols.data.sources.opening import open_source
from tests.samples import B_PARAMS

CLEAN = "g,x,y\n007,1,1\n007,2,3\n007,3,2\n007,4,4.0\n"


@pytest.fixture
def saved(tmp_path):
    def save(content, name="data.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    ("content", "name", "options"),
    [
        (CLEAN, "data.csv", {}),
        (CLEAN, "it's [1].CSV", {}),
        (CLEAN.replace(",", ";"), "data.csv", {}),
        (CLEAN.replace(",", "\t"), "data.tsv", {}),
        (CLEAN.replace(",", ":"), "data.txt", {"separator": ":"}),
        (CLEAN.replace(",", ";").replace(".", ","), "data.csv", {"decimal": ","}),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), "data.csv", {}),
        (CLEAN.replace("3\n", "3\n\n,,\n") + "\n\n", "data.csv", {}),
        ("Weekly sales\n\n" + CLEAN, "data.csv", {}),
        ("Weekly sales,,\n" + CLEAN, "data.csv", {"skip_rows": 1}),
        (CLEAN + "007,NA,5\n007,5,\n", "data.csv", {}),
        (CLEAN + "007,?,5\n", "data.csv", {"missing": "?"}),
        (CLEAN.replace("007", '"007"').replace(",2,", ", 2,"), "data.csv", {}),
        (CLEAN.replace("\n", "\r"), "data.csv", {}),
        (CLEAN.replace("\n", "\r\n \t\n", 2), "data.csv", {}),
        (CLEAN.replace("\n", ",\n").replace("y,", "y"), "data.csv", {}),
        (CLEAN.replace(",", "||"), "data.csv", {"separator": "||"}),
        (CLEAN.replace(",", "\t"), "data.csv", {"separator": "\\t"}),
        (CLEAN.replace(",3\n", ', "3"\n'), "data.csv", {}),
        (("売上\n" + CLEAN).encode("shift_jis"), "data.csv", {"encoding": "shift_jis"}),
        (CLEAN.encode("cp037"), "data.csv", {"encoding": "cp037"}),
        (CLEAN.encode("utf-16"), "data.csv", {"encoding": "utf-16"}),
        (gzip.compress(CLEAN.encode(), mtime=0), "data.csv.gz", {}),
    ],
    ids=lambda value: str(value)[:20],
)
def test_variants_give_the_clean_result(saved, content, name, options):
    fit = fastols.ols(saved(content, name), "y ~ x", by="g", **options)
    assert fit.keys["g"].to_pylist() == ["007"]
    assert_allclose(fit.params, [B_PARAMS])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("Weekly sales,,\n" + CLEAN, "skip_rows="),
        (CLEAN + "007,1,2,3\n007,1,2\n", "too many or too few"),
        (CLEAN + "007,1,2\n" * 30_000 + "007,1,2,3\n", "data.csv as CSV.*Line 30006"),
        (CLEAN + "007,1,2.5\n" * 30_000 + "007,1,n/a\n", "n/a.*missing="),
        (CLEAN + "007,?,5\n", "missing=\\['\\?'\\]"),
        (CLEAN.replace(",", ";").replace(".", ","), "decimal=','"),
        (CLEAN.replace(",4,", ',"1,234",'), "thousands"),
        (CLEAN.replace("007", "é").encode("latin-1"), "encoding="),
        (CLEAN.encode("utf-16"), "encoding='utf-16'"),
        (b"PK\3\4\x14\0\xff", "a workbook"),
        (CLEAN.replace(",", "   "), "aligned with spaces"),
        (CLEAN.replace(",3\n", ',"3\n'), "quote.*never closed"),
        (CLEAN.replace("g,x", "g,g"), "several columns"),
        (CLEAN.upper(), "Did you mean 'G'"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_other_variants_name_the_cause(saved, content, message):
    with pytest.raises(fastols.FastOLSError, match=message):
        fastols.ols(saved(content), "y ~ x", by="g")


def test_what_comes_after_a_million_rows(saved):
    path = saved("g,x,z,y\n" + "7,1,,1\n7,2,,2\n" * 500_000 + "07,0.4,1.5,1\n07,1.4,2.5,3\n")
    fit = fastols.ols(path, "y ~ x", by="g")
    assert fit.keys["g"].to_pylist() == ["07", "7"]
    assert_allclose(fit.params, [[0.2, 2], [0, 1]], atol=1e-12)
    assert_allclose(fastols.ols(path, "y ~ z").params, [-2, 2])


@pytest.mark.parametrize(
    "keys",
    [["1.1", "1.10"], ["EU", "NA"], ["no", "yes"], ["#1", "'2"], [2, 10], [False, True],
     ["99999999999999999998", "99999999999999999999"]],
    ids=str,
)  # fmt: skip
def test_keys_keep_their_spelling(saved, keys):
    path = saved("g,y\n" + "".join(f"{key},1\n" for key in keys) + ",1\n")
    assert fastols.ols(path, "y ~ 1", by="g").keys["g"].to_pylist() == [*keys, None]


def test_na_in_a_factor_is_ambiguous(saved):
    path = saved("a,y\nEU,1\nNA,2\nUS,3\n")
    with pytest.raises(fastols.ColumnError, match="missing value or a name"):
        fastols.ols(path, "y ~ a")
    assert fastols.ols(path, "y ~ a", missing="NA").terms == ["Intercept", "a[T.US]"]
    assert fastols.ols(path, "y ~ a", missing=[]).terms == ["Intercept", "a[T.NA]", "a[T.US]"]


def test_dates_are_never_guessed(saved):
    def first_day(days, **options):
        path = saved("t,y\n" + "".join(f"{day},1\n" for day in days))
        return (
            fastols.rolling(path, "y ~ 1", window="2d", order_by="t", **options)
            .keys["t"][0]
            .as_py()
        )

    expected = datetime.date(2024, 2, 1)
    assert first_day(["2024-02-01"]) == first_day(["01/02/2024", "13/02/2024"]) == expected
    assert first_day(["02/01/2024", "02/13/2024"]) == expected
    assert first_day(["01/02/2024"], date_format="%d/%m/%Y") == expected
    for days in (["01/02/2024"], ["Feb 1st"]):
        with pytest.raises(fastols.ColumnError, match="date_format="):
            first_day(days)


def test_files_and_new_rows_agree_on_types(saved, tmp_path):
    saved(CLEAN, "a.csv")
    saved("y,g,x\n1,12,0.5\n2,12,1.5\n", "b.csv")
    fit = fastols.ols(tmp_path, "y ~ x", by="g")
    assert fit.keys["g"].to_pylist() == ["007", "12"]
    new = saved("id;g;x\n01;12;2,5\n", "new.txt")
    assert fit.predict(new, keep="id", decimal=",").to_pylist() == [
        {"id": "01", "prediction": pytest.approx(3)}
    ]
    assert fit.update(saved("g,x,y\n12,2.5,3\n", "more.txt")).statistics()["n"].to_pylist() == [
        4,
        3,
    ]


def test_a_header_alone_and_options_out_of_place(saved):
    assert np.isnan(fastols.ols(saved("x,y\n"), "y ~ x").params).all()
    with pytest.raises(fastols.ArgumentError, match="for CSV files"):
        fastols.ols({"x": [1], "y": [1]}, "y ~ x", separator=";")


def test_the_textbook_from_its_files(reference_data):
    fit = fastols.ols(
        reference_data / "isl" / "Auto.csv", "mpg ~ horsepower + I(horsepower^2)", missing="?"
    )
    assert_allclose(fit.params, [56.900100, -0.4661896, 0.001230536], rtol=1e-6)


@pytest.mark.parametrize("spelling", ["${}", "{} kg", "{}.5km", "{}%", "{} 000", "({})", "{} €"])
def test_amounts_never_become_a_factor(saved, spelling):
    path = saved("x,y\n" + "".join(f"{spelling.format(x)},{x}\n" for x in range(1, 4)))
    with pytest.raises(fastols.ColumnError, match="look like numbers"):
        fastols.ols(path, "y ~ x")
    assert len(fastols.ols(path, "y ~ C(x)").terms) == 3


def test_levels_that_differ_by_spaces_or_case(saved):
    assert fastols.ols(saved("a,y\n1st,1\n1st ,2\n 2nd,3\n"), "y ~ a").terms[1:] == ["a[T.2nd]"]
    with pytest.raises(fastols.ColumnError, match="'North', 'north', which differ only in case"):
        fastols.ols(saved("a,y\nNorth,1\nnorth,2\nSouth,3\n"), "y ~ a")


def test_a_model_with_no_predictor_predicts_every_row(saved):
    path = saved(CLEAN)
    assert fastols.ols(path, "y ~ 1").predict(path)["prediction"].to_pylist() == [2.5] * 4


@pytest.mark.parametrize(
    "content",
    ["x\n1\nNA\n\n2\n", 'x\n1\n""\n2\n', "z,x\n,1\nNA,NA\n,\n,2\n", "z,x,w\n,1,\n,,a\n,2,\n"],
)
def test_a_row_of_missing_values_is_still_a_row(saved, content):
    predictions = fastols.ols(saved(CLEAN), "y ~ x").predict(saved(content, "new.csv"))
    assert predictions["prediction"].to_pylist() == pytest.approx([1.3, None, 2.1])


@pytest.mark.parametrize(("room", "n_scans"), [(0, 4), (3000, 4), (2**20, 1)])
def test_a_file_is_parsed_once_if_there_is_room(saved, monkeypatch, room, n_scans):
    rng, scans, parse = np.random.default_rng(0), [], delimited.DelimitedFile._parse
    frame = pd.DataFrame(
        {"g": rng.choice(["EU", "NA"], 200), "a": rng.choice(list("pq"), 200)}
        | {name: rng.integers(0, 9, 200) for name in "xy"}
    )
    monkeypatch.setattr(file_cache, "_CACHE_BYTES", room)
    monkeypatch.setattr(
        delimited.DelimitedFile, "_parse", lambda *given: scans.append(1) or parse(*given)
    )
    path, options = saved(frame.to_csv(index=False)), {"by": "g", "cov": "HC3"}
    fit = fastols.ols(path, "y ~ x + a", **options)
    assert_allclose(fit.bse, fastols.ols(frame, "y ~ x + a", **options).bse)
    assert len(scans) == n_scans
    saved(CLEAN)
    with pytest.raises(fastols.DataError, match="has changed"):
        fit.diagnostics()


def test_a_late_stray_is_named(saved, monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", 2**16)
    path = saved("g,x,y\n" + "a,1.5,2\n" * 30_000 + "a,n/a,1\n")
    with pytest.raises(fastols.DataError, match=r"data\.csv.*'x'.*'n/a'.*missing="):
        fastols.ols(path, "y ~ x", by="g")
    assert fastols.ols(path, "y ~ x", missing="n/a").statistics()["n_dropped"].to_pylist() == [1]


@pytest.mark.parametrize(
    ("later", "slope"),
    [
        ("t,x,y\n2024-01-13,3,2\n2024-01-14,4.0,4\n", 0.8),
        ("t,x,y\n13/01/2024,3,2\n14/01/2024,4,4\n", 0.8),
        ("t;y;x\n2024-01-13 08:00;2;3\n2024-01-14;4;4\n", 0.8),
        ("t,x,y,z\n2024-01-13,3,2,a\n2024-01-14,4,4,b\n", 0.8),
        ("t,x,y\n", 2),
    ],
)
@pytest.mark.parametrize("title", ["", "Sales\n\n"])
def test_files_may_be_written_in_different_ways(saved, tmp_path, title, later, slope):
    saved(title + "t,x,y\n2024-01-02,2,3\n2024-01-01,1,1", "a.csv")
    saved(title + later, "b.csv")
    fit = fastols.rolling(tmp_path, "y ~ x", window="99d", order_by="t", filter="y > 0").latest()
    assert_allclose(fit.params[1], slope)


def test_the_first_file_does_not_speak_for_the_others(saved, tmp_path):
    saved("t,dose,y\n,0.5,1\n,1.5,2\n", "a.csv")
    later = saved("t,dose,y\n2024-01-01,none,3\n2024-01-03,none,4\n", "b.csv")
    assert fastols.ols(tmp_path, "y ~ C(dose)").terms[1:] == ["C(dose)[T.1.5]", "C(dose)[T.none]"]
    assert_allclose(fastols.ols(tmp_path, "y ~ t").params[1], 0.5)
    fit = fastols.ols(tmp_path, "y ~ 1")
    later.write_text("t,dose,y\n,,5\n,,6,7\n")
    with pytest.raises(fastols.DataError, match=r"b\.csv has changed"):
        fit.diagnostics()
    with pytest.raises(fastols.FastOLSError, match=r"b\.csv"):
        fastols.ols(tmp_path, "y ~ 1")


def test_any_number_of_threads_gives_the_same_bits(tmp_path):
    x, y = np.random.default_rng(0).normal(size=(2, 700_000))
    csv.write_csv(pa.table({"x": x, "y": y}), tmp_path / "data.csv")
    fits = [fastols.ols(tmp_path, "y ~ x", threads=threads) for threads in (1, 2, 3)]
    assert len({fit.params.tobytes() + fit.bse.tobytes() for fit in fits}) == 1


def test_fits_that_live_on_do_not_each_keep_their_rows(saved):
    path = saved("x,y\n" + "1,1\n2,3\n3,2\n4,4\n" * 50_000)
    before = pa.total_allocated_bytes()
    fits = [fastols.ols(path, "y ~ x") for _ in range(8)]
    assert pa.total_allocated_bytes() - before < 2 * 16 * 200_000
    assert_allclose(fits[0].diagnostics()["fitted"][:2], [1.3, 2.1])


def test_hexadecimal_labels_are_not_numbers_and_a_mark_may_be_an_x(saved):
    assert fastols.ols(saved("a,y\n0x1F,1\n0x20,2\n"), "y ~ a").terms[1] == "a[T.0x20]"
    fit = fastols.ols(saved("g,y\n1,1\nx,2\n10,3\n"), "y ~ 1", by="g", missing="x")
    assert fit.keys["g"].to_pylist() == [1, 10, None]


@pytest.mark.parametrize("spelling", ["%b %d, %Y", "%d %B %Y", "%d-%b-%Y"])
def test_dates_never_become_a_factor(saved, spelling):
    days = [datetime.date(2024, 1, day).strftime(spelling) for day in (1, 2, 3, 4)]
    rows = [f'"{day}",{y}\n' for day, y in zip(days, (1, 3, 2, 4), strict=True)]
    path = saved("t,y\n" + "".join(rows))
    assert_allclose(fastols.ols(path, "y ~ t").params[1], 0.8)
    assert_allclose(fastols.ols(path, "y ~ t", date_format=spelling).params[1], 0.8)
    assert len(fastols.ols(path, "y ~ C(t)").terms) == 4


def test_a_total_among_dates_and_accents_in_two_forms(saved):
    with pytest.raises(fastols.ColumnError, match="look like dates, but 'Total'"):
        fastols.ols(saved("t,y\n2024-01-01,1\n2024-01-02,2\nTotal,3\n"), "y ~ t")
    with pytest.raises(fastols.ColumnError, match="differ only in case or in encoding"):
        fastols.ols(saved("a,y\ncaf\u00e9,1\ncafe\u0301,2\ntea,3\n"), "y ~ a")
    assert len(fastols.ols(saved("a,y\nQ1 2024,1\nJan 2024,2\nFY2024,3\n"), "y ~ a").terms) == 3


@pytest.mark.parametrize("seed", range(12))
def test_cells_are_those_that_python_wrote(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", 200)
    monkeypatch.setattr(delimited, "_CHARACTERS_PER_COLUMN", 1)
    rng, letters = np.random.default_rng(seed), list('ab ,;|"\n\té')
    rows = [
        [f"<{''.join(rng.choice(letters, rng.integers(9)))}>", int(rng.integers(99)), rng.normal()]
        for _ in range(300)
    ]
    with open(tmp_path / "data.csv", "w", newline="", encoding="utf-8") as file:
        writer = python_csv.writer(file, delimiter=",;|\t"[seed % 4], quoting=seed % 3)
        writer.writerows([["NA", "t", "T"], *rows])
    source = open_source(tmp_path / "data.csv")
    (read,) = source.read(source.names, 1)
    assert list(read.columns) == ["NA", "t", "T"]
    assert [column.to_pylist() for column in read.columns.values()] == list(
        map(list, zip(*rows, strict=True))
    )


def test_an_inch_mark_is_no_quote(saved, monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", 50)
    monkeypatch.setattr(delimited, "_CHARACTERS_PER_COLUMN", 1)
    fit = fastols.ols(saved('g,y\n5" pipe,1\n' + "tap,2\n" * 99), "y ~ 1", by="g")
    assert fit.statistics()["n"].to_pylist() == [1, 99]


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [("gz", gzip.compress), ("bz2", bz2.compress), ("zst", pa.Codec("zstd").compress)],
)
@pytest.mark.parametrize("kind", ["csv", "jsonl"])
def test_compressed_text_must_be_whole(saved, suffix, compress, kind):
    frame = pd.DataFrame(np.random.default_rng(0).integers(0, 9, (9000, 2)), columns=["x", "y"])
    text = frame.to_csv() if kind == "csv" else frame.to_json(orient="records", lines=True)
    whole, name = bytes(compress(text.encode())), f"data.{kind}.{suffix}"
    expected = np.polyfit(frame.x, frame.y, 1)[::-1]
    assert_allclose(fastols.ols(saved(whole, name), "y ~ .").params, expected)
    for size in 0, 9, len(whole) // 2, len(whole) - 1:
        with pytest.raises(fastols.DataError, match=name):
            fastols.ols(saved(whole[:size], name), "y ~ x")


@pytest.mark.parametrize(
    "options",
    [{"encoding": "klingon"}, {"encoding": "rot13"}, {"separator": ""}, {"separator": '"'},
     {"date_format": "dd/mm/yyyy"}, {"date_format": "%d/%d"}, {"filesystem": "s3"}],
    ids=str,
)  # fmt: skip
def test_impossible_options_are_named(saved, options):
    with pytest.raises(fastols.ArgumentError, match=next(iter(options))):
        fastols.ols(saved(CLEAN), "y ~ x", **options)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_reads_and_exits(saved):
    code = """if True:
        import os, sys, fastols
        fit = lambda: fastols.ols(sys.argv[1], "y ~ x", by="g", threads=2).params.tolist()
        expected = fit()
        if not os.fork():
            sys.exit(fit() != expected)
        sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    path = saved(CLEAN + "007,1,2.5\n" * 500_000)
    subprocess.run([sys.executable, "-c", code, path], check=True, timeout=300)


def test_a_lone_column_may_have_decimal_commas(saved):
    path = saved("y\n1,5\n2\nNA\n2,5\n")
    assert_allclose(fastols.ols(path, "y ~ 1", decimal=",").params, [2])
