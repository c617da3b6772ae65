"""How far two models' outputs are on the same rows. Only one of them is in memory at a time."""

from collections.abc import Callable, Sequence
from itertools import accumulate, groupby

import pandas as pd
import torch

from llm_unlearn.data.batches import collate
from llm_unlearn.data.tokens import Example
from llm_unlearn.metrics.distance import DISTANCES, row_distances, token_distances
from llm_unlearn.model.forward import Model, local_batches, predict
from llm_unlearn.runtime import distributed

HELD_LOGITS = 2**29  # of the reference's, that each process keeps in the host's memory


def distances(
    load: Callable[[], Model],
    load_reference: Callable[[], Model],
    examples: Sequence[Example],
    vocabulary: int,
) -> list[list[float]]:
    """Each row's `DISTANCES`, over its scored tokens. With many rows, the models take turns."""
    most = HELD_LOGITS * distributed.world_size() // vocabulary
    ends = accumulate(len(example.labels) for example in examples)
    turns = groupby(zip(ends, examples, strict=True), key=lambda pair: pair[0] // most)
    return [x for _, turn in turns for x in _one_turn(load, load_reference, [e for _, e in turn])]


@torch.no_grad()
def _one_turn(
    load: Callable[[], Model], load_reference: Callable[[], Model], examples: Sequence[Example]
) -> list[list[float]]:
    model, found = load_reference(), list[tuple[int, list[float]]]()
    batches = local_batches(model, examples, "reference")
    held = [(rows, predict(model, batch).output.cpu()) for rows, batch in batches]
    del model
    model = load()
    for rows, theirs in held:
        own = [examples[row] for row in rows or [0]]
        ours = predict(model, collate(own, model.layout_for(own), model.device)).logits
        parts = token_distances(ours, theirs.to(ours)).double().split([len(e.labels) for e in own])
        found += zip(rows, map(row_distances, parts), strict=False)
    return [values for _, values in sorted(distributed.all_gather(found))]


def mean_and_worst(table: pd.DataFrame) -> dict[str, dict[str, dict[str, float]]]:
    """For each split and distance, the mean over rows and the worst row."""
    return {
        split: {
            name: {"mean": float(rows[name].mean()), "worst": float(rows[name].max())}
            for name in DISTANCES
        }
        for split, rows in table.groupby("split")
    }
