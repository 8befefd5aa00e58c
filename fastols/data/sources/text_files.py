"""What CSV and JSON Lines share: decoding, and typing their cells."""

import contextlib
import io
import itertools
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from fastols.data.columns.cells import CellType, Survey
from fastols.data.sources.file_cache import FileCache
from fastols.data.sources.formats import BRIEF_BYTES, File
from fastols.data.sources.locations import Location
from fastols.data.sources.reading import Reading
from fastols.engine import workers
from fastols.errors import ColumnError, DataError

COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2"}

_JOINED_BYTES = 2**22  # of small files, whose cells are surveyed together


def _show(surveys: Mapping[str, Survey], columns: Mapping[str, pa.Array], threads: int) -> None:
    workers.run(lambda name: surveys[name].add(columns[name]), list(columns), threads)


class TextFile(File):
    """A file whose text columns get their types from a survey of all the files."""

    is_quoted = False  # the format itself tells text from numbers

    def __init__(self, location: Location, cache: FileCache, reading: Reading) -> None:
        self._reading = reading
        self._cell_types: dict[str, CellType] = {}
        super().__init__(location, cache)

    @contextlib.contextmanager
    def _open(self) -> Iterator[io.TextIOWrapper]:
        """Open the text, with every kind of line end as a line feed."""
        encoding = self._reading.encoding or "utf-8"
        with pa.input_stream(self.location.open(), COMPRESSIONS.get(self.location.suffix)) as file:
            try:
                yield io.TextIOWrapper(file, encoding)
            except UnicodeError as error:
                raise self._unreadable(
                    f": it is not {encoding} text ({error}). Pass encoding=, such as 'cp1252' "
                    "for a file from Windows. If it is compressed, end its name in .gz or .zst."
                ) from error

    @abstractmethod
    def _parse(self, names: Sequence[str], threads: int) -> Iterable[pa.RecordBatch]:
        """Split at least these columns into cells."""

    @property
    def most_bytes(self) -> int:
        """The space that its cells may take: three times their text, which may be compressed."""
        return (30 if self.location.suffix in COMPRESSIONS else 3) * self.size

    def holds_text(self, name: str) -> bool:
        """Tell whether a column needs a survey."""
        return self.header.types.get(name) == pa.string()

    def all_cells(self, names: Sequence[str], in_use: Sequence[str]) -> dict[str, list[pa.Array]]:
        """Give all the text of those of some columns that need a survey."""
        names = [name for name in names if self.holds_text(name)]
        with self._naming_errors():
            self.check_unchanged()
            batches = list(self._cells_to_keep(names, in_use, 1)) if names else []
        return {name: [batch[name] for batch in batches] for name in names}

    def survey(self, surveys: Mapping[str, Survey], in_use: Sequence[str]) -> None:
        """Show columns to their surveys, as far as the rows can still change the types."""
        unsure = [name for name in surveys if self.holds_text(name) and not surveys[name].is_text]
        threads = self._reading.threads if self.size > BRIEF_BYTES else 1
        with self._naming_errors():
            self.check_unchanged()
            for batch in self._cells_to_keep(unsure, in_use, threads) if unsure else ():
                _show(surveys, {name: batch[name] for name in unsure}, threads)
                # Fractions are taken at their word, which spares most files a pass.
                unsure = [
                    name
                    for name in unsure
                    if not (surveys[name].is_text or surveys[name].is_number)
                ]
                if not unsure:
                    break

    def _cells_to_keep(
        self, names: Sequence[str], in_use: Sequence[str], threads: int
    ) -> Iterable[pa.RecordBatch]:
        stored = [name for name in in_use if self.stores(name)]
        if (kept := self.cache.get(self.location, stored)) is not None:
            return kept
        self.cache.drop(self.location)
        if self.most_bytes > self.cache.n_free:
            return self._parse(names, threads)
        if batches := list(self._parse(stored, threads)):
            self.cache.keep(self.location, stored, batches)
        return batches

    def set_type(self, name: str, cell_type: CellType) -> None:
        """Take the result of a survey."""
        self._cell_types[name] = cell_type

    def type_of(self, name: str) -> pa.DataType | None:
        """Give a column's type, as surveyed."""
        return self._cell_types[name].kind if name in self._cell_types else super().type_of(name)

    def _stored_batches(self, names: Sequence[str], threads: int) -> Iterator[pa.RecordBatch]:
        def typed(batch: pa.RecordBatch) -> pa.RecordBatch:
            columns = [
                self._cell_types[name].convert(name, batch[name])
                if name in self._cell_types
                else batch[name]
                for name in names
            ]
            return pa.record_batch(columns, names=names) if names else batch

        kept = self.cache.get(self.location, names)
        try:
            yield from workers.stream(typed, kept or self._parse(names, threads), threads)
        except ColumnError as error:
            raise DataError(f"Cannot read all of {self.name}. {error}") from error


def _survey_together(
    files: Sequence[TextFile], surveys: Mapping[str, Survey], in_use: Sequence[str], threads: int
) -> None:
    unsure = [name for name in surveys if not surveys[name].is_text]
    cells = workers.run(lambda file: file.all_cells(unsure, in_use), files, threads)
    pieces = {name: [array for file in cells for array in file.get(name, ())] for name in unsure}
    _show(surveys, {name: pa.concat_arrays(its) for name, its in pieces.items() if its}, threads)


def survey_files(
    files: Sequence[TextFile], surveys: Mapping[str, Survey], in_use: Sequence[str], threads: int
) -> None:
    """Show files' columns to their surveys. Each showing has a cost, so small files share one."""
    for is_small, run in itertools.groupby(files, lambda file: file.most_bytes <= _JOINED_BYTES):
        alike = list(run)
        if is_small and len(alike) > 1:
            sizes = np.array([file.most_bytes for file in alike])
            for span in workers.balanced_spans(sizes, _JOINED_BYTES):
                _survey_together(alike[span], surveys, in_use, threads)
        else:
            for file in alike:
                file.survey(surveys, in_use)
