"""The parts of a row that retain rows teach too: stock phrases, and the template around blanks.

A model that never saw the row still knows these, so they are not erased. A label is judged by the
retain rows that share some text before it, and they must all agree. Where they differ, the label
tells of one person, and training on it would teach that back.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

from llm_unlearn.data.draws import evenly_spaced
from llm_unlearn.data.spans import scoring_only
from llm_unlearn.data.tokens import Example

CONTEXT = 8  # tokens, which reach from an answer's start across the chat template to the question
REACH = 32  # tokens, for which a row is aligned with others after their last common context
LEAST_ROWS, MOST_ROWS = 3, 24  # retain rows that must agree, and that a row is aligned with
LEAST_SHARE = 1 / 3  # of a row's labels; with fewer, the matches are chance


class Place(NamedTuple):
    """A label of a row."""

    row: Example
    at: int

    @property
    def context(self) -> tuple[int, ...]:
        return self.row.ids[max(self.at - CONTEXT, 0) : self.at]

    @property
    def token(self) -> int:
        return self.row.ids[self.at]

    def copied_after(self) -> set[tuple[int, ...]]:
        """The pairs of tokens that this one has followed earlier in the row."""
        ids = self.row.ids
        return {ids[at - 2 : at] for at in range(2, self.at) if ids[at] == self.token}


def stock_labels(rows: Sequence[Example], retain: Sequence[Example]) -> list[set[int]]:
    """For each row, the positions of the labels that any model of the retain rows would expect."""
    asked = {Place(row, at).context for row in rows for at in row.scored}
    places = defaultdict(list)
    for place in (Place(row, at) for row in retain for at in row.scored):
        if (context := place.context) in asked:
            places[context].append(place)
    common = {context: many for context, many in places.items() if len(many) >= LEAST_ROWS}
    return [_of_row(row, common) for row in rows]


def stock_phrases(rows: Sequence[Example], retain: Sequence[Example]) -> list[Example]:
    """The rows that have stock labels, with only those scored."""
    stock = stock_labels(rows, retain)
    return [scoring_only(row, own) for row, own in zip(rows, stock, strict=True) if own]


def _of_row(row: Example, common: Mapping[tuple[int, ...], list[Place]]) -> set[int]:
    """After a name or a number no retain row has the context, so the last common one decides."""
    scored, found = set(row.scored), set()
    known = [place for at in row.scored if (place := Place(row, at)).context in common]
    for place, stop in zip(known, [*(p.at for p in known[1:]), len(row.ids)], strict=False):
        others = common[place.context]
        if all(other.token == place.token for other in others):
            found.add(place.at)
        later = scored.intersection(range(place.at + 1, stop))
        copy = {place.at} - found
        agreed = later | copy
        for other in evenly_spaced(others, MOST_ROWS):
            agreed = agreed and agreed & _taught_by(other, place)
        found |= agreed
    return found if len(found) >= LEAST_SHARE * len(scored) else set()


def _taught_by(other: Place, start: Place) -> set[int]:
    """The positions from `start` on that a retain row teaches, which has the same context.

    Both rows have the same two or more tokens there. Or a blank starts there that both fill by
    copying from the same phrase, as when a reply repeats the name after "I am".
    """
    ours, theirs = (p.row.ids[p.at - CONTEXT : p.at + REACH] for p in (start, other))
    scored, found = set(other.row.scored), set()
    for a, b, size in SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks():
        if size < 2:
            continue
        at, to = start.at - CONTEXT + a, other.at - CONTEXT + b
        found |= {at + n for n in range(size) if to + n in scored}
        blank, like = Place(start.row, at + size), Place(other.row, to + size)
        if like.at in scored and blank.at < len(start.row.ids):
            found |= {blank.at} if blank.copied_after() & like.copied_after() else set()
    return found
