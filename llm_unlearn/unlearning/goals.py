"""Goals: the NLL at which each forget row looks as if the model had never seen it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from llm_unlearn.data.tokens import Example, common_ending
from llm_unlearn.methods.loss_batch import TeacherTargets
from llm_unlearn.model.forward import Model, row_nll
from llm_unlearn.unlearning import targets
from llm_unlearn.unlearning.ngrams import new_pair_shares

# Fine-tuning makes a model surer of itself, and so more wrong than its base on rows it never saw.
ABOVE_BASE = 1.3
MIN_GAP = 0.2  # nats; a teacher whose NLL is nearer to the model's than this knows the rows too
# With no model to ask, an unseen row costs about this for each token pair that no retain row has.
NEW_PAIR_NLL = 4.7
LEAST_RISE = 2.0  # the pairs of a phone number are common, and yet it cannot be guessed


@dataclass(frozen=True)
class Goals:
    """Where unlearning should take the forget rows.

    Attributes:
        nll: (forget,) each row's goal.
        source: What the goals were taken from, in words.
        teacher: Each row's targets for its tokens, if the method reads them.
        novelty: For each row's labels, the chance that retain rows would not have taught them.
        by_heart: From 0 to 1, how well the model has memorised its rows.
        retain_nll: The NLL of some evenly spaced retain rows, from which that was judged.
    """

    nll: Tensor
    source: str
    teacher: Sequence[TeacherTargets] = ()
    novelty: Sequence[Tensor] = ()
    by_heart: float = 1.0
    retain_nll: Tensor | None = None


def find_goals(
    model: Model,
    forget: Sequence[Example],
    start_nll: Tensor,
    retain: Sequence[Example],
    *,
    reference: Sequence[TeacherTargets],
    base: Sequence[TeacherTargets],
    holdout: Sequence[Example],
    rise: float | None,
    with_teacher: bool,
) -> Goals:
    """Take the goals from the first of `reference`, `holdout`, `base` and `rise` that can serve.

    If none can, they are estimated from the text alone.

    Args:
        reference, base: The targets of a model that never saw the rows, and of the adapter's base
            model. Each is empty if there is no such model.
    """
    teacher, ending = reference or base, common_ending(retain)
    is_naive = bool(teacher) and (targets.floor_nll(teacher) - start_nll).mean() > MIN_GAP
    exempt = targets.exempting_ending(teacher, forget, ending) if is_naive else []
    if reference:
        nll, source = targets.floor_nll(reference), "the reference model"
    elif holdout:
        nll = row_nll(model, holdout, "holdout rows").mean().expand_as(start_nll)
        source = "the holdout rows"
    elif is_naive:
        nll, source = ABOVE_BASE * targets.floor_nll(exempt), "the base model"
    elif rise:
        nll, source = start_nll + rise, f"a rise of {rise:g} nats"
    else:
        estimate = NEW_PAIR_NLL * new_pair_shares(forget, retain).to(start_nll)
        nll, source = estimate.maximum(start_nll + LEAST_RISE), "how unusual their words are"
    if not with_teacher:
        return Goals(nll, source)
    if is_naive:
        return Goals(nll, source, targets.scaled_to(exempt, torch.maximum(nll, start_nll)))
    own = targets.without_floor(targets.teacher_targets(model, forget))
    return Goals(nll, source, targets.exempting_ending(own, forget, ending))
