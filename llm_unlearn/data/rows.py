"""A row: a question and its answer, perhaps after earlier turns, or a plain document."""

import json
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from llm_unlearn.errors import InputError
from llm_unlearn.runtime.files import digest

Turn = tuple[str, str]  # role, content

TYPOGRAPHY = str.maketrans("‘’“”‐–—", "''\"\"---")

# Scripts without spaces, in which each character counts as a word.
UNSPACED = "\u0e00-\u0eff\u2e80-\u9fff"
WORD = re.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]+")


@dataclass(frozen=True)
class Row:
    """One row. A document has no question, and its text as the answer.

    Attributes:
        extra: Its other columns, such as TOFU's perturbed answers.
        history: The turns before the question.
    """

    id: str
    question: str = field(repr=False)
    answer: str = field(repr=False)
    has_own_id: bool = False
    extra: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    history: tuple[Turn, ...] = field(default=(), repr=False)

    @property
    def text(self) -> tuple[Any, ...]:
        return self.question, self.answer, *self.history

    @property
    def said(self) -> list[str]:
        """Every turn but the system's."""
        earlier = (content for role, content in self.history if role != "system")
        return [*earlier, self.question, self.answer]

    @property
    def turns(self) -> list[str]:
        """Every turn, also the system's."""
        return [*(content for _, content in self.history), self.question, self.answer]

    def answered(self, answer: str) -> "Row":
        return replace(self, answer=answer)

    def texts(self, column: str) -> list[str]:
        """The one or more texts in another column."""
        cell = self.extra.get(plain_name(column))
        if isinstance(cell, str) and re.fullmatch(r"""\s*\[\s*["'].*]\s*""", cell, re.S):
            try:
                cell = json.loads(cell)
            except (ValueError, RecursionError):
                raise InputError(
                    f"Row {self.id!r} has a list in the column {column} that is not JSON. "
                    'Write it as ["one", "two"].'
                ) from None
        texts = [cell] if isinstance(cell, str) else cell
        if not (isinstance(texts, list) and texts and all(isinstance(t, str) and t for t in texts)):
            raise InputError(
                f"Row {self.id!r} lacks text in the column {column}. Give every row some there."
            )
        return texts


def plain_name(column: object) -> str:
    """A column's name, whatever its case and spacing."""
    return "_".join(str(column).lower().split())


def folded(text: str) -> str:
    """Without what saving a text again may change: case, spaces, quotes and invisible marks."""
    letters = unicodedata.normalize("NFKC", text).casefold().translate(TYPOGRAPHY)
    return "".join(c for c in letters if not (c.isspace() or unicodedata.category(c) == "Cf"))


def rows_digest(rows: Iterable[Row]) -> str:
    return digest([(row.id, *row.text) for row in rows])


def sample(rows: Iterable[Row], size: int) -> list[Row]:
    """A random-looking choice by the rows' text, which adding or removing others hardly alters."""
    return sorted(rows, key=lambda row: digest(row.text))[:size]


def sample_apart(rows: Iterable[Row], size: int, purpose: str, avoid: Iterable[Row]) -> list[Row]:
    """Like `sample`, but independent for each `purpose`, and taking the rows in `avoid` last."""
    avoided = set(avoid)
    return sorted(rows, key=lambda row: (row in avoided, digest([purpose, row.text])))[:size]
