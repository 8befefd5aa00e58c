"""URIs and file systems. S3 is a server that these tests start on this machine."""

import os
import pickle
import socket
import subprocess
import sys
import time
import traceback
import uuid
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from deltalake import DeltaTable, write_deltalake
from numpy.testing import assert_allclose
from pyarrow import fs

import fastols
from fastols.cli import main
from fastols.data.output.files import write_tables
from tests.samples import assert_same_fit, grouped

TABLE, FORMULA = grouped([40, 30, 20]), "y ~ x0 + x1"
KEY, SECRET, REGION = "made-up-key", "made/up+secret", "us-east-1"


@pytest.fixture(scope="module")
def endpoint():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in {
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "AWS_REGION": REGION,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }.items():
            patch.setenv(name, value)
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
            try:
                for _ in range(1200):
                    with socket.socket() as probe:
                        if not probe.connect_ex(("127.0.0.1", port)) or server.poll():
                            break
                    time.sleep(0.1)
                yield f"127.0.0.1:{port}"
            finally:
                server.kill()


@pytest.fixture
def s3(endpoint):
    settings = {"endpoint_override": endpoint, "scheme": "http", "region": REGION}
    store = fs.S3FileSystem(
        access_key=KEY, secret_key=SECRET, allow_bucket_creation=True, **settings
    )
    store.create_dir(bucket := uuid.uuid4().hex)
    query = "&".join(f"{name}={value}" for name, value in settings.items())
    return SimpleNamespace(
        store=store, bucket=bucket, uri=lambda path: f"s3://{KEY}:{SECRET}@{bucket}/{path}?{query}"
    )


def test_local_uris_and_file_systems(tmp_path):
    pq.write_table(TABLE, path := tmp_path / "a b.parquet")
    expected, below = (
        fastols.ols(TABLE, FORMULA),
        fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem()),
    )
    assert_same_fit(fastols.ols(path.as_uri(), FORMULA), expected)
    assert_same_fit(fit := fastols.ols("*.parquet", FORMULA, filesystem=below), expected)
    with pytest.raises(fastols.DataError, match="one of the inputs"):
        fit.save(path.as_uri())
    fit.save(model := (tmp_path / "a model").as_uri())
    assert_same_fit(fastols.load(model), expected)


def test_an_update_may_replace_its_model_but_no_other_input(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fastols.ols(TABLE[:50], FORMULA).save("m.parquet")
    write_deltalake("new", TABLE[50:])
    pq.write_table(TABLE, "rows.parquet")
    for options in ["--save", "n", "-o", "m.parquet"], ["rows.parquet", "--save", "rows.parquet"]:
        result = CliRunner().invoke(main, ["update", "m.parquet", "new", *options])
        assert "one of the inputs" in result.stderr
    result = CliRunner().invoke(main, ["update", "m.parquet", "new", "--save", "m.parquet"])
    assert result.exit_code == 0
    assert_allclose(fastols.load("m.parquet").params, fastols.ols(TABLE, FORMULA).params)


@pytest.mark.slow
def test_a_lake_on_s3(s3):
    pq.write_to_dataset(TABLE, f"{s3.bucket}/my lake", ["g"], filesystem=s3.store)
    write_tables([TABLE], s3.uri("my lake/_temporary/a.parquet"))
    expected = fastols.ols(TABLE, FORMULA, by="g", filter="g > 0")
    for data, store in [
        (s3.uri("my lake/"), None),
        (s3.uri("my lake/g=?/*.parquet"), None),
        (f"{s3.bucket}/**/*.parquet", s3.store),
        ([f"s3://{s3.bucket}/my lake/g={key}" for key in "12"], s3.store),
    ]:
        fit = fastols.ols(data, FORMULA, by="g", filter="g > 0", filesystem=store)
        assert_same_fit(fit, expected)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["csv", "jsonl", "arrow", "parquet"])
def test_outputs_and_models_on_s3(s3, tmp_path, suffix):
    write_tables([TABLE], rows := s3.uri(f"rows.{suffix}"))
    fit = fastols.ols(rows, FORMULA, by="g")
    assert_allclose(fit.params, fastols.ols(TABLE, FORMULA, by="g").params)
    with pytest.raises(fastols.DataError, match="one of the inputs"):
        fit.diagnostics(output=rows)
    fit.save(s3.uri("models/m.parquet"))
    fastols.load(s3.uri("models/m.parquet")).predict(rows, output=s3.uri("scores.parquet"))
    scores = pq.read_table(f"{s3.bucket}/scores.parquet", filesystem=s3.store)
    assert_allclose(scores["prediction"], fit.predict(TABLE)["prediction"])
    saved = s3.store.open_input_file(f"{s3.bucket}/models/m.parquet").read()
    assert b"up+secret" not in saved + pickle.dumps(fit)


@pytest.mark.slow
def test_the_old_object_outlasts_a_fault(s3):
    def tables():
        yield TABLE
        raise KeyboardInterrupt

    write_tables([pa.table({"old": [1]})], s3.uri("out.csv"))
    with pytest.raises(KeyboardInterrupt):
        write_tables(tables(), s3.uri("out.csv"))
    (file,) = s3.store.get_file_info(fs.FileSelector(s3.bucket))
    assert s3.store.open_input_file(file.path).read() == b'"old"\n1\n'


@pytest.mark.slow
def test_messages_hold_no_secret(s3):
    s3.store.open_output_stream(f"{s3.bucket}/empty.parquet").close()
    write_tables([TABLE], s3.uri("rows.csv"))
    bad_setting = s3.uri("rows.csv") + "&colour=red"
    for uri in s3.uri("none.csv"), s3.uri("*.pq"), s3.uri("empty.parquet"), bad_setting:
        for call in fastols.load, lambda data: fastols.ols(data, FORMULA):
            with pytest.raises(fastols.DataError, match=s3.bucket) as caught:
                call(uri)
            assert "secret" not in "".join(traceback.format_exception(caught.value, limit=0))
    result = CliRunner().invoke(main, ["fit", s3.uri("rows.csv"), FORMULA, "-o", s3.uri("o.csv")])
    assert f"Wrote s3://{s3.bucket}/o.csv." in result.stderr


@pytest.mark.slow
def test_a_delta_table_on_s3(s3, endpoint):
    options = {
        "aws_endpoint_url": f"http://{endpoint}",
        "aws_region": REGION,
        "aws_access_key_id": KEY,
        "aws_secret_access_key": SECRET,
        "allow_http": "true",
    }
    uri = f"s3://{s3.bucket}/table"
    for _ in range(2):
        write_deltalake(uri, TABLE, mode="overwrite", partition_by="g", storage_options=options)
    expected = fastols.ols(TABLE, FORMULA, by="g", filter="g > 0")
    for data in s3.uri("table"), DeltaTable(uri, storage_options=options):
        assert_same_fit(fastols.ols(data, FORMULA, by="g", filter="g > 0"), expected)
    with pytest.raises(fastols.DataError, match="a Delta table"):
        fastols.ols(s3.uri("table/g=1"), FORMULA)
