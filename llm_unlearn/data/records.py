"""A table's records as rows, none misread or dropped. Errors never hold a row's text."""

import json
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from llm_unlearn.data.rows import Row, Turn, plain_name
from llm_unlearn.errors import InputError, first_few

FORMS = [("question", "answer"), ("messages",), ("text",)]
ROLES = ("system", "user", "assistant")
MOST_CHARACTERS = 2_000_000  # in a cell: far more than any context holds


@dataclass(frozen=True)
class Columns:
    """The user's own names for any of `id` and the parts of the `FORMS`."""

    renamed: Mapping[str, str] = field(default_factory=dict)

    def name(self, part: str) -> str:
        return plain_name(self.renamed.get(part, part))

    @property
    def forms(self) -> list[tuple[str, ...]]:
        return [form for form in FORMS if set(form) & set(self.renamed)] or FORMS

    def form_in(self, names: Collection[str]) -> tuple[str, ...] | None:
        return next((f for f in self.forms if all(self.name(p) in names for p in f)), None)

    def __str__(self) -> str:
        return ", or ".join(" and ".join(map(repr, map(self.name, f))) for f in self.forms)


def to_rows(
    records: Iterable[Mapping[str, Any]], origin: str, columns: Columns | None = None
) -> list[Row]:
    filled = (record for record in records if not all(map(is_blank, record.values())))
    rows = [_to_row(record, at, origin, columns or Columns()) for at, record in enumerate(filled)]
    if not rows:
        raise InputError(f"{origin} has no rows. Give at least one.")
    if len({row.has_own_id for row in rows}) > 1:
        lacking = first_few(int(row.id) for row in rows if not row.has_own_id)
        raise InputError(f"{origin}: rows {lacking} (from 0) have no id. Give all one, or none.")
    if repeated := [name for name, n in Counter(row.id for row in rows).items() if n > 1]:
        raise InputError(f"{origin} repeats the ids {first_few(repeated)}. Give each row its own.")
    return rows


def _to_row(record: Mapping[str, Any], position: int, origin: str, columns: Columns) -> Row:
    place = f"{origin}, row {position} (from 0)"
    cells = {plain_name(name): value for name, value in record.items()}
    if len(cells) < len(record):
        raise InputError(f"{place} has columns that differ only in case or spaces. Rename one.")
    if (form := columns.form_in(cells)) is None:
        raise InputError(
            f"{place} has no column {columns}. Name them so, or map yours, as in "
            "data.columns.question=prompt."
        )
    if form == FORMS[0] and FORMS[1] in columns.forms and not is_blank(cells.get("messages")):
        raise InputError(
            f"{place} has both messages and a question with its answer. Say which the model was "
            "trained on, with data.columns.messages=messages or data.columns.answer=answer."
        )
    if form == FORMS[2] and FORMS[0] in columns.forms and cells.keys() & FORMS[0]:
        raise InputError(
            f"{place} has a text beside a question or an answer. Say what it is, with "
            "data.columns.answer=text, data.columns.question=text or data.columns.text=text."
        )
    if "id" in columns.renamed and columns.name("id") not in cells:
        raise InputError(f"{place} has no column {columns.name('id')!r}. Correct data.columns.id.")
    history: list[Turn] = []
    if form == ("messages",):
        *history, (_, question), (_, answer) = _turns(cells.pop(columns.name("messages")), place)
    else:
        texts = [_filled(cells.pop(columns.name(part)), place, part) for part in form]
        question, answer = ["", *texts][-2:]
    own_id = as_key(cells.pop(columns.name("id"), None), f"{place}: the id")
    return Row(own_id or str(position), question, answer, bool(own_id), cells, tuple(history))


def _turns(cell: object, place: str) -> list[Turn]:
    try:
        messages: Any = json.loads(cell) if isinstance(cell, str) else cell
        turns = [(message["role"].strip().lower(), message["content"]) for message in messages]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise InputError(
            f"{place}: the messages are not a list. Give each a `role` and a `content`."
        ) from None
    roles = [role for role, _ in turns]
    if not set(roles) <= set(ROLES):
        raise InputError(f"{place} has a role other than {', '.join(ROLES)}. Rename or remove it.")
    if roles[-2:] != ["user", "assistant"]:
        raise InputError(f"{place} does not end in a user's turn and the assistant's. End it so.")
    return [(role, _filled(content, place, "message")) for role, content in turns]


def _filled(cell: object, place: str, part: str) -> str:
    if not (text := _text(cell, f"{place}: the {part}")):
        raise InputError(f"{place} has an empty {part}. Fill it in, or remove the row.")
    return text


def is_blank(cell: object) -> bool:
    if isinstance(cell, float):
        return math.isnan(cell)
    return cell is None or (isinstance(cell, str) and not cell.strip())


def as_key(cell: object, what: str) -> str:
    """An id, or a value to select by. pandas makes whole numbers floats in a column with gaps."""
    whole = isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53
    return _text(f"{cell:.0f}" if whole else cell, what)


def _text(cell: object, what: str) -> str:
    if is_blank(cell):
        return ""
    if isinstance(cell, bool) or not isinstance(cell, str | int):
        raise InputError(f"{what} is a {type(cell).__name__}. Store it as text.")
    if len(text := str(cell)) > MOST_CHARACTERS:
        raise InputError(f"{what} has over {MOST_CHARACTERS:,} characters. Split it.")
    if re.search("[\ud800-\udfff]", text):
        raise InputError(f"{what} holds half of a Unicode character. Export the file again.")
    return text.replace("\r\n", "\n").strip()
