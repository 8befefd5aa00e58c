"""The source for paths, globs, folders and URIs: which files they name, and the columns' types."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from fastols.data.columns.cells import CellType, Survey
from fastols.data.columns.rows import common_type
from fastols.data.sources.base import Source
from fastols.data.sources.bunches import open_all
from fastols.data.sources.delimited import DelimitedFile
from fastols.data.sources.delta import DeltaSource
from fastols.data.sources.file_cache import FileCache, Header
from fastols.data.sources.file_source import FileSource
from fastols.data.sources.formats import File, IpcFile, without_index
from fastols.data.sources.json_lines import JsonFile
from fastols.data.sources.locations import Location
from fastols.data.sources.parquet import ParquetFile
from fastols.data.sources.paths import (
    Found,
    find_files,
    is_delta_folder,
    is_delta_table,
    locate_all,
)
from fastols.data.sources.reading import Reading
from fastols.data.sources.text_files import COMPRESSIONS, TextFile, survey_files
from fastols.errors import ColumnError

_TEXT_FORMATS: dict[str, type[TextFile]] = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), DelimitedFile),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), JsonFile),
}
_IPC_SUFFIXES = (".arrow", ".arrows", ".feather", ".ipc")


def _text_format(location: Location) -> type[TextFile] | None:
    stem, suffix = os.path.splitext(location.path.lower())
    return _TEXT_FORMATS.get(os.path.splitext(stem)[1] if suffix in COMPRESSIONS else suffix)


def _open(location: Location, reading: Reading, cache: FileCache) -> File:
    if text_format := _text_format(location):
        return text_format(location, cache, reading)
    is_ipc = location.path.lower().endswith(_IPC_SUFFIXES)
    return (IpcFile if is_ipc else ParquetFile)(location, cache)


class ListedFiles(FileSource):
    """Files that have no log. Their text, and their folders' names, are typed over all of them."""

    def __init__(self, found: Sequence[Found], reading: Reading) -> None:
        reading = reading.for_folders(name for file in found for name in file.partition)
        open_one = partial(_open, reading=reading, cache=FileCache())
        locations = [file.location for file in found]
        is_read_whole = _text_format(locations[0]) is JsonFile
        files = open_all(open_one, locations, reading, is_read_whole or bool(locations[0].store))
        for file, (_, partition, _) in zip(files, found, strict=True):
            file.partition = {
                name: text for name, text in partition.items() if not file.stores(name)
            }
        self._folder_names = dict.fromkeys(name for file in files for name in file.partition)
        first = files[0]
        self._first_with: dict[Header, File] = {}
        for file in files:
            self._first_with.setdefault(file.header, file)
        stored = dict.fromkeys(name for header in self._first_with for name in header.names)
        others = {**first.partition, **stored, **self._folder_names}
        super().__init__(files, first.names + [name for name in others if not first.stores(name)])
        self.advice, self.is_text = first.advice, all(file.format == "CSV" for file in files)
        self._fixed_by_root = [
            name
            for name in found[0].named_by_root
            if name in first.partition and len({file.partition.get(name) for file in files}) == 1
        ]
        self._reading = reading._replace(filter=None, filesystem=None)
        self._has_text = any(isinstance(file, TextFile) for file in files)
        self._in_use: dict[str, None] = {}
        self._n_passes = 0
        self._surveys: dict[tuple[str, bool], Survey] = {}
        self._lost_categories = first.lost_categories()
        self._categories: dict[str, pa.Array] = {}

    @property
    def free_names(self) -> Sequence[str]:
        """All but an index, and a partition that the path itself picks."""
        names = without_index(self.names, self._files[0].header.schema)
        return [name for name in names if name not in self._fixed_by_root]

    def check_names(self, wanted: Iterable[str]) -> None:
        names = list(wanted)
        super().check_names(names)
        if self._has_text:
            self._in_use |= dict.fromkeys(names)  # so that one pass surveys them all

    def _new_survey(self, name: str, is_quoted: bool) -> Survey:
        return Survey(name, self._reading.text, name in self._reading.labels, is_quoted)

    def _type_folders(self, name: str) -> None:
        files = [file for file in self._files if name in file.partition]
        values = texts = pa.array([file.partition[name] for file in files], pa.string())
        if name not in self._reading.texts:
            survey = self._new_survey(name, is_quoted=False)
            survey.add(texts)
            values = survey.finish().convert(name, texts)
        if values.type == pa.float64():
            spellings = texts.filter(values.is_valid())
            if pc.count_distinct(values) != pc.count_distinct(spellings):
                values = texts  # 1.1 and 1.10 are two folders, and so two values
        for file, value in zip(files, values, strict=True):
            file.constants[name] = value

    def _type_text(self, name: str, is_quoted: bool) -> None:
        files = [
            file
            for file in self._files
            if isinstance(file, TextFile) and file.is_quoted == is_quoted
        ]
        if not any(file.holds_text(name) for file in files):
            return
        if name in self._reading.texts:
            cell_type = CellType(pa.string(), self._reading.text)
        else:
            if (name, is_quoted) not in self._surveys:
                self._survey(files, name, is_quoted)
            cell_type = self._surveys[name, is_quoted].finish()
        for file in files:
            if file.holds_text(name):
                file.set_type(name, cell_type)

    def _survey(self, files: list[TextFile], name: str, is_quoted: bool) -> None:
        self._n_passes += 1  # if columns are asked for one by one, stop taking a pass for each
        in_use = list(self._in_use | dict.fromkeys(self.names if self._n_passes > 4 else [name]))
        surveys = {
            column: self._new_survey(column, is_quoted)
            for column in in_use
            if (column, is_quoted) not in self._surveys and column not in self._reading.texts
        }
        survey_files(files, surveys, in_use, self._reading.threads)
        self._surveys |= {(column, is_quoted): survey for column, survey in surveys.items()}

    def _find_types(self, name: str) -> list[pa.DataType]:
        if name in self._folder_names:
            self._type_folders(name)
        for is_quoted in (False, True) if self._has_text else ():
            self._type_text(name, is_quoted)
        homes = {}
        may_differ = self._has_text or name in self._folder_names
        for file in self._files if may_differ else self._first_with.values():
            if (kind := file.type_of(name)) is None:
                raise ColumnError(f"{file.name} has no column {name!r}, though other files do.")
            if len(file.header.types) < len(file.names) and file.names.count(name) > 1:
                raise ColumnError(f"{file.name} has several columns named {name!r}. Rename them.")
            homes[kind] = file.name
        if len(homes) > 1 and (kind := common_type(homes)) is None:
            found = " and ".join(f"{kind} in {file}" for kind, file in homes.items())
            raise ColumnError(f"Column {name!r} is {found}. Store it in one type.")
        if name in self._lost_categories:
            self._categories[name] = self._sorted_values(pa.schema([(name, kind)]))
            return [pa.dictionary(pa.int32(), kind)]
        return [kind] if len(homes) == 1 else [kind, *homes]

    def _sorted_values(self, column: pa.Schema) -> pa.Array:
        """List a column's values, so that every batch has one dictionary in one order."""
        batches = (batch for file in self._files for batch in file.batches(column, 1))
        pieces = [pc.unique(batch.column(0)) for batch in batches]
        values = pc.unique(pa.chunked_array(pieces, column.types[0])).drop_null()
        sortable = values.cast(pa.float32()) if values.type == pa.float16() else values
        return values.take(pc.sort_indices(sortable))

    def _batches(
        self, files: Iterable[File], schema: pa.Schema, threads: int
    ) -> Iterator[pa.RecordBatch]:
        places = {
            place: self._categories[name]
            for place, name in enumerate(schema.names if self._categories else ())
            if name in self._categories
        }
        plain = schema
        for place, values in places.items():
            plain = plain.set(place, schema.field(place).with_type(values.type))
        for batch in super()._batches(files, plain, threads):
            for place, values in places.items():
                codes = pc.index_in(batch.column(place), values)
                column = pa.DictionaryArray.from_arrays(codes, values)
                batch = batch.set_column(place, schema.field(place), column)
            yield batch
            del batch


def open_files(data: Any, reading: Reading) -> Source:
    """Give the source for paths, URIs or a Delta table, which `names_files` recognises."""
    if is_delta_table(data):
        return DeltaSource.of_table(data, reading)
    places = locate_all(data, reading.filesystem)
    if is_delta_folder(places):
        return DeltaSource.in_folder(places[0], reading)
    return ListedFiles(find_files(places), reading)
