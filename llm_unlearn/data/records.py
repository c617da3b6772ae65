"""A table's records as rows, none misread or dropped. Errors never hold a row's text."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from llm_unlearn.data.cells import as_key, is_blank
from llm_unlearn.data.layouts import Cells, Columns, read_layout
from llm_unlearn.data.rows import Row, plain_name
from llm_unlearn.errors import InputError, first_few


def to_rows(
    records: Iterable[Mapping[str, Any]], origin: str, columns: Columns | None = None
) -> list[Row]:
    filled = (record for record in records if not all(map(is_blank, record.values())))
    rows = [_to_row(record, at, origin, columns or Columns()) for at, record in enumerate(filled)]
    if not rows:
        raise InputError(f"{origin} has no rows. Give at least one.")
    if len({row.has_own_id for row in rows}) > 1:
        lacking = first_few(int(row.id) for row in rows if not row.has_own_id)
        raise InputError(f"{origin}: rows {lacking} (from 0) have no id. Give all one, or none.")
    if repeated := [name for name, n in Counter(row.id for row in rows).items() if n > 1]:
        raise InputError(f"{origin} repeats the ids {first_few(repeated)}. Give each row its own.")
    return rows


def _to_row(record: Mapping[str, Any], position: int, origin: str, columns: Columns) -> Row:
    place = f"{origin}, row {position} (from 0)"
    cells = {plain_name(name): value for name, value in record.items()}
    if len(cells) < len(record):
        raise InputError(f"{place} has columns that differ only in case or spaces. Rename one.")
    messages, options = read_layout(Cells(cells, columns, place))
    if "id" in columns.renamed and columns.name("id") not in cells:
        raise InputError(f"{place} has no column {columns.name('id')!r}. Correct data.columns.id.")
    own_id = as_key(cells.pop(columns.name("id"), None), f"{place}: the id")
    return Row(own_id or str(position), messages, bool(own_id), cells, options)
