"""What forget rows would look like to a model that never saw them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from llm_unlearn.data.tokens import Example
from llm_unlearn.methods.answers import Unseen
from llm_unlearn.methods.losses import lowered
from llm_unlearn.model.forward import Model, Prediction, per_token

RIVALS = 32


def unseen_by(teacher: Model, examples: Sequence[Example]) -> list[Unseen]:
    """For each example, the teacher's log-probabilities as the floor, and its other guesses."""

    def figures(prediction: Prediction) -> Tensor:
        best = lowered(prediction.logits, prediction.batch.labels, torch.inf).topk(RIVALS)
        parts = prediction.logp[:, None], best.indices, best.values.softmax(-1)
        return torch.cat([part.double() for part in parts], dim=1)

    table = per_token(teacher, examples, figures, 1 + 2 * RIVALS, "goals")
    rows = table.split([len(example.labels) for example in examples])
    parts = (row.split([1, RIVALS, RIVALS], dim=1) for row in rows)
    return [Unseen(logp[:, 0].float(), ids.long(), shares.float()) for logp, ids, shares in parts]


def nll_of(unseen: Sequence[Unseen]) -> Tensor:
    return torch.stack([-row.floor.mean() for row in unseen]).double()


def aimed_at(unseen: Sequence[Unseen], goal: Tensor) -> list[Unseen]:
    """With each row's floor stretched, so that reaching it everywhere gives the row's goal."""
    stretch = (goal / nll_of(unseen).clamp(min=1e-6)).tolist()
    return [row._replace(floor=row.floor * by) for row, by in zip(unseen, stretch, strict=True)]


def without_floor(unseen: Sequence[Unseen]) -> list[Unseen]:
    """For a teacher that knows the rows, of which only the rivals are of use."""
    return [row._replace(floor=torch.full_like(row.floor, -torch.inf)) for row in unseen]


def sparing_the_close(
    unseen: Sequence[Unseen], examples: Sequence[Example], stop: int | None
) -> list[Unseen]:
    """With no room to fall at an answer's end token and its full `stop`, which all rows share."""
    spared = []
    for row, example in zip(unseen, examples, strict=True):
        labels = torch.tensor(example.labels)
        close = labels == labels[-1]
        close[:-1] |= close[1:] & (labels[:-1] == (-1 if stop is None else stop))
        spared.append(row._replace(floor=row.floor.masked_fill(close, 0)))
    return spared
