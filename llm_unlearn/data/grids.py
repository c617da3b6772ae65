"""The lines of a CSV file or a sheet, as records under the names in their header."""

from collections.abc import Callable, Collection, Iterable
from itertools import count
from typing import Any

from llm_unlearn.data.cells import is_blank
from llm_unlearn.data.rows import plain_name
from llm_unlearn.errors import InputError, first_few
from llm_unlearn.runtime.progress import warn_once

MOST_TITLE_LINES = 20

Records = list[dict[str, Any]]
Grid = list[tuple[int, list[Any]]]  # each line that is not blank, with its number
IsHeader = Callable[[Collection[str]], object]


def filled(lines: Iterable[tuple[int, list[Any]]]) -> Grid:
    return [(number, cells) for number, cells in lines if not all(map(is_blank, cells))]


def names_in(cells: Iterable[Any]) -> list[str]:
    return [plain_name(cell) for cell in cells if not is_blank(cell)]


def header_at(grid: Grid, is_header: IsHeader) -> int | None:
    top = enumerate(grid[:MOST_TITLE_LINES])
    return next((at for at, (_, cells) in top if is_header(names_in(cells))), None)


def from_grid(origin: str, grid: Grid, is_header: IsHeader) -> Records:
    if not grid:
        return []
    if (at := header_at(grid, is_header)) is None:  # the caller says which columns are missing
        return [dict.fromkeys(names_in(grid[0][1]), "?")]
    (_, header), *lines = _without_notes(origin, grid[at:], is_header)
    names = names_in(header)
    if len(names) > len(set(names)):
        raise InputError(f"{origin} repeats a column name in line {grid[at][0]}. Rename one.")
    if above := [n for n, cells in grid[:at] if len(names_in(cells)) > max(1, len(names) / 2)]:
        raise InputError(
            f"{origin}: lines {first_few(above)} are above the column names, and could be rows. "
            "Move or remove them."
        )
    if again := [number for number, cells in lines if names_in(cells) == names]:
        raise InputError(
            f"{origin}: lines {first_few(again)} repeat the column names. Remove them."
        )
    last = named_width(header)
    if ragged := [n for n, cells in lines if len(cells) < last or names_in(cells[last:])]:
        raise InputError(
            f"{origin}: lines {first_few(ragged)} do not have the {last} cells that are named. "
            "Quote cells that contain the separator, and give every column a name."
        )
    return [
        {str(name): cell for name, cell in zip(header, cells, strict=False) if not is_blank(name)}
        for _, cells in lines
    ]


def named_width(header: list[Any]) -> int:
    return max(column for column, name in enumerate(header) if not is_blank(name)) + 1


def warn_of_notes(origin: str, table: Grid, width: int) -> None:
    if notes := [number for number, cells in table if names_in(cells[width:])]:
        warn_once(f"{origin}: the notes beside lines {first_few(notes)} are not read.")


def _without_notes(origin: str, table: Grid, is_header: IsHeader) -> Grid:
    """The table up to an empty column, unless what stands beyond it is more of its columns."""
    header = table[0][1]
    used = {at for _, cells in table for at, cell in enumerate(cells) if not is_blank(cell)}
    end = next(at for at in count(min(used)) if at not in used)
    beyond = [cells for _, cells in table if names_in(cells[end:])]
    names = names_in(header)
    is_full = names_in(header[end:]) and 2 * len(beyond) > len(table) + 1
    is_column = is_full or (
        len(set(names)) == len(used) and all(names_in(cells[:end]) for cells in beyond)
    )
    is_uneven = len({len(cells) for _, cells in table}) > 1  # as a stray separator would leave it
    if is_column or is_uneven or not is_header(names_in(header[:end])):
        return table
    warn_of_notes(origin, table, end)
    return filled((number, cells[:end]) for number, cells in table)
