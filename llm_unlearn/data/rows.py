"""Question-and-answer rows, checked so that none is misread, dropped or on both sides."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from llm_unlearn.errors import InputError, some
from llm_unlearn.runtime.files import digest


@dataclass(frozen=True)
class Row:
    """One row. `extra` holds its other columns, such as TOFU's perturbed answers."""

    id: str
    question: str = field(repr=False)
    answer: str = field(repr=False)
    has_own_id: bool = False
    extra: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    @property
    def text(self) -> tuple[str, str]:
        return self.question, self.answer


@dataclass(frozen=True)
class Request:
    """The rows to forget and the rows to keep."""

    forget: list[Row]
    retain: list[Row]

    def __post_init__(self) -> None:
        texts = {row.text for row in self.retain}
        ids = {row.id for row in self.retain if row.has_own_id}
        by_text = [row.id for row in self.forget if row.text in texts]
        by_id = [row.id for row in self.forget if row.has_own_id and row.id in ids]
        for shared, what in ((by_text, "question and answer"), (by_id, "id")):
            if shared:
                raise InputError(
                    f"Forget and retain rows overlap: forget rows {some(shared)} have the {what} "
                    "of a retain row, and would be both unlearned and kept. Remove them from the "
                    "retain rows. In TOFU, forget01, 05 and 10 go with retain99, 95 and 90."
                )

    @property
    def splits(self) -> dict[str, list[Row]]:
        return {"forget": self.forget, "retain": self.retain}


def rows_digest(rows: Iterable[Row]) -> str:
    return digest([(row.id, *row.text) for row in rows])


def sample(rows: Iterable[Row], size: int) -> list[Row]:
    """A random-looking choice by the rows' text, which adding or removing others hardly alters."""
    return sorted(rows, key=lambda row: digest(row.text))[:size]


def to_rows(records: Sequence[Mapping[str, Any]], origin: str) -> list[Row]:
    """Rows from a table's records. Errors name positions and ids, never a row's text."""
    if not records:
        raise InputError(f"{origin} has no rows. Give at least one question and answer.")
    rows = [_to_row(record, position, origin) for position, record in enumerate(records)]
    if len({row.has_own_id for row in rows}) > 1:
        lacking = some(int(row.id) for row in rows if not row.has_own_id)
        raise InputError(f"{origin}: rows {lacking} (from 0) have no id. Give all one, or none.")
    if repeated := [name for name, n in Counter(row.id for row in rows).items() if n > 1]:
        raise InputError(f"{origin} repeats the ids {some(repeated)}. Give each row its own.")
    return rows


def _to_row(record: Mapping[str, Any], position: int, origin: str) -> Row:
    place = f"{origin}, row {position} (from 0)"
    cells = {str(name).strip().lower(): value for name, value in record.items()}
    if len(cells) < len(record):
        raise InputError(f"{place} has columns that differ only in case or spaces. Rename one.")
    found = {}
    for column in ("question", "answer"):
        if column not in cells:
            raise InputError(f"{place} has no column '{column}'. Name one so, in the first line.")
        found[column] = _text(cells.pop(column), f"{place}: the {column}")
        if not found[column]:
            raise InputError(f"{place} has an empty {column}. Fill it in, or remove the row.")
    own_id = _text(cells.pop("id", None), f"{place}: the id")
    return Row(own_id or str(position), found["question"], found["answer"], bool(own_id), cells)


def _text(cell: object, what: str) -> str:
    if cell is None:
        return ""
    if isinstance(cell, bool) or not isinstance(cell, str | int):
        raise InputError(f"{what} is a {type(cell).__name__}. Store it as text.")
    if re.search("[\ud800-\udfff]", str(cell)):
        raise InputError(f"{what} holds half of a Unicode character. Export the file again.")
    return str(cell).replace("\r\n", "\n").strip()
