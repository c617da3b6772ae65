"""The value of one cell, as text or as a key to select by. Errors never hold a cell's text."""

import math
import re
from dataclasses import dataclass
from datetime import date
from typing import Any

from llm_unlearn.errors import InputError

MOST_CHARACTERS = 2_000_000


class JsonNumber(str):
    """A number of a JSON file, as it was written: `1.50` is not `1.5`."""


@dataclass(frozen=True)
class FormattedNumber:
    """A workbook's number with a format, such as 7 shown as 007. It can be a key, but no text."""

    key: str


class SpreadsheetError:
    """A cell such as #N/A, or a number whose last digits are lost."""


def is_blank(cell: object) -> bool:
    if isinstance(cell, float):
        return math.isnan(cell)
    return cell is None or (isinstance(cell, str) and not cell.strip())


def as_key(cell: object, what: str) -> str:
    """An id, or a value to select by."""
    if isinstance(cell, FormattedNumber):
        return cell.key
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, date):
        return cell.isoformat().removesuffix("T00:00:00")
    if isinstance(cell, float) and abs(cell) < 2**53:  # pandas' whole numbers in a column with gaps
        return f"{cell:.0f}" if cell.is_integer() else str(cell)
    return as_text(cell, what).strip()


def as_text(cell: object, what: str) -> str:
    """A cell's text, with any spaces around it."""
    if is_blank(cell) and not isinstance(cell, str):
        return ""
    if isinstance(cell, bool) or not isinstance(cell, str | int):
        raise InputError(f"{what} is a {type(cell).__name__}. Store it as text.")
    if len(text := str(cell)) > MOST_CHARACTERS:
        raise InputError(f"{what} has over {MOST_CHARACTERS:,} characters. Split it.")
    if re.search("[\ud800-\udfff]", text):
        raise InputError(f"{what} holds half of a Unicode character. Export the file again.")
    return text.replace("\r\n", "\n")


def without_nulls(record: dict[str, Any]) -> dict[str, Any]:
    """A record of an Arrow table, whose nested objects are filled up with each other's keys."""

    def pruned(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: pruned(item) for name, item in value.items() if item is not None}
        return list(map(pruned, value)) if isinstance(value, list) else value

    return {name: pruned(cell) for name, cell in record.items()}
