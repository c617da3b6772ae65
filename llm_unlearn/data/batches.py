"""Examples to model inputs: which rows go together, and where each token lies."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from itertools import accumulate, pairwise, starmap

import numpy as np
import torch
from torch import Tensor

from llm_unlearn.data.tokens import Example, common_length


class Layout(Enum):
    PADDED = "a rectangle, one row a line"
    PACKED = "one line, row after row"
    SHARED = "one line, in which a prefix common to several rows stands once"


@dataclass(frozen=True)
class Batch:
    """Rows laid out in slots: the entries of `ids`, flattened.

    Attributes:
        ids: (lines, width) the model's input. A row's last token is only ever a label.
        slots: (rows, longest) the slot of each row's each token; 0 past the row's end.
        present: (rows, longest) False past the row's end.
        places: (slots,) for each slot, one place in the flattened `slots` that holds it.
        predictors: (labels,) the slot whose output predicts each label.
        labels: (labels,) the scored tokens, row after row.
        owners: (labels,) the row of each label.
        spans: Where each row's labels lie.
        lengths: Each row's number of slots.
        own: The slots of each row that no earlier row has.
    """

    layout: Layout
    ids: Tensor
    slots: Tensor
    present: Tensor
    places: Tensor
    predictors: Tensor
    labels: Tensor
    owners: Tensor
    spans: list[range]
    lengths: list[int]
    own: list[range]

    @cached_property
    def row_after_row(self) -> Tensor:
        """`slots`, flat and without filler."""
        return self.slots[self.present]

    @property
    def positions(self) -> Tensor:
        """(1, slots) each slot's position in its row."""
        return self.places[None] % self.slots.shape[1]


def collate(examples: Sequence[Example], layout: Layout, device: torch.device) -> Batch:
    inputs = [example.ids[:-1] for example in examples]
    lengths = list(map(len, inputs))
    longest = max(lengths)
    slots = np.zeros((len(inputs), longest), dtype=np.int64)
    ids: list[int] = []
    places: list[int] = []
    own = []
    for row, tokens in enumerate(inputs):
        reused = common_length(inputs[row - 1], tokens) if row and layout is Layout.SHARED else 0
        if layout is Layout.PADDED:
            tokens += (0,) * (longest - len(tokens))
        slots[row, :reused] = slots[row - 1, :reused]
        own.append(range(len(ids), len(ids) + len(tokens) - reused))
        slots[row, reused : len(tokens)] = own[-1]
        ids += tokens[reused:]
        places += range(row * longest + reused, row * longest + len(tokens))
    lines = len(inputs) if layout is Layout.PADDED else 1
    arrays = {
        "ids": np.reshape(ids, (lines, -1)),
        "slots": slots,
        "present": np.arange(longest) < np.array(lengths)[:, None],
        "places": np.array(places),
        "predictors": np.concatenate(
            [slots[row, np.array(e.scored) - 1] for row, e in enumerate(examples)]
        ),
        "labels": np.concatenate([example.labels for example in examples]),
        "owners": np.repeat(np.arange(len(examples)), [len(e.labels) for e in examples]),
    }
    tensors = {n: torch.from_numpy(a).to(device, non_blocking=True) for n, a in arrays.items()}
    ends = [0, *accumulate(len(example.labels) for example in examples)]
    spans = list(starmap(range, pairwise(ends)))
    return Batch(layout, **tensors, spans=spans, lengths=lengths, own=own)


def shard(examples: Sequence[Example], layout: Layout, part: int, parts: int) -> list[int]:
    """One process's rows, in the order that batches them best. Parts hold about equal tokens."""
    if layout is Layout.SHARED:
        order = sorted(range(len(examples)), key=lambda row: examples[row].ids)
    else:
        # The longest first, so that later batches fit in the memory that earlier ones freed.
        order = sorted(range(len(examples)), key=lambda row: -len(examples[row].ids))
    lengths = np.array([len(examples[row].ids) for row in order], dtype=np.int64)
    middles = lengths.cumsum() - lengths / 2
    owners = (middles * parts / max(int(lengths.sum()), 1)).astype(int)
    return [row for row, owner in zip(order, owners, strict=True) if owner == part]


def micro_batches(
    examples: Sequence[Example],
    rows: Iterable[int],
    layout: Layout,
    tokens: int,
    most_rows: int = sys.maxsize,
) -> Iterator[list[int]]:
    """Cut `rows` into runs of at most `tokens` slots. A longer row goes alone."""
    # Attention unpacks a line into a rectangle, so that is bounded too, more loosely.
    rectangle = tokens if layout is Layout.PADDED else 4 * tokens
    run: list[int] = []
    used = longest = 0
    for row in rows:
        ids = examples[row].ids
        reused = common_length(examples[run[-1]].ids, ids) if run and layout is Layout.SHARED else 0
        used, longest = used + len(ids) - reused, max(longest, len(ids))
        if run and (used > tokens or (len(run) + 1) * longest > rectangle or len(run) == most_rows):
            yield run
            run, used, longest = [], len(ids), len(ids)
        run.append(row)
    if run:
        yield run
