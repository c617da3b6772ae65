"""Tables on disk: records in, CSV out, with no cell that a spreadsheet would run."""

import csv
import json
import re
from pathlib import Path
from typing import Any

import pandas as pd

from llm_unlearn.errors import InputError, some
from llm_unlearn.runtime.files import atomic

# Text that starts like a formula gets a leading apostrophe, which `read_table` takes off again.
FORMULA = r"'*(?!-\d+\Z)[=+\-@\t\r]"


def read_records(path: Path) -> list[dict[str, Any]]:
    """A file's records, chosen by its ending. CSV cells stay text: `007` and `NA` survive."""
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path.")
    if (reader := READERS.get(path.suffix.lower())) is None:
        raise InputError(f"Cannot read {path}. Save it as one of {', '.join(READERS)}.")
    try:
        return reader(path)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it with that encoding.") from None


def _read_json(path: Path) -> list[dict[str, Any]]:
    """An array of objects, or one object a line, as TOFU's `.json` files have."""
    text = path.read_text(encoding="utf-8-sig")
    documents = [text] if text.lstrip().startswith("[") else text.split("\n")
    records = []
    for before, document in enumerate(documents):
        try:
            value = json.loads(document, parse_float=str) if document.strip() else []
        except json.JSONDecodeError as error:
            line = before + error.lineno
            raise InputError(f"{path}, line {line}, is not JSON ({error.msg}). Mend it.") from None
        records += value if isinstance(value, list) else [value]
    if not all(isinstance(record, dict) for record in records):
        raise InputError(f"{path} holds values that are not objects. Write one object a row.")
    return records


def _read_delimited(path: Path) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        delimiter = max(",;\t", key=next(filter(str.strip, file), "").count)
        file.seek(0)
        reader = csv.reader(file, delimiter=delimiter, strict=True)
        try:
            lines = [(reader.line_num, cells) for cells in reader if "".join(cells).strip()]
        except csv.Error as error:
            raise InputError(f"{path}, line {reader.line_num}: {error}. Mend its quotes.") from None
    if not lines:
        return []
    header = lines.pop(0)[1]
    if len(named := [name for name in header if name]) > len(set(named)):
        raise InputError(f"{path} repeats a column name in its first line. Rename one.")
    if ragged := [number for number, cells in lines if len(cells) != len(header)]:
        raise InputError(
            f"{path}: lines {some(ragged)} do not have the first line's {len(header)} cells. "
            f"Put the column names first, and quote cells that contain {delimiter!r}."
        )
    return [{n: c for n, c in zip(header, cells, strict=True) if n} for _, cells in lines]


def _read_parquet(path: Path) -> list[dict[str, Any]]:
    from pyarrow import ArrowException, parquet

    try:
        return parquet.read_table(path).to_pylist()
    except ArrowException as error:
        raise InputError(f"{path} is not a whole Parquet file. Export it again.") from error


READERS = {
    ".jsonl": _read_json,
    ".json": _read_json,
    ".csv": _read_delimited,
    ".tsv": _read_delimited,
    ".parquet": _read_parquet,
}


def to_csv(table: pd.DataFrame) -> str:
    def defuse(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and re.match(FORMULA, cell) else cell

    # With CRLF endings a cell that holds either character is quoted.
    return table.map(defuse).rename(columns=defuse).to_csv(index=False, lineterminator="\r\n")


def write_table(table: pd.DataFrame, path: Path) -> None:
    with atomic(path) as scratch:
        scratch.write_text(to_csv(table), encoding="utf-8", newline="")


def read_table(path: Path) -> pd.DataFrame:
    """A table of results. Ids and text stay text; other columns of numbers become numbers."""

    def restore(cell: object) -> object:
        return re.sub(f"^'(?={FORMULA})", "", cell) if isinstance(cell, str) else cell

    table = pd.DataFrame(read_records(path)).map(restore)
    table = table.rename(columns=lambda name: name.strip().lower())
    for name in table.columns.difference(["id", "question", "answer", "blame"]):
        cells = table[name].astype("str").mask(table[name].isna() | table[name].eq(""))
        if pd.to_numeric(cells, errors="coerce").count() == cells.count():
            table[name] = cells.astype(int if cells.str.isdigit().eq(True).all() else float)
    return table
