"""Signatures of rows: hashes by which a row is recognised again, even after a small edit."""

import unicodedata
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from llm_unlearn.data.rows import WORD, Row, folded, wholes
from llm_unlearn.runtime.files import digest

# An edited row keeps these shares of all word pairs (Jaccard), and of the distinctive ones.
MIN_OVERLAP, MIN_DISTINCTIVE = 0.6, 0.5
ENDINGS = ".?!。"


class Signature(NamedTuple):
    """What is kept of one row.

    Attributes:
        exact: A hash of its whole text.
        pairs: Hashes of its pairs of adjacent words.
        distinctive: Those of them that no retain row had. They tell the row from other people's
            rows of the same template.
    """

    exact: str
    pairs: Sequence[int] = ()
    distinctive: Sequence[int] = ()


def exact_hash(turns: Iterable[str]) -> str:
    """The same for a row that was saved again, or under another system prompt."""
    return digest([folded(text) for text in turns])


def word_pairs(*texts: str) -> set[tuple[str, str]]:
    """The pairs of adjacent words in the texts, whatever their case and punctuation."""
    plain = unicodedata.normalize("NFKC", " ".join(texts)).casefold()
    return set(pairwise(WORD.findall(plain)))


def sign(rows: Sequence[Row], retain: Iterable[Row]) -> list[Signature]:
    rows = wholes(rows)  # so that a document is known again, however it is cut
    pairs = list(map(_hashed_pairs, rows))
    unshared = set().union(*pairs)
    for row in retain:
        unshared -= _hashed_pairs(row)
    return [
        Signature(exact_hash(row.said), sorted(own), sorted(own & unshared))
        for row, own in zip(rows, pairs, strict=True)
    ]


def recognise(rows: Iterable[Row], signatures: Sequence[Signature]) -> dict[Row, set[str]]:
    """Return the rows that match any signature, each with the `exact` hashes that it matches."""
    hashes, holders = {signature.exact for signature in signatures}, defaultdict(list)
    for at, signature in enumerate(signatures):
        for pair in signature.distinctive:
            holders[pair].append(at)

    def matches(row: Row) -> set[str]:
        found, pairs = hashes.intersection(map(exact_hash, _repunctuated(row))), _hashed_pairs(row)
        for at, held in Counter(at for pair in pairs for at in holders.get(pair, ())).items():
            exact, known, distinctive = signatures[at]
            overlap = len(pairs.intersection(known)) / len(pairs.union(known))
            if overlap >= MIN_OVERLAP and held > MIN_DISTINCTIVE * len(distinctive):
                found.add(exact)
        return found

    return {row: found for row in (rows if signatures else ()) if (found := matches(row))}


def _hashed_pairs(row: Row) -> set[int]:
    return {zlib.crc32(" ".join(pair).encode()) for pair in word_pairs(*row.said)}


def _repunctuated(row: Row) -> Iterator[list[str]]:
    """The row's turns as they are, and with each other ending of its question or answer."""
    *earlier, question, answer = row.said
    yield row.said
    for ending in ["", *ENDINGS]:
        yield [*earlier, question.rstrip(ENDINGS) + ending, answer]
        yield [*earlier, question, answer.rstrip(ENDINGS) + ending]
