"""The one table of rows in an Excel workbook, among its lookup sheets and notes."""

import re
from collections import defaultdict
from itertools import zip_longest
from typing import Any

lazy from openpyxl.utils.escape import unescape

from llm_unlearn.data.cells import FormattedNumber, SpreadsheetError, is_blank
from llm_unlearn.data.grids import (
    Grid,
    IsHeader,
    Records,
    filled,
    from_grid,
    header_at,
    named_width,
    names_in,
    warn_of_notes,
)
from llm_unlearn.errors import InputError, first_few
from llm_unlearn.runtime.progress import warn_once

# A number format that pads with zeros, perhaps among fixed characters: 00000, "C"000, 000-0000.
FORMAT_PART = r'"[^"]*"|\\.|[-() +/]|[0#]'
SENTENCE = re.compile(r".*[.?!。？！\]}]|(\S+\s+){6}.*", re.S)
NAME = re.compile(r"([A-Z&]\S* ){1,5}[A-Z]\S*\.")  # as "Acme Inc." is
TURN_COLUMNS = {"question", "answer", "reply", "response", "prompt", "completion", "instruction"}


def read_workbook(book: Any, origin: str, is_header: IsHeader) -> Records:
    grids = {sheet.title: grid for sheet in book.worksheets if (grid := _grid(sheet))}
    tables = {n: at for n, grid in grids.items() if (at := header_at(grid, is_header)) is not None}
    if not tables:
        return from_grid(origin, next(iter(grids.values()), []), is_header)
    # Beside a sheet of another layout, a column `text` may be a lookup's.
    headers = {name: set(names_in(grids[name][at][1])) for name, at in tables.items()}
    tables = {
        name: at for name, at in tables.items() if is_header(headers[name] - {"text"})
    } or tables
    name, at = next(iter(tables.items()))
    grid = grids.pop(name)
    for other, lines in grids.items():
        if other in tables or _may_hold_rows(lines, grid[at:]):
            raise InputError(
                f"{origin} has rows in the sheets {name!r} and {other!r}, there in lines "
                f"{first_few(number for number, _ in lines)}. Keep all rows in one sheet, under "
                "one header, or remove the other."
            )
    if grids:
        warn_once(f"{origin}: only the sheet {name!r} is read, and not {first_few(grids)}.")
    width = named_width(grid[at][1])
    warn_of_notes(origin, grid[at:], width)
    table = filled((number, (cells + [None] * width)[:width]) for number, cells in grid)
    return from_grid(origin, table, is_header)


def _may_hold_rows(sheet: Grid, table: Grid) -> bool:
    """Whether a sheet without the table's header looks like more of its rows, and no lookup."""
    start = next((at for at, (_, cells) in enumerate(sheet) if len(names_in(cells)) > 1), 0)
    sheet = sheet[start:]  # without a title
    names = names_in(sheet[0][1])
    if len(names) < 2 and names != ["text"]:
        return False  # notes
    ours, theirs = _sentence_columns(table), _sentence_columns(sheet)
    asks = any(2 * sum(text.endswith(("?", "？")) for text in c) >= len(c) for c in theirs)
    is_as_wide = len(names) == len(names_in(table[0][1]))
    enough = 1 if is_as_wide or "text" in names or len(ours) < 2 else 2
    if asks or len(theirs) >= enough or TURN_COLUMNS.intersection(names):
        return True
    first = sheet[0][1]  # which is a row, if the table's columns have its values too
    goes_on = any(
        a == b and not is_blank(a) for _, row in table[1:] for a, b in zip(first, row, strict=False)
    )
    return is_as_wide and (goes_on or len(sheet) == 1)


def _sentence_columns(grid: Grid) -> list[list[str]]:
    """The columns that mostly hold sentences, but for one of notes."""
    columns = [
        [str(cell).strip() for cell in (below if len(grid) > 1 else [name]) if not is_blank(cell)]
        for name, *below in zip_longest(*(cells for _, cells in grid))
        if names_in([name]) not in (["note"], ["notes"])
    ]
    return [column for column in columns if 2 * sum(map(_is_sentence, column)) > len(column)]


def _is_sentence(text: str) -> bool:
    return bool(SENTENCE.fullmatch(text)) and not NAME.fullmatch(text)


def _grid(sheet: Any) -> Grid:
    """From the cells that there are: `iter_rows` would make all up to the last one with a style."""
    lines: dict[int, dict[int, Any]] = defaultdict(dict)
    for (line, column), cell in sheet._cells.items():
        if cell.value is not None:
            lines[line][column] = _shown(cell)
    for span in sheet.merged_cells.ranges:  # one customer's name beside all of their rows
        value = lines.get(span.min_row, {}).get(span.min_col)
        for line in filter(lines.__contains__, range(span.min_row, span.max_row + 1)):
            lines[line][span.min_col] = value
    return filled(
        (number, list(map(cells.get, range(1, max(cells) + 1))))
        for number, cells in sorted(lines.items())
    )


def _shown(cell: Any) -> object:
    if cell.data_type == "s":
        return unescape(cell.value)
    if cell.data_type == "e" or (cell.data_type == "n" and abs(cell.value) >= 1e15):
        return SpreadsheetError()
    if cell.data_type != "n":
        return cell.value
    plain = f"{cell.value:.15g}"
    if cell.number_format in ("General", "@"):
        return plain
    return FormattedNumber(_padded(plain, cell.number_format))


def _padded(number: str, number_format: str) -> str:
    """A whole number as a format of zeros shows it. Under any other format it stays as it is."""
    parts = re.findall(FORMAT_PART, number_format)
    places = [at for at, part in enumerate(parts) if part in ("0", "#")]
    if not (number.isdigit() and places and "".join(parts) == number_format):
        return number
    shown, digits = [part.strip('"').removeprefix("\\") for part in parts], list(number)
    for at in reversed(places):
        shown[at] = digits.pop() if digits else parts[at].strip("#")
    shown[places[0]] = "".join(digits) + shown[places[0]]
    return "".join(shown)
