"""How far two models' outputs are on the same rows, a micro-batch of logits at a time."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd
from torch import Tensor

from llm_unlearn.data.tokens import Example
from llm_unlearn.metrics.distance import DISTANCES, row_distances, token_distances
from llm_unlearn.model.forward import Model, Prediction, per_token, predict


def distances(model: Model, reference: Model, examples: Sequence[Example]) -> list[list[float]]:
    """Each row's `DISTANCES`, over its scored tokens."""

    def figures(ours: Prediction) -> Tensor:
        return token_distances(ours.logits, predict(reference, ours.batch).logits)

    both = replace(model, packs_up_to=min(model.packs_up_to, reference.packs_up_to))
    tokens = per_token(both, examples, figures, len(DISTANCES), "distances")
    return [row_distances(row) for row in tokens.split([len(e.labels) for e in examples])]


def mean_and_worst(table: pd.DataFrame) -> dict[str, dict[str, dict[str, float]]]:
    """For each split and distance, the mean over rows and the worst row."""
    return {
        split: {
            name: {"mean": float(rows[name].mean()), "worst": float(rows[name].max())}
            for name in DISTANCES
        }
        for split, rows in table.groupby("split")
    }
