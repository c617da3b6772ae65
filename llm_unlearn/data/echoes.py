"""Retain rows that repeat a forget row, or nearly, and so would teach it back."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from scipy import sparse

from llm_unlearn.data.rows import Row

ALIKE = 0.7  # the weighted share of a forget row's word pairs that an echo holds
LONG_ANSWER = 8  # word pairs from which an answer counts without its question
CHUNK = 2048  # retain rows compared at a time

# Scripts without spaces count each character as a word.
WORD = re.compile(r"[\u0e00-\u0eff\u2e80-\u9fff]|[^\W\u0e00-\u0eff\u2e80-\u9fff]+")

Pairs = set[tuple[str, str]]


def echoes(forget: Sequence[Row], retain: Sequence[Row]) -> list[tuple[str, str]]:
    """The id of each such retain row, with that of the forget row most like it.

    A word pair weighs 1/√n if n retain rows have it, so that a shared template is no echo.
    """
    sought = [(row.id, _pairs(*row.said)) for row in forget]
    sought += [(r.id, pairs) for r in forget if len(pairs := _pairs(r.answer)) >= LONG_ANSWER]
    known = {pair: at for at, pair in enumerate({p for _, pairs in sought for p in pairs})}

    def matrix(sets: list[list[int]]) -> sparse.csr_array:
        columns = np.array([at for places in sets for at in places], dtype=np.int64)
        starts = np.cumsum([0, *map(len, sets)])
        return sparse.csr_array((np.ones(len(columns)), columns, starts), (len(sets), len(known)))

    held = matrix([[known[p] for p in _pairs(*row.said) if p in known] for row in retain])
    weighed = matrix([[known[p] for p in pairs] for _, pairs in sought])
    weighed = weighed * np.maximum(held.sum(axis=0), 1) ** -0.5
    shares = (weighed / np.maximum(weighed.sum(axis=1), 1e-9)[:, None]).T.tocsr()
    found = []
    for start in range(0, len(retain), CHUNK):
        alike = (held[start : start + CHUNK] @ shares).toarray()
        rows = np.flatnonzero(alike.max(axis=1) >= ALIKE).tolist()
        found += [(retain[start + row].id, sought[alike[row].argmax()][0]) for row in rows]
    return found


def _pairs(*texts: str) -> Pairs:
    text = " ".join(texts)
    return set(pairwise(WORD.findall(unicodedata.normalize("NFKC", text).casefold())))
