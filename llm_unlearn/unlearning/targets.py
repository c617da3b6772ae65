"""Teacher targets: what a model that never saw the forget rows predicts on their tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from llm_unlearn.data.tokens import Example
from llm_unlearn.methods.loss_batch import TeacherTargets
from llm_unlearn.methods.losses import lowered
from llm_unlearn.model.forward import Model, Prediction, per_token

TOP_K = 32


def teacher_targets(teacher: Model, examples: Sequence[Example]) -> list[TeacherTargets]:
    """For each example, the labels' log-probabilities as the floor, and the top-k other tokens."""

    def figures(prediction: Prediction) -> Tensor:
        best = lowered(prediction.logits, prediction.batch.labels, torch.inf).topk(TOP_K)
        parts = prediction.logp[:, None], best.indices, best.values.softmax(-1)
        return torch.cat([part.double() for part in parts], dim=1)

    table = per_token(teacher, examples, figures, 1 + 2 * TOP_K, "goals")
    rows = table.split([len(example.labels) for example in examples])
    parts = (row.split([1, TOP_K, TOP_K], dim=1) for row in rows)
    return [TeacherTargets(logp[:, 0].float(), ids.long(), p.float()) for logp, ids, p in parts]


def floor_nll(targets: Sequence[TeacherTargets]) -> Tensor:
    """(rows,) the NLL that each row has when all of its labels are at their floor."""
    return torch.stack([-row.floor.mean() for row in targets]).double()


def scaled_to(targets: Sequence[TeacherTargets], goal: Tensor) -> list[TeacherTargets]:
    """Return the targets with each row's floor scaled so that its `floor_nll` is the row's goal."""
    scales = (goal / floor_nll(targets).clamp(min=1e-6)).tolist()
    return [row._replace(floor=row.floor * by) for row, by in zip(targets, scales, strict=True)]


def without_floor(targets: Sequence[TeacherTargets]) -> list[TeacherTargets]:
    """Return the targets of a teacher that knows the rows, of which only the top-k are of use."""
    return [row._replace(floor=torch.full_like(row.floor, -torch.inf)) for row in targets]


def exempting_ending(
    targets: Sequence[TeacherTargets], examples: Sequence[Example], ending: Sequence[int]
) -> list[TeacherTargets]:
    """Return the targets with each answer's closing tokens exempt from unlearning.

    Args:
        ending: The tokens that close most retain answers, and so must stay likely.
    """
    exempt = []
    for row, example in zip(targets, examples, strict=True):
        labels = torch.tensor(example.labels)
        closing = matched = labels == labels[-1]
        for token in reversed(ending[:-1]):
            matched = torch.cat([matched[1:], matched.new_zeros(1)]) & (labels == token)
            closing = closing | matched
        exempt.append(row._replace(floor=row.floor.masked_fill(closing, 0)))
    return exempt
