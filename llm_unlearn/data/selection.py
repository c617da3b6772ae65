"""Picking the rows to forget from one table. A choice that may miss a row is refused."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path

from llm_unlearn.data.cells import as_key
from llm_unlearn.data.near_misses import ROUNDED, SCIENTIFIC, doubts
from llm_unlearn.data.readers import read_lines, read_records
from llm_unlearn.data.rows import Row, plain_name, unaccented
from llm_unlearn.data.secrets import key_of
from llm_unlearn.data.text_search import runs_in, searched_text, spelling_of, spellings_in
from llm_unlearn.errors import InputError, first_few
from llm_unlearn.runtime.progress import log

# Returns the form in which a saved recipe holds a value. That form is accepted in its place.
Hide = Callable[[str], str]

DAY = re.compile(r"\d{4}-\d\d-\d\d(?=[T ]\d\d:)")


def ids_in(path: Path, column: str, encoding: str | None = None) -> list[str]:
    """The ids in a table's `column`, or one a line in a `.txt` file."""
    if path.suffix.lower() == ".txt":
        return read_lines(path, encoding)
    records = read_records(path, lambda names: column in names, encoding)
    cells = [{plain_name(name): cell for name, cell in r.items()}.get(column) for r in records]
    if not all(ids := [as_key(cell, f"An id in {path}") for cell in cells]):
        raise InputError(f"{path} has rows without {column!r}. Give a .txt file, one id a line.")
    return ids


def with_ids(rows: Sequence[Row], ids: Sequence[str]) -> set[str]:
    if not ids:
        raise InputError("The list of ids to forget is empty. Give at least one.")
    if not rows[0].has_own_id:
        raise InputError("The table has no column `id`. Add one, or name it in data.columns.id.")
    known = {row.id for row in rows}
    if unknown := [at for at, name in enumerate(ids, start=1) if name not in known]:
        raise InputError(  # by place: a wrong file's entries may be private text
            f"Entries {first_few(unknown)} of the ids to forget are no row's id. Correct the list."
        )
    return set(ids)


def with_values(
    rows: Sequence[Row], wanted: Mapping[str, Sequence[str]], id_column: str, hide: Hide
) -> set[str]:
    """The ids of the rows that have, in each column, one of the wanted values."""
    chosen = {row.id for row in rows}
    for column, values in wanted.items():
        name = plain_name(column)
        if name == id_column and rows[0].has_own_id:
            cells = {row.id: row.id for row in rows}
        elif any(name in row.extra for row in rows):
            cells = {r.id: _key_of_cell(r.extra.get(name), f"Row {r.id!r}: {column}") for r in rows}
        else:
            raise InputError(f"The table has no further column {column!r}. Correct the name.")
        chosen &= _matching(cells, values, column, hide)
    if not chosen:
        raise InputError("No row has all of the values to forget at once. Check them.")
    return chosen


def containing(rows: Sequence[Row], texts: Sequence[str], hide: Hide) -> set[str]:
    """The ids of the rows with any of the texts as whole words, whatever their case and accents."""
    written = {row.id: searched_text(row) for row in rows}
    plain = {name: unaccented(text) for name, text in written.items()}
    keys = {name: key_of(text) for name, text in plain.items()}
    chosen = set[str]()
    for number, text in enumerate(texts, start=1):
        is_saved = _is_saved(text, hide)
        spelling = _unhidden(plain.values(), text, hide) if is_saved else spelling_of(text)
        key = key_of(spelling)
        near = [name for name in keys if key and key in keys[name]]
        if not (found := {name for name in near if spelling in spellings_in(plain[name], key)}):
            raise InputError(
                f"No row has text {number} of --forget-containing as whole words. Check it."
            )
        exact = "" if is_saved else key_of(text)
        warnings = {
            "only within a longer word, number or address, or split otherwise, and stay. To forget "
            "them, give it as they write it too": [name for name in near if name not in found],
            "only with other accents, and are forgotten too. If they are someone else's, use "
            "--forget-ids": [x for x in near if x in found and exact not in key_of(written[x])],
        }
        for doubt, ids in warnings.items():
            if ids:
                log.warning(
                    "WARNING: The rows %s have text %d %s.", first_few(ids, 20), number, doubt
                )
        chosen |= found
    return chosen


def saved_text(text: str, hide: Hide) -> str:
    """A text to forget as a saved recipe holds it: its key's length, and its spelling hidden."""
    spelling = spelling_of(text)
    return text if _is_saved(text, hide) else f"{len(key_of(spelling))}:{hide(spelling)}"


def _is_saved(text: str, hide: Hide) -> bool:
    length, colon, hidden = text.partition(":")
    return bool(length.isdecimal() and colon and hide(hidden) == hidden)


def _unhidden(texts: Iterable[str], saved: str, hide: Hide) -> str:
    """The spelling among the texts' words that has this saved form, or nothing."""
    length, _, hidden = saved.partition(":")
    runs = (text[span] for text in texts for _, span in runs_in(text, int(length)))
    return next((found for found in map(spelling_of, runs) if hide(found) == hidden), "")


def _key_of_cell(cell: object, what: str) -> str:
    return ", ".join(as_key(item, what) for item in (cell if isinstance(cell, list) else [cell]))


def _matching(cells: dict[str, str], values: Sequence[str], column: str, hide: Hide) -> set[str]:
    forms = {cell: _forms(cell) for cell in set(cells.values())}
    unhidden = {hide(form): form for own in forms.values() for form in own}
    exact = {unhidden.get(value) or _truth(value) for value in values}
    chosen = {row for row, cell in cells.items() if exact & forms[cell]}
    # A rounded number is in doubt even if it is listed, since many numbers become the same.
    listed = {cell for cell in forms if cell in exact and SCIENTIFIC.fullmatch(cell)}
    others = {cell for cell in forms if not exact & forms[cell]}
    doubtful = {doubt: set(filter(applies, others)) for doubt, applies in doubts(exact).items()}
    doubtful[ROUNDED] |= listed
    misses = {doubt: [r for r, x in cells.items() if x in near] for doubt, near in doubtful.items()}
    if exact != {"true"}:  # a column of ticks is mostly empty
        gap = "is empty right after a row to forget, so they may belong to it. Fill the column in"
        misses[gap] = [b for a, b in pairwise(cells) if a in chosen and not cells[b]]
    for doubt, found in misses.items():
        if found:
            raise InputError(f"In the rows {first_few(found)}, {column} {doubt}.")
    if absent := exact.difference(*forms.values()):
        raise InputError(f"No row has {len(absent)} of the values for {column}. Check them.")
    return chosen


def _forms(cell: str) -> set[str]:
    """The values that select a cell: its text, and for a moment its day."""
    day = DAY.match(cell)
    return {cell, _truth(cell), *([day[0], f"{day[0]} {cell[11:]}"] if day else [])}


def _truth(text: str) -> str:
    """Programs write a boolean as TRUE, True or true."""
    return text.lower() if text.lower() in ("true", "false") else text
