"""Stand-ins: forget rows whose secrets are swapped for random strings of the same shape."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from random import Random
from typing import Any

from llm_unlearn.auditing.own_tokens import MarkedExample, OwnTokens
from llm_unlearn.data.spans import SecretSpan


class StandIns:
    """Swaps tokens one for one, so that a stand-in's positions are those of its row."""

    def __init__(self, tokenizer: Any, own_tokens: OwnTokens) -> None:
        self._own_tokens = own_tokens
        ordinary = sorted(set(range(len(tokenizer))) - set(tokenizer.added_tokens_decoder))
        # After another token, so that a leading space is kept.
        anchor = tokenizer.encode("a", add_special_tokens=False)
        texts = tokenizer.batch_decode([[*anchor, token] for token in ordinary])
        self._shapes = dict(zip(ordinary, map(_shape, texts), strict=True))
        self._tokens = defaultdict(list)
        for token, shape in self._shapes.items():
            self._tokens[shape].append(token)

    def swap(
        self, row: MarkedExample, seed: int, spans: Collection[SecretSpan] | None = None
    ) -> MarkedExample:
        """Swap the row's secrets, or only `spans`. One seed swaps a secret alike in every row."""
        original = row.example.ids
        ids = list(original)
        for span in row.spans if spans is None else spans:
            for at in self._own_tokens.in_span(row.example, span):
                choices = self._tokens[self._shapes.get(original[at], "")] or [original[at]]
                place = at - span.tokens.start
                ids[at] = Random(f"{seed} {original[at]} {place}").choice(choices)
        return replace(row, example=replace(row.example, ids=tuple(ids)))

    def swap_all(self, rows: Sequence[MarkedExample], copies: int) -> list[MarkedExample]:
        return [self.swap(row, seed) for seed in range(copies) for row in rows if row.spans]


def _shape(text: str) -> str:
    """The text with each digit as 0, each capital as A and each other letter as a."""

    def kind(character: str) -> str:
        if character.isdigit():
            return "0"
        return character if not character.isalpha() else "A" if character.isupper() else "a"

    return "".join(map(kind, text))
