"""Files to records. Cells stay as they were written: `007` and `NA` survive."""

import csv
import json
import zipfile
from collections.abc import Callable, Collection, Iterable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from llm_unlearn.data.records import is_blank
from llm_unlearn.data.rows import plain_name
from llm_unlearn.errors import InputError, first_few

MOST_BYTES = 2**31
MOST_TITLE_LINES = 20

Records = list[dict[str, Any]]
Grid = list[tuple[int, list[Any]]]  # each line that is not blank, with its number
IsHeader = Callable[[Collection[str]], object]

csv.field_size_limit(2**31 - 1)
cells_of = partial(csv.reader, skipinitialspace=True)


def read_records(path: Path, is_header: IsHeader = lambda names: "id" in names) -> Records:
    """A file's records, chosen by its ending.

    Args:
        is_header: Whether a line with these `plain_name`s names the columns. A title may be above.
    """
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path.")
    if (reader := READERS.get(path.suffix.lower())) is None:
        raise InputError(f"Cannot read {path}. Save it as one of {', '.join(READERS)}.")
    _require_small(path, path.stat().st_size)
    try:
        return reader(path, is_header)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it with that encoding.") from None


def read_lines(path: Path) -> list[str]:
    """The lines of a text file that are not blank."""
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path.")
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it with that encoding.") from None
    return [line.strip() for line in lines if line.strip()]


def _require_small(path: Path, size: int) -> None:
    if size > MOST_BYTES:
        raise InputError(f"{path} holds over 2 GiB. Give a sample of the rows to keep.")


def _read_json(path: Path, _: IsHeader) -> Records:
    """An array of objects, or one object a line, as TOFU's `.json` files have."""

    def record(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            raise InputError(f"{path} repeats a key within one object. Rename one.")
        return found

    decoder = json.JSONDecoder(parse_float=str, parse_int=_whole, object_pairs_hook=record)
    text = path.read_text(encoding="utf-8-sig")
    documents = [text] if text.lstrip().startswith("[") else text.split("\n")
    records = []
    for before, document in enumerate(documents):
        try:
            value = decoder.decode(document) if document.strip() else []
        except json.JSONDecodeError as error:
            raise InputError(
                f"{path}, line {before + error.lineno}, is not JSON ({error.msg}). "
                "Write one object a line, or one array of objects."
            ) from None
        except RecursionError:
            raise InputError(f"{path} nests far deeper than any row. Flatten it.") from None
        records += value if isinstance(value, list) else [value]
    if not all(isinstance(record, dict) for record in records):
        raise InputError(f"{path} holds values that are not objects. Write one object a row.")
    return records


def _whole(digits: str) -> int | str:
    return int(digits) if len(digits) < 19 else digits


def _read_delimited(path: Path, is_header: IsHeader) -> Records:
    with path.open(encoding="utf-8-sig", newline="") as file:
        top = list(islice(filter(str.strip, file), MOST_TITLE_LINES))

        def width(delimiter: str) -> int:
            lines = (next(cells_of([line], delimiter=delimiter)) for line in top)
            return len(next((cells for cells in lines if is_header(_names(cells))), []))

        delimiter = max("\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|", key=width)
        file.seek(0)
        reader = cells_of(file, delimiter=delimiter, strict=True)
        try:
            grid = _filled((reader.line_num, cells) for cells in reader)
        except csv.Error as error:
            raise InputError(f"{path}, line {reader.line_num}: {error}. Mend its quotes.") from None
    spanning = (n for n, cells in grid if any("\n" in cell and "\t" in cell for cell in cells))
    if delimiter == "\t" and (line := next(spanning, None)):
        raise InputError(
            f"{path}: a quoted cell that ends in line {line} holds tabs and line breaks, so it may "
            "be several rows. Mend its quotes, or save the file as CSV."
        )
    return _from_grid(str(path), grid, is_header)


class FormattedNumber:
    """A cell whose value is not what the sheet shows, such as 7 shown as 007."""


class SpreadsheetError:
    """A cell such as #N/A."""


def _read_excel(path: Path, is_header: IsHeader) -> Records:
    from openpyxl import load_workbook

    try:
        with zipfile.ZipFile(path) as archive:
            _require_small(path, sum(member.file_size for member in archive.infolist()))
        grids = {s.title: _sheet(s) for s in load_workbook(path, data_only=True).worksheets}
    except InputError:
        raise
    except Exception as error:  # openpyxl's errors share no base class
        raise InputError(f"{path} is not a whole, unlocked workbook. Save it again.") from error
    found = {name: _header_at(grid, is_header) for name, grid in grids.items()}
    headers = {name: grids[name][at][1] for name, at in found.items() if at is not None}
    widths = {len(_names(header)) for header in headers.values()} - {1}
    tables = [
        name
        for name, grid in grids.items()  # rows may go on in a sheet that has no header
        if name in headers or (grid and len(_names(grid[0][1])) in widths)
    ]
    if len(tables) > 1:
        raise InputError(f"{path} has rows in the sheets {first_few(tables)}. Keep them in one.")
    return _from_grid(str(path), grids[(tables or list(grids))[0]], is_header)


def _sheet(sheet: Any) -> Grid:
    from openpyxl.utils.escape import unescape

    def shown(cell: Any) -> object:
        if cell.data_type == "s":
            return unescape(cell.value)
        if cell.data_type == "e":
            return SpreadsheetError()
        if cell.data_type != "n" or cell.value is None:
            return cell.value
        plain = cell.number_format in ("General", "@") and abs(cell.value) < 1e15
        return f"{cell.value:.15g}" if plain else FormattedNumber()

    lines = [list(map(shown, cells)) for cells in sheet.iter_rows(min_row=1, min_col=1)]
    for span in sheet.merged_cells.ranges:  # one customer's name beside all of their rows
        for line in lines[span.min_row : span.max_row]:
            line[span.min_col - 1] = lines[span.min_row - 1][span.min_col - 1]
    return _filled(enumerate(lines, start=1))


def _filled(lines: Iterable[tuple[int, list[Any]]]) -> Grid:
    return [(number, cells) for number, cells in lines if not all(map(is_blank, cells))]


def _names(cells: list[Any]) -> list[str]:
    return [plain_name(cell) for cell in cells if not is_blank(cell)]


def _header_at(grid: Grid, is_header: IsHeader) -> int | None:
    top = enumerate(grid[:MOST_TITLE_LINES])
    return next((at for at, (_, cells) in top if is_header(_names(cells))), None)


def _from_grid(origin: str, grid: Grid, is_header: IsHeader) -> Records:
    if not grid:
        return []
    if (at := _header_at(grid, is_header)) is None:  # the caller says which columns are missing
        return [dict.fromkeys(_names(grid[0][1]), "?")]
    header, lines = grid[at][1], grid[at + 1 :]
    names = _names(header)
    if len(names) > len(set(names)):
        raise InputError(f"{origin} repeats a column name in line {grid[at][0]}. Rename one.")
    if above := [n for n, cells in grid[:at] if len(_names(cells)) > max(1, len(names) / 2)]:
        raise InputError(
            f"{origin}: lines {first_few(above)} are above the column names, and could be rows. "
            "Move or remove them."
        )
    if again := [number for number, cells in lines if _names(cells) == names]:
        raise InputError(
            f"{origin}: lines {first_few(again)} repeat the column names. Remove them."
        )
    last = max(column for column, name in enumerate(header) if not is_blank(name)) + 1
    if ragged := [n for n, cells in lines if len(cells) < last or _names(cells[last:])]:
        raise InputError(
            f"{origin}: lines {first_few(ragged)} do not have the {last} cells that are named. "
            "Quote cells that contain the separator, and give every column a name."
        )
    return [
        {str(name): cell for name, cell in zip(header, cells, strict=False) if not is_blank(name)}
        for _, cells in lines
    ]


def _read_parquet(path: Path, _: IsHeader) -> Records:
    from pyarrow import ArrowException, parquet

    try:
        file = parquet.ParquetFile(path)
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        _require_small(path, sum(group.total_byte_size for group in groups))
        return file.read().to_pylist()
    except (ArrowException, OSError) as error:
        raise InputError(f"{path} is not a whole Parquet file. Export it again.") from error


READERS = {
    ".jsonl": _read_json,
    ".json": _read_json,
    ".csv": _read_delimited,
    ".tsv": _read_delimited,
    ".xlsx": _read_excel,
    ".parquet": _read_parquet,
}
