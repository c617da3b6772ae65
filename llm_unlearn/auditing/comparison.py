"""Two models on the same rows, a micro-batch of logits at a time."""

from collections.abc import Sequence
from dataclasses import replace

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
