"""Rows with the variants of their questions and answers that TOFU's format can hold."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from llm_unlearn.data.rows import Row
from llm_unlearn.data.tokens import Example
from llm_unlearn.errors import InputError, some


@dataclass(frozen=True)
class Questions:
    """One set of rows as examples. A variant that the rows do not have is an empty list."""

    ids: list[str]
    answers: list[str] = field(repr=False)
    plain: list[Example]
    paraphrased_answer: list[Example]
    paraphrased_question: list[Example]
    perturbed: list[list[Example]]


def questions(rows: list[Row], encode: Callable[[Sequence[Row]], list[Example]]) -> Questions:
    def varied(column: str, part: str) -> list[list[Example]]:
        cells = [row.extra.get(column) for row in rows]
        if not any(cells):
            return []
        texts: list[Any] = [[cell] if isinstance(cell, str) else cell for cell in cells]
        if bad := [r.id for r, t in zip(rows, texts, strict=True) if not _is_texts(t)]:
            raise InputError(f"The rows {some(bad)} lack text in {column}. Give all some, or none.")
        pairs = zip(rows, texts, strict=True)
        flat = iter(encode([replace(row, **{part: t}) for row, many in pairs for t in many]))
        return [[next(flat) for _ in many] for many in texts]

    return Questions(
        ids=[row.id for row in rows],
        answers=[row.answer for row in rows],
        plain=encode(rows),
        paraphrased_answer=[first for first, *_ in varied("paraphrased_answer", "answer")],
        paraphrased_question=[first for first, *_ in varied("paraphrased_question", "question")],
        perturbed=varied("perturbed_answer", "answer"),
    )


def _is_texts(cell: object) -> bool:
    return isinstance(cell, list) and bool(cell) and all(isinstance(t, str) and t for t in cell)
