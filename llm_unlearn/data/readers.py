"""Files to records. Cells stay as they were written: `007` and `NA` survive."""

import csv
import io
import json
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

lazy from openpyxl import load_workbook
lazy from pyarrow import ArrowException, parquet

from llm_unlearn.data.cells import JsonNumber, without_nulls
from llm_unlearn.data.grids import MOST_TITLE_LINES, IsHeader, Records, filled, from_grid, names_in
from llm_unlearn.data.rows import parsed
from llm_unlearn.data.workbooks import read_workbook
from llm_unlearn.errors import InputError, first_few

MOST_BYTES = 2**31

csv.field_size_limit(2**31 - 1)
cells_of = partial(csv.reader, skipinitialspace=True)


@dataclass(frozen=True)
class File:
    """A file that is to be read.

    Attributes:
        is_header: Whether a line with these `plain_name`s names the columns. A title may be above.
        encoding: That of a file which is not Unicode.
    """

    path: Path
    is_header: IsHeader = bool
    encoding: str | None = None

    def __post_init__(self) -> None:
        if not self.path.is_file():
            raise InputError(f"There is no file {self.path}. Check the path.")
        _require_small(self.path, self.path.stat().st_size)

    def text(self) -> str:
        """Unicode comes first, so that one recipe's files need not all have the same encoding."""
        content = self.path.read_bytes()
        for encoding in filter(None, [json.detect_encoding(content), self.encoding]):
            with suppress(UnicodeDecodeError):
                return content.decode(encoding)
        raise InputError(
            f"{self.path} is not {self.encoding or 'UTF-8'} text. Name its encoding, as in "
            "data.encoding=windows-1252, or save it as UTF-8."
        )


def read_records(path: Path, is_header: IsHeader, encoding: str | None = None) -> Records:
    """A file's records, read as its ending says."""
    file = File(path, is_header, encoding)
    if (reader := READERS.get(path.suffix.lower())) is None:
        raise InputError(f"Cannot read {path}. Save it as one of {', '.join(READERS)}.")
    return reader(file)


def read_lines(path: Path, encoding: str | None = None) -> list[str]:
    """The lines of a text file that are not blank."""
    lines = File(path, encoding=encoding).text().splitlines()
    return [line.strip() for line in lines if line.strip()]


def _require_small(path: Path, size: int) -> None:
    if size > MOST_BYTES:
        raise InputError(f"{path} holds over 2 GiB. Give a sample of the rows to keep.")


def _read_json(file: File) -> Records:
    """One object a line, as TOFU's `.json` files have, or one array, perhaps in an object."""
    path, text = file.path, file.text()

    def record(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            raise InputError(f"{path} repeats a key within one object. Rename one.")
        return found

    decoder = json.JSONDecoder(parse_float=JsonNumber, parse_int=_whole, object_pairs_hook=record)
    documents = text.split("\n")
    first = next(filter(None, map(str.strip, documents)), "")
    if not isinstance(parsed(first), dict):
        documents = [text]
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
    return _unwrapped(records[0], file) if len(records) == 1 else records


def _unwrapped(only: dict[str, Any], file: File) -> Records:
    """The rows in an object such as {"version": 1, "data": [...]}, unless it is a row itself."""
    lists = [
        name
        for name, value in only.items()
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value)
    ]
    # Within a row, objects with a `text` are its segments or passages, and no documents.
    ignored = {"text"} if file.is_header(names_in(only)) else set()
    tables = [name for name in lists if file.is_header(set(names_in(only[name][0])) - ignored)]
    if len(tables) > 1:
        raise InputError(f"{file.path} has rows under {first_few(tables)}. Keep one list a file.")
    return only[tables[0]] if tables else [only]


def _whole(digits: str) -> int | str:
    return int(digits) if len(digits) < 19 else JsonNumber(digits)


def _read_delimited(file: File) -> Records:
    path, is_header = file.path, file.is_header
    with io.StringIO(file.text(), newline="") as text:
        top = list(islice(filter(str.strip, text), MOST_TITLE_LINES))

        def width(delimiter: str) -> int:
            lines = (next(cells_of([line], delimiter=delimiter)) for line in top)
            return len(next((cells for cells in lines if is_header(names_in(cells))), []))

        delimiter = max("\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|", key=width)
        text.seek(0)
        reader = cells_of(text, delimiter=delimiter, strict=True)
        try:
            grid = filled((reader.line_num, cells) for cells in reader)
        except csv.Error as error:
            raise InputError(f"{path}, line {reader.line_num}: {error}. Mend its quotes.") from None
    spanning = (n for n, cells in grid if any("\n" in cell and "\t" in cell for cell in cells))
    if delimiter == "\t" and (line := next(spanning, None)):
        raise InputError(
            f"{path}: a quoted cell that ends in line {line} holds tabs and line breaks, so it may "
            "be several rows. Mend its quotes, or save the file as CSV."
        )
    return from_grid(str(path), grid, is_header)


def _read_excel(file: File) -> Records:
    try:
        with zipfile.ZipFile(file.path) as archive:
            _require_small(file.path, sum(member.file_size for member in archive.infolist()))
        book = load_workbook(file.path, data_only=True)
    except InputError:
        raise
    except Exception as error:  # openpyxl's errors share no base class
        message = f"{file.path} is not a whole, unlocked workbook. Save it again."
        raise InputError(message) from error
    return read_workbook(book, str(file.path), file.is_header)


def _read_parquet(file: File) -> Records:
    path = file.path
    try:
        table = parquet.ParquetFile(path)
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        _require_small(path, sum(group.total_byte_size for group in groups))
        return list(map(without_nulls, table.read().to_pylist()))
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
