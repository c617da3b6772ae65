"""Picking the rows to forget from one table. A choice that may miss a row is refused."""

import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from itertools import filterfalse, pairwise
from pathlib import Path

from llm_unlearn.data.cells import as_key
from llm_unlearn.data.readers import read_lines, read_records
from llm_unlearn.data.rows import Row, folded, plain_name
from llm_unlearn.data.secrets import key_of, runs_of_words
from llm_unlearn.errors import InputError, first_few
from llm_unlearn.runtime.progress import log

# Returns the form in which a saved recipe holds a value. That form is accepted in its place.
Hide = Callable[[str], str]

ROUNDED = re.compile(r"\d(\.\d+)?[Ee]\+\d\d?")  # as a spreadsheet saves a long number
DAY = re.compile(r"\d{4}-\d\d-\d\d(?=[T ]\d\d:)")
SEPARATORS = r"""[,;|/&<>()\[\]"'\n]"""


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
    """The ids of the rows with any of the texts, as whole words in any case and punctuation."""
    chosen = set()
    for number, text in enumerate(texts, start=1):
        length, _, hidden = saved_text(text, hide).partition(":")
        key = _unhidden(rows, int(length), hidden, hide)
        near = [row for row in rows if key and any(key in key_of(turn) for turn in row.turns)]
        found = {row.id for row in near if any(key == run for run in _runs(row, len(key)))}
        if not found:
            raise InputError(
                f"No row has text {number} of --forget-containing as whole words. Check it."
            )
        if others := [row.id for row in near if row.id not in found]:
            log.warning(
                "WARNING: The rows %s have text %d only within a longer word or number, and stay. "
                "To forget them, give that word too.",
                first_few(others, 20),
                number,
            )
        chosen |= found
    return chosen


def saved_text(text: str, hide: Hide) -> str:
    """A text to forget as a saved recipe holds it: the length of its key, and that key hidden."""
    length, colon, hidden = text.partition(":")
    if length.isdecimal() and colon and hide(hidden) == hidden:
        return text
    return f"{len(key_of(text))}:{hide(key_of(text))}"


def _unhidden(rows: Sequence[Row], length: int, hidden: str, hide: Hide) -> str:
    """The key among the rows' words that has this hidden form, or nothing."""
    keys = (key for row in rows for key in _runs(row, length))
    return next((key for key in keys if hide(key) == hidden), "")


def _runs(row: Row, length: int) -> set[str]:
    runs = (key for turn in row.turns for key, _ in runs_of_words(turn, lambda _: length))
    return {key for key in runs if len(key) == length}


def _key_of_cell(cell: object, what: str) -> str:
    return ", ".join(as_key(item, what) for item in (cell if isinstance(cell, list) else [cell]))


def _matching(cells: dict[str, str], values: Sequence[str], column: str, hide: Hide) -> set[str]:
    forms = {cell: _forms(cell) for cell in set(cells.values())}
    unhidden = {hide(form): form for own in forms.values() for form in own}
    exact = {unhidden.get(value) or _truth(value) for value in values}
    chosen = {row for row, cell in cells.items() if exact & forms[cell]}
    others = {row: cell for row, cell in cells.items() if row not in chosen}
    loose = set(map(_loosely, exact))
    gaps = [b for a, b in pairwise(cells) if a in chosen and not cells[b]]
    doubts = {
        "differs from the value to forget only in case, spacing, accents or zeros. Make the "
        "spellings equal, or list each": [r for r, x in others.items() if _loosely(x) in loose],
        "holds the value to forget among other text. Make it the value alone, or list the "
        "whole cell too": [r for r, x in others.items() if loose & _pieces(x)],
        "is a number that a spreadsheet has rounded, and may be the value to forget. Export the "
        "column as text": [r for r, x in cells.items() if _may_round(exact, x)],
        "is empty right after a row to forget, so they may belong to it. Fill the column in": (
            [] if exact == {"true"} else gaps  # a column of ticks is mostly empty
        ),
    }
    for doubt, found in doubts.items():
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


def _pieces(cell: str) -> set[str]:
    """The entries of a list or of `Name <address>`, and any codes or addresses among words."""
    codes = [word for word in cell.split() if re.search(r"[\d@]", word)]
    pieces = (piece for text in [cell, *codes] for piece in re.split(SEPARATORS, text))
    return set(map(_loosely, pieces)) - {""}


def _may_round(values: set[str], cell: str) -> bool:
    if not ROUNDED.fullmatch(cell):
        return False
    last_digit = Decimal(1).scaleb(int(Decimal(cell).as_tuple().exponent))
    numbers = (Decimal(digits) for value in values if (digits := value.lstrip("+")).isdecimal())
    return cell in values or any(abs(number - Decimal(cell)) < last_digit for number in numbers)


def _loosely(text: str) -> str:
    letters = filterfalse(unicodedata.combining, unicodedata.normalize("NFD", folded(text)))
    return re.sub(r"^0+|(?<=\d)\.0+$", "", "".join(letters))
