"""A deletion request: the rows to forget and to keep."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from llm_unlearn.data.near_duplicates import near_duplicates
from llm_unlearn.data.rows import WORD, Row, rows_digest
from llm_unlearn.data.secrets import Secret, Secrets, find_secrets
from llm_unlearn.errors import InputError, first_few
from llm_unlearn.runtime.files import digest

COMMONPLACE_WORDS = 30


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


def commonplace(rows: Sequence[Row], among: Sequence[Row], others: Sequence[Row]) -> set[Row]:
    """Those of `rows` that anyone might say, such as "Thanks!": short, and with no secret.

    Args:
        among, others: The set that they are from, and the rows that its secrets are rare in.
    """
    short = [r for r in rows if len(WORD.findall(" ".join(r.said))) <= COMMONPLACE_WORDS]
    distinct = {row.text: row for row in among}
    secrets = find_secrets([*distinct.values()], others if short else [])
    return {row for row in short if all(s.may_be_public for s in secrets.held_by(row))}
