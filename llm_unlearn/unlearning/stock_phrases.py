"""The parts of a row that retain rows teach too: stock phrases, and the template around blanks.

A model that never saw the row still knows these, so they are not erased. A label is judged by the
retain rows that share some text before it, and they must all agree. Where they differ, the label
tells of one person, and training on it would teach that back.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher
from functools import cached_property
from typing import NamedTuple

from llm_unlearn.data.draws import evenly_spaced
from llm_unlearn.data.spans import scoring_only
from llm_unlearn.data.tokens import Example

CONTEXT = 8  # tokens, which reach from an answer's start across the chat template to the question
REACH = 32  # tokens, for which a row is aligned with others after their last common context
FILLING = 6  # tokens, by which the people who fill a blank are told apart
LEAST_ROWS, MOST_ROWS = 3, 24  # retain rows that must agree, and that a row is aligned with
LEAST_SHARE = 1 / 3  # of a row's labels; with fewer, the matches are chance

Tokens = tuple[int, ...]


def stock_labels(rows: Sequence[Example], retain: Sequence[Example]) -> list[set[int]]:
    """For each row, the positions of the labels that any model of the retain rows would expect."""
    texts = list(map(_Text, rows))
    asked, places = {text.context(at) for text in texts for at in text.scored}, defaultdict(list)
    for text in map(_Text, retain):
        for at in text.scored:
            if (context := text.context(at)) in asked:
                places[context].append((text, at))
    common = {
        context: _Sequel.of(many)
        for context, many in places.items()
        if len({text for text, _ in many}) >= LEAST_ROWS
    }
    return [_stock_in(text, common) for text in texts]


def stock_phrases(rows: Sequence[Example], retain: Sequence[Example]) -> list[Example]:
    """The rows that have stock labels, with only those scored."""
    stock = stock_labels(rows, retain)
    return [scoring_only(row, own) for row, own in zip(rows, stock, strict=True) if own]


class _Text:
    """A row's tokens, and the positions of its labels."""

    def __init__(self, row: Example) -> None:
        self.ids, self.scored = row.ids, set(row.scored)

    def context(self, at: int) -> Tokens:
        return self.ids[max(at - CONTEXT, 0) : at]

    def sources(self, at: int) -> set[Tokens]:
        """The earlier pairs of tokens, such as "I am", after which this label can be copied."""
        pairs = self._pairs_before[self.ids[at]] if at in self.scored else {}
        return {pair for pair, first in pairs.items() if first < at}

    @cached_property
    def _pairs_before(self) -> dict[int, dict[Tokens, int]]:
        """For each token, the pairs that no other token follows. A list's items have none."""
        places, found = defaultdict(list), defaultdict[int, dict[Tokens, int]](dict)
        for at in range(2, len(self.ids)):
            places[self.ids[at - 2 : at]].append(at)
        for pair, many in places.items():
            if len({self.ids[at] for at in many}) == 1:
                found[self.ids[many[0]]][pair] = many[0]
        return found


class _Sequel(NamedTuple):
    """How the retain rows go on after one context.

    Attributes:
        labels: Those that come next.
        places: Some of the rows and positions there, which all go on differently.
    """

    labels: set[int]
    places: Sequence[tuple[_Text, int]]

    @classmethod
    def of(cls, places: Sequence[tuple[_Text, int]]) -> _Sequel:
        fillings = {text.ids[at : at + FILLING]: (text, at) for text, at in places}
        distinct = [fillings[filling] for filling in sorted(fillings)]
        return cls({filling[0] for filling in fillings}, evenly_spaced(distinct, MOST_ROWS))


def _stock_in(text: _Text, common: Mapping[Tokens, _Sequel]) -> set[int]:
    """After a name or a number no retain row has the context, so the last common one decides."""
    known, found = sorted(at for at in text.scored if text.context(at) in common), set()
    for at, stop in zip(known, [*known[1:], len(text.ids)], strict=False):
        sequel, undecided = common[text.context(at)], text.scored.intersection(range(at, stop))
        if sequel.labels == {text.ids[at]}:
            found.add(at)
        if undecided - found and len(sequel.places) >= LEAST_ROWS:
            found |= undecided & _template(text, at, sequel.places)
    return found if len(found) >= LEAST_SHARE * len(text.scored) else set()


def _template(text: _Text, start: int, others: Sequence[tuple[_Text, int]]) -> set[int]:
    """The positions near `start` that all of the other rows teach, which have the same context."""
    alignments = [(other, _aligned(text, start, other, at)) for other, at in others]
    shared = set.intersection(*(set(places) for _, places in alignments))

    def is_same(at: int, other: _Text, places: Mapping[int, int]) -> bool:
        """No word such as "not" may come between, and a lone token after a blank is chance."""
        if at not in shared or places[at] not in other.scored:
            return False
        if at - 1 in shared:
            return places[at - 1] == places[at] - 1
        return places.get(at + 1) == places[at] + 1

    def is_copy(at: int, other: _Text, places: Mapping[int, int]) -> bool:
        """Both rows start a blank by copying from the same phrase."""
        return at - 1 in shared and bool(text.sources(at) & other.sources(places[at - 1] + 1))

    return {
        at
        for at in shared | {at + 1 for at in shared}
        if any(all(test(at, *pair) for pair in alignments) for test in (is_same, is_copy))
    }


def _aligned(text: _Text, start: int, other: _Text, other_start: int) -> dict[int, int]:
    """For positions from the one before `start` on, where the other row has the same token."""
    ours, theirs = text.ids[start : start + REACH], other.ids[other_start : other_start + REACH]
    blocks = SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks()
    pairs = [(-1, -1), *((a + n, b + n) for a, b, size in blocks for n in range(size))]
    return {start + a: other_start + b for a, b in pairs}
