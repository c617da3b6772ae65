"""Retain rows that repeat a forget row or a part of one, or nearly, and so would teach it back."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from llm_unlearn.data.rows import Row
from llm_unlearn.data.signatures import word_pairs

ALIKE = 0.7  # the weighted share of the shorter row's word pairs that the other holds
SHORTEST = 6  # a retain row counts as having at least this many
LONG_ANSWER = 8  # word pairs from which an answer counts without its question
CHUNK = 2048  # retain rows compared at a time


def near_duplicates(forget: Sequence[Row], retain: Sequence[Row]) -> list[tuple[str, str]]:
    """The id of each such retain row, with that of the forget row most like it.

    A word pair weighs 1/√n if n retain rows have it, so that a shared template does not count.
    """
    sought = [(row.id, word_pairs(*row.said)) for row in forget]
    sought += [(r.id, pairs) for r in forget if len(pairs := word_pairs(r.answer)) >= LONG_ANSWER]
    known = {pair: at for at, pair in enumerate({p for _, pairs in sought for p in pairs})}

    def matrix(sets: list[list[int]]) -> sparse.csr_array:
        columns = np.array([at for places in sets for at in places], dtype=np.int64)
        starts = np.cumsum([0, *map(len, sets)])
        return sparse.csr_array((np.ones(len(columns)), columns, starts), (len(sets), len(known)))

    sizes, places = [], []
    for row in retain:
        sizes.append(len(pairs := word_pairs(*row.said)))
        places.append([known[pair] for pair in pairs if pair in known])
    held = matrix(places)
    weights = np.maximum(held.sum(axis=0), 1) ** -0.5
    weighed = (matrix([[known[p] for p in pairs] for _, pairs in sought]) * weights).T.tocsr()
    forget_sizes = np.maximum(weighed.sum(axis=0), 1e-9)
    retain_sizes = np.maximum(sizes - held @ (1 - weights), SHORTEST)
    found = []
    for start in range(0, len(retain), CHUNK):
        shorter = np.minimum(forget_sizes, retain_sizes[start : start + CHUNK, None])
        alike = (held[start : start + CHUNK] @ weighed).toarray() / shorter
        rows = np.flatnonzero(alike.max(axis=1) >= ALIKE).tolist()
        found += [(retain[start + row].id, sought[alike[row].argmax()][0]) for row in rows]
    return found
