"""CSV and TSV files. Arrow splits the text into cells, a block of lines on each thread."""

import contextlib
import csv
import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fastols.data.sources.text_files import TextFile
from fastols.engine import workers
from fastols.errors import DataError, listing

_SEPARATORS = "\t;|,"  # the comma is last, as it is also found within numbers and names
_UNIT_SEPARATOR = "\x1f"  # stands in for a separator that is not one ASCII character, or none
_N_SAMPLED_LINES, _N_CONVINCING_ROWS = 100, 20
_BLOCK_CHARACTERS, _CHARACTERS_PER_COLUMN = 2**21, 2**12
_NUMBER = re.compile(r"\s*[-+]?[\d.,]+\s*")
_EMPTY, _NULL = pa.scalar(""), pa.scalar(None, pa.string())


class _Layout(NamedTuple):
    """One way to split a file's first lines."""

    fit: tuple[int, int]  # the rows that are as wide as the header, and minus the other rows
    separator: str
    names: list[str]
    n_lines: int  # down to the end of the header


def _layout(lines: list[str], separator: str, may_have_title: bool) -> _Layout:
    """Find the header: the first row that is as wide as most, unless that holds numbers."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ")
    rows: list[tuple[list[str], int]] = []
    widths: Counter[int] = Counter()
    with contextlib.suppress(csv.Error):  # at a very long cell, the rows so far must do
        for row in filter(lambda row: "".join(row).strip(), reader):
            rows.append((row, reader.line_num))
            widths[len(row)] += len(row) > 1
            if widths[len(row)] == _N_CONVINCING_ROWS:
                break
    if not rows:
        return _Layout((0, 0), separator, [], 0)
    width = max(widths, key=lambda width: (widths[width], width))
    header, n_lines = rows[0]
    if len(rows) > 1 and all(row[len(header) :] == [""] for row, _ in rows[1:]):
        return _Layout((len(rows), 0), separator, [*header, ""], n_lines)  # rows end in a separator
    below, n_lines_below = next(pair for pair in rows if len(pair[0]) == width)
    if may_have_title and not all(_NUMBER.fullmatch(cell) for cell in below):
        header, n_lines = below, n_lines_below
    n_fitting = widths[len(header)]
    return _Layout((n_fitting, n_fitting - len(rows)), separator, header, n_lines)


def _trimmed(cells: pa.Array) -> pa.Array:
    """Drop the spaces round cells, and then the quotes that spaces hid from Arrow."""
    trimmed = pc.ascii_trim_whitespace(cells)
    if trimmed.equals(cells):
        return cells
    trimmed = pc.ascii_trim_whitespace(pc.replace_substring_regex(cells, r'^ +"(.*)" *$', r"\1"))
    return pc.if_else(pc.equal(trimmed, _EMPTY), _NULL, trimmed)


class DelimitedFile(TextFile):
    """A text file with a header."""

    format = "CSV"

    def _standard(self, text: str) -> str:
        given = self._reading.separator
        return text.replace(given, self._separator) if given and given != self._separator else text

    def _describe(self) -> pa.Schema:
        given, n_skipped = self._reading.separator, self._reading.skip_rows
        self._separator = given if given and len(given.encode()) == 1 else _UNIT_SEPARATOR
        with self._open() as file:
            first = min(n_skipped or 0, 2**62)
            lines = list(
                map(self._standard, itertools.islice(file, first, first + _N_SAMPLED_LINES))
            )
        lines[:1] = [line.removeprefix("\ufeff") for line in lines[:1]]
        sample = "".join(lines)
        if "\0" in sample[:100]:
            raise self._unreadable(": it is not text, or needs encoding='utf-16-le' or the like.")
        separators = (
            [self._separator] if given else [mark for mark in _SEPARATORS if mark in sample]
        )
        layouts = [_layout(lines, mark, n_skipped is None) for mark in separators or ","]
        best = max(layouts, key=lambda layout: layout.fit)
        if not best.names:
            below = " below the rows that were skipped" if n_skipped else ""
            raise DataError(f"{self.name} is empty{below}. A CSV file begins with a header.")
        self._n_header_lines = first + best.n_lines
        if len(best.names) > 1:  # in a lone column, a comma is part of the value
            self._separator = best.separator
        names = [name.strip() or f"Unnamed: {place}" for place, name in enumerate(best.names)]
        self.advice = f" The header of {self.name} was read as {listing(names, 6)}. " + (
            "It seems to be a table that is aligned with spaces. Save it as CSV, or pass "
            "pandas.read_fwf(path). If single spaces split the columns, pass separator=' '."
            if len(names) == 1 and all(len(line.split()) > 1 for line in lines[:5])
            else "If a title lies above it, pass skip_rows=. If the columns were not split, pass "
            "separator=, or mend a row that has too many or too few."
        )
        return pa.schema([(name, pa.string()) for name in names])

    def _blocks(self) -> Iterator[str]:
        """Give runs of whole rows."""
        size = max(_BLOCK_CHARACTERS, _CHARACTERS_PER_COLUMN * len(self.names))
        with self._open() as file:
            next(itertools.islice(file, self._n_header_lines - 1, None), None)
            while block := file.read(size) + file.readline():
                # After an odd number of quotes a cell goes on, unless one was only an inch mark.
                pieces, n_quotes, n_more = [block], '"' in block and block.count('"'), 0
                while n_quotes % 2 and n_more < size and (more := file.readline()):
                    pieces.append(more)
                    n_quotes, n_more = n_quotes + more.count('"'), n_more + len(more)
                yield self._standard("".join(pieces))

    def _first_line(self, n_blocks: int) -> int:
        """Give the number of the line after so many blocks. Only a message needs it."""
        earlier = itertools.islice(self._blocks(), n_blocks)
        return self._n_header_lines + 1 + sum(block.count("\n") for block in earlier)

    def _split(self, number: int, block: str, places: Sequence[int]) -> list[pa.Array]:
        """Give some columns of a block as text, as it is written."""
        misfits = []

        def note(row: Any) -> str:
            if row.text.strip(f' \t"{self._separator}'):
                misfits.append(row)
            return "skip"

        # Arrow lets an open quote swallow all that follows. Then this last row is not seen.
        last = "end" + self._separator * len(self.names)
        data, wanted = f"\n{block}\n{last}\n".encode(), list(map(str, places))
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(
                use_threads=False,
                block_size=len(data) + 1,
                column_names=list(map(str, range(len(self.names)))),
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self._separator, newlines_in_values=True, invalid_row_handler=note
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(wanted, pa.string()),
                include_columns=wanted,
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
        failure = f"Cannot read {self.name} as CSV."
        if not misfits or misfits.pop().text != last:
            line = self._first_line(number)
            raise DataError(f'{failure} A quote (") at or below line {line} is never closed.')
        for row in misfits:
            place = f"\n{block}\n".find(f"\n{row.text}\n")
            line = self._first_line(number) + block.count("\n", 0, place)
            raise DataError(
                f"{failure} Line {line} has too many or too few cells: {row.actual_columns}, where "
                f"the header has {len(self.names)}. It is {row.text[:200]!r}. Mend it, or pass "
                "separator= or skip_rows=."
            )
        return [
            column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
            for column in table.columns
        ]

    def _parse(self, names: Sequence[str], threads: int) -> Iterator[pa.RecordBatch]:
        names = names or self.names[:1]
        places = [self.header.schema.get_all_field_indices(name)[0] for name in names]

        def blank_rows(columns: list[pa.Array]) -> pa.Array:
            return functools.reduce(pc.and_, (column.is_null() for column in columns))

        def parse(numbered: tuple[int, str]) -> pa.RecordBatch:
            written = self._split(*numbered, places)
            has_spaces = any(space in numbered[1] for space in ' \t"' if space != self._separator)
            batch = pa.record_batch(list(map(_trimmed, written)) if has_spaces else written, names)
            if not all(column.null_count for column in batch.columns):
                return batch
            # A blank row is no row. In a lone column, "" is how a missing value is written.
            if len(self.names) == 1:
                return batch.filter(pc.or_(written[0].is_null(), batch.column(0).is_valid()))
            if not blank_rows(batch.columns).true_count:
                return batch
            whole = self._split(*numbered, range(len(self.names)))
            return batch.filter(pc.invert(blank_rows(list(map(_trimmed, whole)))))

        return workers.stream(parse, enumerate(self._blocks()), threads)
