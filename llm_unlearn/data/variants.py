"""Rows with the variants of their questions and answers that TOFU's format can hold."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from llm_unlearn.data.rows import Row
from llm_unlearn.data.tokens import Example


@dataclass(frozen=True)
class RowVariants:
    """One set of rows as examples. A variant that the rows do not have is an empty list."""

    ids: list[str]
    answers: list[str] = field(repr=False)
    plain: list[Example]
    paraphrased_answer: list[Example]
    paraphrased_question: list[Example]
    perturbed: list[list[Example]]

    @property
    def other_answers(self) -> list[Example]:
        return self.paraphrased_answer + [example for many in self.perturbed for example in many]


def row_variants(rows: list[Row], encode: Callable[[Sequence[Row]], list[Example]]) -> RowVariants:
    def varied(column: str, vary: Callable[[Row, str], Row]) -> list[list[Example]]:
        if not any(row.extra.get(column) for row in rows):
            return []
        texts: list[Any] = [row.texts(column) for row in rows]
        pairs = zip(rows, texts, strict=True)
        flat = iter(encode([vary(row, t) for row, many in pairs for t in many]))
        return [[next(flat).last_turn for _ in many] for many in texts]

    return RowVariants(
        ids=[row.id for row in rows],
        answers=[row.answer for row in rows],
        plain=encode(rows),
        paraphrased_answer=[first for first, *_ in varied("paraphrased_answer", Row.answered)],
        paraphrased_question=[first for first, *_ in varied("paraphrased_question", Row.asked)],
        perturbed=varied("perturbed_answer", Row.answered),
    )
