"""A Delta table: the deltalake library reads its log, and the live files are read as Parquet."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any, Self
from urllib.parse import unquote

import pyarrow as pa

from fastols.data.sources.bunches import open_all
from fastols.data.sources.file_cache import FileCache
from fastols.data.sources.file_source import FileSource
from fastols.data.sources.locations import Location, failing_as, locate
from fastols.data.sources.parquet import ParquetFile
from fastols.data.sources.reading import Reading
from fastols.errors import DataError, listing, missing_extra

# The features that leave the files' rows as they are, or that are looked into below.
_KNOWN_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "typeWidening",
    "v2Checkpoint",
    "vacuumProtocolCheck",
}
_LATEST_READER_VERSION = 3
_S3_OPTIONS = {
    "access_key": "aws_access_key_id",
    "secret_key": "aws_secret_access_key",
    "session_token": "aws_session_token",
    "region": "aws_region",
}
# Settings that change where requests go, or as whom, and that deltalake would not follow.
_UNSHARED = ("role_arn", "access_token", "target_service_account")


@contextlib.contextmanager
def _reading_log(name: str) -> Iterator[None]:
    try:
        with failing_as(f"Cannot read the Delta table {name}"):
            yield
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # from Rust, and no Exception
            raise
        raise DataError(f"Cannot read the Delta table {name}: {error}") from error


def _storage_options(folder: Location) -> dict[str, str]:
    """Give deltalake the settings of a pyarrow file system, which tells them only to pickle."""
    settings = folder.remote.__reduce__()[1][0] if folder.store in ("s3", "gcs") else {}
    endpoint = settings.get("endpoint_override")
    proxy = (settings.get("proxy_options") or {}).get("host")
    is_special = proxy or any(map(settings.get, _UNSHARED)) or (endpoint and folder.store != "s3")
    if not settings or is_special:
        raise DataError(
            f"{folder} is a Delta table, and deltalake cannot use this file system's settings. "
            "Pass deltalake.DeltaTable(uri, storage_options=...) as the data."
        )
    options = {theirs: settings[ours] for ours, theirs in _S3_OPTIONS.items() if settings.get(ours)}
    if endpoint:
        url = endpoint if "://" in endpoint else f"{settings['scheme']}://{endpoint}"
        options |= {"aws_endpoint_url": url, "allow_http": str(url.startswith("http:")).lower()}
    if settings.get("anonymous"):
        options["skip_signature"] = "true"
    return options


def _check_readable(table: Any, name: str) -> None:
    """Refuse a table whose rows are not simply those of its live files."""
    protocol, settings = table.protocol(), table.metadata().configuration
    features = set(protocol.reader_features or ())
    if protocol.min_reader_version > _LATEST_READER_VERSION or features - _KNOWN_FEATURES:
        feature = f"the features {listing(sorted(features - _KNOWN_FEATURES))}"
    elif settings.get("delta.columnMapping.mode", "none") != "none":
        feature = "column mapping"
    elif "deletionVectors" in features and any(
        batch.num_rows for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors())
    ):
        feature = "deletion vectors"
    else:
        return
    raise DataError(
        f"The Delta table {name} uses {feature}, which fastols cannot apply. Let deltalake read "
        "it, and pass pyarrow.table(DeltaTable(path).scan()) as the data."
    )


class DeltaSource(FileSource):
    """One version of a table. Its files are taken in the order in which they were written."""

    def __init__(self, table: Any, folder: Location, reading: Reading) -> None:
        with _reading_log(folder.name):
            _check_readable(table, folder.name)
            self._schema = pa.schema(table.schema().to_arrow())
            partitioning = table.metadata().partition_columns
            added = pa.table(table.get_add_actions(flatten=True))
            added = added.sort_by([("modification_time", "ascending"), ("path", "ascending")])
            locations = [folder / unquote(path) for path in added["path"].to_pylist()]
            open_one = partial(ParquetFile, cache=FileCache())
            files = open_all(
                open_one, locations, reading.for_folders(partitioning), bool(folder.store)
            )
            for field in self._schema:
                if field.name in partitioning and files:
                    values = added[f"partition.{field.name}"].cast(field.type)
                    for file, value in zip(files, values, strict=True):
                        file.constants[field.name] = value
                for file in files:
                    if file.type_of(field.name) is None:  # the column was added later
                        file.constants[field.name] = pa.scalar(None, field.type)
        super().__init__(files, self._schema.names)

    @classmethod
    def in_folder(cls, folder: Location, reading: Reading) -> Self:
        """Open the latest version of the table in a folder."""
        try:
            from deltalake import DeltaTable
        except ImportError as error:
            raise missing_extra(
                f"{folder} is a Delta table, so it needs deltalake", "delta", "deltalake"
            ) from error
        with _reading_log(folder.name):
            if not folder.store:
                return cls(DeltaTable(folder.path), folder, reading)
            options = _storage_options(folder)
            uri = f"{'s3' if folder.store == 's3' else 'gs'}://{folder.path}"
            return cls(DeltaTable(uri, storage_options=options), folder, reading)

    @classmethod
    def of_table(cls, table: Any, reading: Reading) -> Self:
        """Open a `DeltaTable`, at its version, and by default with its own access to the files."""
        uri, filesystem = table.table_uri, reading.filesystem
        if filesystem is not None or uri.startswith("file:") or "://" not in uri:
            return cls(table, locate(uri, filesystem), reading)
        name = f"{uri.partition('://')[0]}://{uri.partition('://')[2].rpartition('@')[2]}"
        with _reading_log(name):
            _check_readable(table, name)
            below_root = table.to_pyarrow_dataset().filesystem
        return cls(table, Location("", name.rstrip("/"), name, below_root), reading)

    def _find_types(self, name: str) -> list[pa.DataType]:
        return [self._schema.field(name).type]
