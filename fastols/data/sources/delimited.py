"""CSV and TSV files.

DuckDB guesses types from the first rows, and would round a later fraction in a column that began
with whole numbers. So it gives such columns as text, and a pass over all the rows settles their
types. What a pass decodes is kept for the next, while there is room.
"""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from fastols.data.columns import cells
from fastols.data.columns.cells import Cells
from fastols.data.sources.dialect import LIKELY_WHOLE, VERBATIM, Dialect, Form
from fastols.data.sources.formats import BRIEF_BYTES, File, UnalikeError, stamp_of
from fastols.data.sources.reading import Reading
from fastols.data.sources.room import Room
from fastols.engine.caching import cached
from fastols.errors import ColumnError, DataError, listing

_HEAD_BYTES, _SMALL_BYTES, _MOST_ADOPTED_BYTES = 2**16, 2**22, 2**26


class DelimitedFile(File):
    """A text file with a header, and perhaps some small ones after it that begin alike."""

    format = "CSV"

    def __init__(
        self, path: Path, partition: dict[str, pa.Scalar], room: Room, reading: Reading
    ) -> None:
        self._reading, self._folders, self._expected = reading, partition, set[str]()
        self._settled: dict[str, pa.DataType | None] = {}
        super().__init__(path, partition, room)

    def _describe(self) -> pa.Schema:
        if not self.size:
            raise DataError(f"{self.name} is empty. A CSV file begins with a header.")
        self._dialect = Dialect(self.path, self.name, self._reading, self._threads)
        self.advice = (
            f" The header of {self.name} was read as {listing(self._dialect.schema.names, 6)}. If "
            "a title lies above it, pass skip_rows=. If the columns were not split, pass "
            "separator=, or mend a row that has too many or too few."
        )
        return self._dialect.schema

    @property
    def _threads(self) -> int:
        return self._reading.threads if self.size > BRIEF_BYTES else 1

    @property
    def _key(self) -> tuple[Path, int]:
        """The name of what is kept. The size tells a file alone from one that has adopted."""
        return self.path, self.size

    @cached
    def _head(self) -> bytes:
        with open(self.path, "rb") as file:
            return self._dialect.head_of(file.read(_HEAD_BYTES))

    def adopt(self, path: Path, partition: dict[str, pa.Scalar]) -> bool:
        """Take a small file that begins alike: a query costs as much as reading a megabyte."""
        is_kin = (partition, path.suffix) == (self._folders, self.path.suffix)
        if not is_kin or self.size > _MOST_ADOPTED_BYTES:
            return False
        with contextlib.suppress(OSError), open(path, "rb") as file:
            stamp = stamp_of(path)
            if stamp[0] < _SMALL_BYTES and self._head and file.read(len(self._head)) == self._head:
                self._stamps[path.absolute()] = stamp
                self.size += stamp[0]
                return True
        return False

    def apart(self) -> list[File]:
        """Give each file on its own."""
        if len(self.paths) == 1:
            return [self]
        self._room.drop(self._key)
        files: list[File] = []
        for path in self.paths:
            files.append(DelimitedFile(path, self._folders, self._room, self._reading))
            files[-1].expect(list(self._expected))
        return files

    def expect(self, names: Sequence[str]) -> None:
        """Note columns to settle and decode together."""
        self._expected.update(names)

    def _form(self, name: str) -> Form:
        kind, reading = self._types[name], self._reading
        if name in reading.texts:
            return VERBATIM
        if pa.types.is_temporal(kind) or (kind == pa.float64() and name not in reading.labels):
            return Form(kind)
        return LIKELY_WHOLE if kind == pa.int64() and name not in reading.labels else VERBATIM

    def _forms_in_use(self) -> dict[str, Form]:
        return {name: self._form(name) for name in self._stored.names if name in self._expected}

    def _read(self, forms: dict[str, Form], threads: int) -> Iterator[pa.RecordBatch]:
        """Give batches that have these columns, and keep them if there is room."""
        room, key = self._room, self._key
        if (kept := room.get(key)) and forms.items() <= kept[0].items():
            yield from kept[1]
            return
        room.drop(key)
        most = room.n_free if self.size <= room.n_free else -1
        forms = forms if most < 0 else self._forms_in_use() | forms
        batches, size = [], 0
        for batch in self._dialect.decode(self.paths, forms, threads):
            size += batch.nbytes
            batches.append(batch)
            if size > most:
                batches.clear()
            yield batch
        if size <= most:
            room.keep(key, (forms, batches), size)

    def _settle(self) -> None:
        """Find the types of the columns in use. Dates that could be read two ways have none."""
        reading, may_swap_days = self._reading, self._dialect.may_swap_days
        forms = {
            name: own for name, own in self._forms_in_use().items() if name not in self._settled
        }
        texts = [name for name, form in forms.items() if form.kind == pa.string()]
        found = {name: Cells(0) for name in texts if name not in reading.texts}
        doubtful = {name for name, form in forms.items() if may_swap_days(form.kind)}
        wanted = forms if len(self.paths) > 1 else {own: forms[own] for own in [*found, *doubtful]}
        for batch in self._read(wanted, self._threads) if wanted else ():
            for name in found:
                if Cells.TEXT not in found[name]:
                    found[name] |= cells.survey(batch[name], reading.text)
            doubtful -= {
                name for name in doubtful if (pc.max(pc.day(batch[name])).as_py() or 0) > 12
            }
        self._settled |= {
            name: None if name in doubtful else own.kind for name, own in forms.items()
        }
        for name, own in found.items():
            self._settled[name] = cells.type_for(own, name in reading.labels)

    def _settle_together(self) -> None:
        """Settle adopted files, unless the first one's types may not be those of the others."""
        try:
            self._settle()
        except DataError as error:
            raise UnalikeError from error
        # Text may be dates, where the first file has none to show their format.
        if texts := [name for name, kind in self._settled.items() if kind == pa.string()]:
            first = next(self._read(dict.fromkeys(texts, VERBATIM), self._threads))[:1]
            if not all(cells.survey(first[own], self._reading.text) & ~Cells.MARK for own in texts):
                raise UnalikeError

    def type_of(self, name: str) -> pa.DataType | None:
        """Give the type that holds every value of a column."""
        if name in self.partition or name not in self._types:
            return super().type_of(name)
        if name not in self._settled:
            self._expected.add(name)
            (self._settle if len(self.paths) == 1 else self._settle_together)()
        if self._settled[name] is None:
            raise ColumnError(
                f"The dates in column {name!r} of {self.name} could have the day or the month "
                "first. Pass date_format=, such as '%d/%m/%Y'."
            )
        return self._settled[name]

    def _stored_batches(self, schema: pa.Schema, threads: int) -> Iterator[pa.RecordBatch]:
        kinds = {name: self.type_of(name) for name in schema.names}
        forms = {name: self._form(name) for name in kinds}
        for name, kind in zip(schema.names, schema.types, strict=True):
            if kind == pa.string():  # perhaps for the sake of another file
                kinds[name], forms[name] = kind, VERBATIM
        for batch in self._read(forms, threads):
            columns = [
                cells.converted(batch[name], kind, self._reading.text)
                for name, kind in kinds.items()
            ]
            yield pa.record_batch(columns, names=schema.names) if columns else batch
