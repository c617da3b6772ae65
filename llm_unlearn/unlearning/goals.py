"""Goals: the NLL at which each forget row looks as if the model had never seen it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from llm_unlearn.data.tokens import Example
from llm_unlearn.methods.loss_batch import TeacherTargets
from llm_unlearn.model.forward import Model, row_nll
from llm_unlearn.unlearning import targets

# Fine-tuning makes a model surer of itself, and so more wrong than its base on rows it never saw.
ABOVE_BASE = 1.3
MIN_GAP = 0.2  # nats; a teacher whose NLL is nearer to the model's than this knows the rows too


@dataclass(frozen=True)
class Goals:
    """Where unlearning should take the forget rows.

    Attributes:
        nll: (forget,) each row's goal.
        source: What the goals were taken from, in words.
        teacher: Each row's targets for its tokens, if the method reads them.
    """

    nll: Tensor
    source: str
    teacher: Sequence[TeacherTargets] = ()


def find_goals(
    model: Model,
    forget: Sequence[Example],
    start_nll: Tensor,
    ending: Sequence[int],
    *,
    reference: Sequence[TeacherTargets],
    base: Sequence[TeacherTargets],
    holdout: Sequence[Example],
    rise: float,
    with_teacher: bool,
) -> Goals:
    """Take the goals from the first of `reference`, `holdout`, `base` and `rise` that can serve.

    Args:
        ending: The tokens that close most retain answers. Any fine-tuning teaches them.
        reference, base: The targets of a model that never saw the rows, and of the adapter's base
            model. Each is empty if there is no such model.
    """
    teacher = reference or base
    is_naive = bool(teacher) and (targets.floor_nll(teacher) - start_nll).mean() > MIN_GAP
    exempt = targets.exempting_ending(teacher, forget, ending) if is_naive else []
    if reference:
        nll, source = targets.floor_nll(reference), "the reference model"
    elif holdout:
        nll = row_nll(model, holdout, "holdout rows").mean().expand_as(start_nll)
        source = "the holdout rows"
    elif is_naive:
        nll, source = ABOVE_BASE * targets.floor_nll(exempt), "the base model"
    else:
        nll, source = start_nll + rise, f"a rise of {rise:g} nats"
    if not with_teacher:
        return Goals(nll, source)
    if is_naive:
        return Goals(nll, source, targets.scaled_to(exempt, torch.maximum(nll, start_nll)))
    own = targets.without_floor(targets.teacher_targets(model, forget))
    return Goals(nll, source, targets.exempting_ending(own, forget, ending))
