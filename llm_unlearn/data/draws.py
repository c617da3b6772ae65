"""Which rows each training step sees: a function of the seed alone, so a resume repeats it."""

from collections.abc import Iterator, Sequence
from itertools import chain, count, islice
from math import ceil

import numpy as np


def epochs_of(rows: int, epochs: int, batch_size: int, seed: int) -> list[list[int]]:
    """Every row once an epoch, shuffled. An epoch's last batch may be short."""
    orders = islice(_shuffles(rows, seed, stream=0), epochs)
    return [order[at : at + batch_size] for order in orders for at in range(0, rows, batch_size)]


def partners_for(
    batches: list[list[int]], rows: int, seed: int, favoured: Sequence[int] = ()
) -> list[list[int]]:
    """As many rows of another set as each batch has. None returns before all have been drawn.

    The `favoured` rows, if there are any, take turns in half of the places.
    """
    everyone = (row for order in _shuffles(rows, seed, stream=1) for row in order)
    few = (favoured[at] for order in _shuffles(len(favoured), seed, stream=2) for at in order)
    stream = chain.from_iterable(zip(few, everyone, strict=True)) if favoured else everyone
    return [list(islice(stream, len(batch))) for batch in batches]


def evenly_spaced[T](rows: Sequence[T], most: int) -> Sequence[T]:
    """At most so many of the rows, at equal distances from the first."""
    return rows[:: ceil(len(rows) / most)]


def _shuffles(rows: int, seed: int, stream: int) -> Iterator[list[int]]:
    for epoch in count():
        yield np.random.default_rng([seed, stream, epoch]).permutation(rows).tolist()
