"""A row's own tokens: those that no other row could have taught the model.

Rows of one data set share templates and phrases, which a model knows whether or not it saw the
row. Comparing rows on their own tokens alone makes a short, formulaic row comparable with a long,
unusual one.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from llm_unlearn.data.spans import SecretSpan
from llm_unlearn.data.tokens import Example

# Three tokens in a secret are part of a template, like "example.com", if this many rows have them.
COMMON_SHARE, MIN_COMMON = 0.1, 3


@dataclass(frozen=True)
class MarkedExample:
    """An example with the places of its secrets."""

    example: Example
    spans: Sequence[SecretSpan]


def ngrams(ids: Sequence[int], length: int) -> Iterator[tuple[int, ...]]:
    return zip(*(ids[start:] for start in range(length)), strict=False)


class OwnTokens:
    """Tells which tokens of an example the retain rows could not have taught."""

    def __init__(self, retain: Sequence[Example], rows: Sequence[Example]) -> None:
        """`rows` are all that it will be asked about, so that only their n-grams are counted."""
        asked = {gram for row in rows for length in (2, 3) for gram in ngrams(row.ids, length)}
        self._rows_with: Counter[tuple[int, ...]] = Counter()
        for row in retain:
            self._rows_with.update(asked & {*ngrams(row.ids, 2), *ngrams(row.ids, 3)})
        self._common = max(MIN_COMMON, COMMON_SHARE * len(retain))

    def in_span(self, example: Example, span: SecretSpan) -> list[int]:
        """The positions in a secret, less those that belong to a template."""
        ids = example.ids
        return [at for at in span.tokens if self._rows_with[ids[at - 2 : at + 1]] < self._common]

    def of_secrets(self, row: MarkedExample, taught: Sequence[MarkedExample] = ()) -> set[int]:
        """The positions of each secret's first mention, unless a `taught` row has that secret."""
        known, own = {span.secret for other in taught for span in other.spans}, set[int]()
        copied: set[int] = set()
        for span in row.spans:
            (copied if span.secret in known else own).update(self.in_span(row.example, span))
            known.add(span.secret)
        return own - copied

    def of_rows(
        self, rows: Sequence[MarkedExample], taught: Sequence[MarkedExample] = ()
    ) -> list[set[int]]:
        """For each row, the positions of its secrets and of tokens in a new pair of tokens."""
        taught_pairs = {pair for other in taught for pair in ngrams(other.example.ids, 2)}
        found = []
        for row in rows:
            own, earlier = self.of_secrets(row, taught), set()
            for at, pair in enumerate(ngrams(row.example.ids, 2), start=1):
                if not (self._rows_with[pair] or pair in taught_pairs or pair in earlier):
                    own.add(at)
                earlier.add(pair)
            found.append(own)
        return found
