"""Tables of results, as CSV with no cell that a spreadsheet would run."""

import re
from pathlib import Path

import pandas as pd

from llm_unlearn.data.readers import read_records
from llm_unlearn.runtime.files import atomic

# Text that starts like a formula gets a leading apostrophe, which `read_table` takes off again.
FORMULA = r"'*(?!-\d+\Z)[=+\-@\t\r]"

# Each table that this package writes has one of these columns.
KEYS = {"id", "step", "score"}


def write_table(table: pd.DataFrame, path: Path) -> None:
    def defuse(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and re.match(FORMULA, cell) else cell

    with atomic(path) as scratch:  # with CRLF endings a cell that holds either character is quoted
        table.map(defuse).rename(columns=defuse).to_csv(scratch, index=False, lineterminator="\r\n")


def read_table(path: Path) -> pd.DataFrame:
    """Ids and text stay text; other columns of numbers become numbers."""

    def restore(cell: object) -> object:
        return re.sub(f"^'(?={FORMULA})", "", cell) if isinstance(cell, str) else cell

    table = pd.DataFrame(read_records(path, KEYS.intersection)).map(restore)
    table = table.rename(columns=lambda name: name.strip().lower())
    for name in table.columns.difference(["id", "question", "answer", "blame"]):
        cells = table[name].astype("str").mask(table[name].isna() | table[name].eq(""))
        if pd.to_numeric(cells, errors="coerce").count() == cells.count():
            table[name] = cells.astype(int if cells.str.isdigit().eq(True).all() else float)
    return table
