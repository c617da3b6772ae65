"""A table's records as rows, none misread or dropped. Errors never hold a row's text."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from llm_unlearn.data.cells import as_key, is_blank
from llm_unlearn.data.layouts import Cells, Columns, read_layout, unread_columns
from llm_unlearn.data.rows import Row, plain_name
from llm_unlearn.errors import InputError, first_few
from llm_unlearn.runtime.progress import warn_once


def to_rows(
    records: Iterable[Mapping[str, Any]], origin: str, columns: Columns | None = None
) -> list[Row]:
    columns = columns or Columns()
    filled = [record for record in records if not all(map(is_blank, record.values()))]
    complete = _with_empty_answers(filled, columns)
    rows = [_to_row(record, at, origin, columns) for at, record in enumerate(complete)]
    if not rows:
        raise InputError(f"{origin} has no rows. Give at least one.")
    if len({row.has_own_id for row in rows}) > 1:
        lacking = first_few(int(row.id) for row in rows if not row.has_own_id)
        raise InputError(f"{origin}: rows {lacking} (from 0) have no id. Give all one, or none.")
    if repeated := [name for name, n in Counter(row.id for row in rows).items() if n > 1]:
        raise InputError(f"{origin} repeats the ids {first_few(repeated)}. Give each row its own.")
    _warn_of_unread_text(rows, origin, columns)
    return rows


def _with_empty_answers(
    records: Sequence[Mapping[str, Any]], columns: Columns
) -> list[Mapping[str, Any]]:
    """A record that has the question of the others' layout, and no more, gets an empty answer."""
    names = {keys: set(map(plain_name, keys)) for keys in dict.fromkeys(map(tuple, records))}
    forms = {keys: columns.form_in(own) for keys, own in names.items()}
    pairs = [[*map(columns.name, form)] for form in forms.values() if form and len(form) == 2]
    lacking = {
        keys: {answer: None for question, answer in pairs if question in names[keys]}
        for keys in names
        if not forms[keys]
    }
    return [{**record, **lacking.get(tuple(record), {})} for record in records]


def _warn_of_unread_text(rows: Sequence[Row], origin: str, columns: Columns) -> None:
    holders = defaultdict(list)
    for row in rows:
        for name in unread_columns(row, columns):
            holders[name].append(row.id)
    for name, ids in holders.items():
        warn_once(
            f"WARNING: {origin}: the column {name!r} of the rows {first_few(ids)} is not read, so "
            "its text is not unlearned. If the model was trained on it, write the rows as the "
            "model saw them: as messages, or as a prompt and a completion."
        )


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
