"""A source that can show a column as it was in another period."""

import re
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa

from fastols.data.columns.rows import Rows, join_rows, one_array
from fastols.data.grouping.chunks import Grouping
from fastols.data.grouping.panel import Panel, Steps, arrange_panel, take_rows
from fastols.data.sources.base import Source
from fastols.data.sources.schema import ConvertedView
from fastols.data.sources.views import View
from fastols.errors import DataError
from fastols_kernels.layout import Ints

_SHIFTED = re.compile(r"(.*)⟨t([+-][0-9]{1,12})⟩", re.DOTALL)


def shift_of(name: str) -> tuple[str, int] | None:
    """Give the column that a shifted one shows, and how many periods ahead. None for any other."""
    found = _SHIFTED.fullmatch(name) if name.endswith("⟩") else None
    return (found[1], int(found[2])) if found else None


def stored_name(name: str) -> str:
    """Give the data's column behind a name, which may be that of a shifted column."""
    return (shift_of(name) or (name, 0))[0]


def shifted_name(name: str, ahead: int) -> str:
    """Name a column as it is so many periods ahead, such as `x⟨t-1⟩` for the period before."""
    stored, already = shift_of(name) or (name, 0)
    return f"{stored}⟨t{already + ahead:+d}⟩" if already + ahead else stored


class PanelView(View):
    """The rows in input order, with any column under a `shifted_name`.

    A row's partner may lie anywhere in the data, so shifted columns are made whole and kept.
    """

    def __init__(
        self,
        source: Source,
        grouping: Grouping,
        unit: str | None,
        order_by: str,
        steps: Steps | None = None,
    ) -> None:
        super().__init__(source, grouping)
        self.n_rows, self._steps = source.n_rows, steps
        self._unit, self._order_by = unit, order_by
        self._panel: Panel | None = None
        self._shifted: dict[str, pa.ChunkedArray] = {}

    def check_names(self, wanted: Iterable[str]) -> None:
        self._source.check_names(map(stored_name, wanted))

    def types(self, name: str) -> Sequence[pa.DataType]:
        return self._source.types(stored_name(name))

    def input_type(self, name: str) -> pa.DataType:
        return self._source.input_type(stored_name(name))

    def shards(self, count: int) -> None:
        return None

    def _shift(self, names: Sequence[str], threads: int) -> Panel:
        """Make the shifted columns that are not yet made, with one reading of the data."""
        grouping, unit, order_by = self._grouping, self._unit, self._order_by
        shifts = {
            name: shift for name in names if name not in self._shifted and (shift := shift_of(name))
        }
        needed = [stored for stored, _ in shifts.values()]
        if self._panel is None:
            needed += [*grouping.stored_names, order_by, *([] if unit is None else [unit])]
        blocks = self._source.read(list(dict.fromkeys(needed)), threads) if needed else ()
        rows = join_rows(list(blocks) or [Rows({}, 0, 0)])
        if self._panel is None:
            self._panel = arrange_panel(rows, grouping, unit, order_by, self._steps)
        panel, partners = self._panel, dict[int, Ints]()
        if needed and rows.n_rows != panel.n_rows:
            raise _changed()
        for name, (stored, ahead) in shifts.items():
            if ahead not in partners:
                partners[ahead] = panel.partners(ahead, threads)
            array = take_rows(one_array(rows.columns[stored]), partners[ahead], threads)
            self._shifted[name] = pa.chunked_array([array])
        return panel

    def steps(self, names: Sequence[str], threads: int) -> Steps | None:
        """Give each group's step. Any shifted columns among `names` are made on the way."""
        return self._shift(names, threads).steps

    def preview(self, names: Sequence[str]) -> Iterator[Rows]:
        return self.read(names, 1) if any(map(shift_of, names)) else self._source.preview(names)

    def read(self, names: Sequence[str], threads: int) -> Iterator[Rows]:
        shifted = list(filter(shift_of, names))
        if not shifted:
            yield from self._source.read(names, threads)
            return
        n_rows = self._shift(shifted, threads).n_rows
        stored = [name for name in names if name not in shifted]
        for rows in self._source.read(stored or [self._order_by], threads):
            if (stop := rows.first + rows.n_rows) > n_rows:
                raise _changed()
            more = {name: self._shifted[name][rows.first : stop] for name in shifted}
            columns = rows.columns | more
            yield rows._replace(columns={name: columns[name] for name in names})
        if stop != n_rows:
            raise _changed()


def _changed() -> DataError:
    return DataError(
        "The data has changed, or can be read only once, so its rows no longer match their "
        "periods. Collect it in a table, and fit again."
    )


def panel_of(source: Source) -> PanelView | None:
    """Find the view that gives a source its periods, if one does."""
    while isinstance(source, ConvertedView):
        source = source.unconverted
    return source if isinstance(source, PanelView) else None
