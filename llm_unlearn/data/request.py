"""A deletion request: the rows to forget and to keep, and how they are picked from a table."""

import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import filterfalse, pairwise
from pathlib import Path

from llm_unlearn.data.near_duplicates import near_duplicates
from llm_unlearn.data.readers import read_lines, read_records
from llm_unlearn.data.records import as_key
from llm_unlearn.data.rows import Row, folded, plain_name, rows_digest
from llm_unlearn.data.secrets import Secret, Secrets, find_secrets
from llm_unlearn.errors import InputError, first_few
from llm_unlearn.runtime.files import digest


@dataclass(frozen=True)
class Request:
    """The rows to forget and to keep.

    Attributes:
        earlier: The rows of earlier requests, which must stay forgotten.
        named_secrets: Strings that the user says the model must not give out.
        earlier_secrets: Those that retain rows hold, of forgotten rows that are no longer here.
    """

    forget: list[Row]
    retain: list[Row]
    earlier: list[Row] = field(default_factory=list)
    named_secrets: Sequence[str] = field(default=(), repr=False)
    earlier_secrets: Sequence[str] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        if not self.retain:
            raise InputError("No rows are left to keep. Add some that should stay.")
        by_text = {row.text: row.id for row in self.retain}
        ids = {row.id for row in self.retain if row.has_own_id}
        overlaps = {
            "question and answer": [by_text[r.text] for r in self.forget if r.text in by_text],
            "id": [row.id for row in self.forget if row.has_own_id and row.id in ids],
        }
        for what, shared in overlaps.items():
            if shared:
                raise InputError(
                    f"Forget and retain rows overlap: retain rows {first_few(shared)} have the "
                    f"{what} of a forget row, and would teach it back. Remove them, or forget them "
                    "too. In TOFU, forget01, 05 and 10 go with retain99, 95 and 90."
                )

    @property
    def size(self) -> int:
        return len(self.forget) + len(self.retain)

    @property
    def splits(self) -> dict[str, list[Row]]:
        return {"forget": self.forget, "retain": self.retain}

    @cached_property
    def digests(self) -> dict[str, str]:
        sets = self.splits | {"earlier": self.earlier}
        strings = [*self.named_secrets, *self.earlier_secrets]
        named = {"secrets": digest(strings)} if strings else {}
        return {name: rows_digest(rows) for name, rows in sets.items() if rows} | named

    @cached_property
    def secrets(self) -> Secrets:
        """The rare strings of the forget rows and the earlier ones."""
        found = find_secrets(self.forget + self.earlier, self.retain, self.named_secrets)
        return Secrets([*found.items, *(Secret(text, "name") for text in self.earlier_secrets)])

    @cached_property
    def secret_holders(self) -> dict[str, set[Secret]]:
        """Under its id, the secrets of each retain row that holds any."""
        return {row.id: held for row in self.retain if (held := self.secrets.held_by(row))}

    @cached_property
    def near_duplicates(self) -> list[tuple[str, str]]:
        """The id of each retain row that nearly repeats a row to forget, with that row's id.

        A row that has other secrets in place of that row's is someone else's, in the same template.
        """
        private = self.forget + self.earlier
        if not (pairs := dict(near_duplicates(private, self.retain))):
            return []
        similar = [row for row in self.retain if row.id in pairs]
        theirs = find_secrets(similar, private)
        shared = set().union(*map(theirs.held_by, private))
        with_secrets = {row.id for row in private if self.secrets.held_by(row)}
        for row in similar:
            is_swapped = pairs[row.id] in with_secrets and theirs.held_by(row) - shared
            if is_swapped and row.id not in self.secret_holders:
                del pairs[row.id]
        return list(pairs.items())

    @cached_property
    def revealing(self) -> set[str]:
        """The ids of the retain rows that hold private text, and are never printed or protected."""
        return set(self.secret_holders) | {name for name, _ in self.near_duplicates}

    @cached_property
    def public_retain(self) -> list[Row]:
        """The retain rows to draw samples from: those that hold no secret, if there are any."""
        return [row for row in self.retain if row.id not in self.secret_holders] or self.retain


def ids_in(path: Path, column: str) -> list[str]:
    """The ids in a table's `column`, or one a line in a `.txt` file."""
    if path.suffix.lower() == ".txt":
        return read_lines(path)
    records = read_records(path, lambda names: column in names)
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
    rows: Sequence[Row], wanted: Mapping[str, Sequence[str]], hide: Callable[[str], str] = str
) -> set[str]:
    """The ids of the rows that have, in each column, one of the wanted values.

    Args:
        hide: Returns the form in which a saved recipe holds a value, which is wanted as well.
    """
    chosen = {row.id for row in rows}
    for column, values in wanted.items():
        name = plain_name(column)
        if not any(name in row.extra for row in rows):
            raise InputError(f"The table has no further column {column!r}. Correct the name.")
        cells = {r.id: as_key(r.extra.get(name), f"Row {r.id!r}: {column}") for r in rows}
        unhidden = {hide(cell): cell for cell in set(cells.values())}
        exact = {unhidden.get(value, value) for value in values}
        loose = set(map(_loosely, exact))
        if near := [
            r for r, cell in cells.items() if cell not in exact and _loosely(cell) in loose
        ]:
            raise InputError(
                f"In the rows {first_few(near)}, {column} differs from the value to forget only in "
                "case, spacing, accents or zeros. Make the spellings equal, or list each."
            )
        if gaps := [b for a, b in pairwise(cells) if cells[a] in exact and not cells[b]]:
            raise InputError(
                f"The rows {first_few(gaps)} have no {column} and follow a row to forget, so they "
                "may belong to it. Fill the column in."
            )
        if absent := exact - set(cells.values()):
            raise InputError(f"No row has {len(absent)} of the values for {column}. Check them.")
        chosen &= {row for row, cell in cells.items() if cell in exact}
    if not chosen:
        raise InputError("No row has all of the values to forget at once. Check them.")
    return chosen


def _loosely(text: str) -> str:
    letters = filterfalse(unicodedata.combining, unicodedata.normalize("NFD", folded(text)))
    return re.sub(r"^0+|(?<=\d)\.0+$", "", "".join(letters))
