"""Places a panel's rows on one line, for Newey-West errors within each unit."""

from dataclasses import replace

import pyarrow as pa

from fastols.data.columns.rows import join_rows
from fastols.data.grouping.panel import arrange_panel
from fastols.data.sources.views import ExtendedView
from fastols.fitting.job import Job

LINE = "\0line"


def with_line(job: Job, reach: int) -> Job:
    """Give the job with a column `LINE` that orders the rows by group, by unit and by period.

    Rows of one unit lie as far apart as their periods, up to `reach`. All others lie further.
    """
    grouping, unit, order_by = job.spec.grouping, job.spec.roles["unit"], job.spec.roles["order_by"]
    names = list(dict.fromkeys([*grouping.stored_names, unit, order_by]))
    rows = join_rows(list(job.source.read(names, job.threads)))
    panel = arrange_panel(rows, grouping, unit, order_by)
    line = pa.chunked_array([panel.in_input_order(panel.line(reach))])
    return replace(job, source=ExtendedView(job.source, LINE, line))
