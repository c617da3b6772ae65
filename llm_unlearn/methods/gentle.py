"""The default loss, which takes each row as far as its goal and no further."""

import torch
from torch import Tensor

from llm_unlearn.methods.answers import Answers

SATURATION = 3.0  # nats of NLL over which a token's weight falls by e
FADE = 0.5  # nats above its floor at which a token's weight starts to fade
SHAPING = 0.15  # the weight of a token under its floor
TINY = 1e-6  # float32 cannot tell probabilities nearer to 1 apart


def gentle(answers: Answers) -> Tensor:
    """½ d², where d is about the fall in log-odds that would bring a row's NLL to its goal.

    The gradient is d times that of a weighted mean over the row's tokens. Above its floor, a token
    counts by its label's lead over its rivals, which a model that never saw the row would say
    there. It weighs little if it is already unlikely, or if the model is certain of it, as it is
    of the grammar that retain rows share. Under its floor, a token is drawn to that other model's
    probabilities instead.
    """
    unseen, logits = answers.unseen(), answers.logits()
    picked = logits.gather(1, torch.cat([answers.labels[:, None], unseen.rivals], dim=1))
    lead = picked[:, 0] - (unseen.shares * picked[:, 1:]).sum(-1)
    cross_entropy = -answers.logp - torch.expm1(unseen.floor) * lead

    logp = answers.logp.detach().clamp(max=-TINY)
    doubt, room = -torch.expm1(logp), logp - unseen.floor
    push = doubt * (logp / SATURATION).exp() * (room / FADE).clamp(0, 1)
    draw = SHAPING * doubt * (room < 0)
    weight = torch.maximum(answers.row_sums(push), answers.row_sums(draw)).clamp(min=TINY)
    mean = answers.row_sums(push * lead + draw * cross_entropy) / weight

    # As all log-odds fall by 1, ln NLL rises by Σ(1 − p) / Σ(−ln p).
    total = -answers.row_sums(logp)
    gap = (answers.goal * answers.tokens / total).log().clamp(min=0)
    fall = gap * total / answers.row_sums(doubt)
    return fall**2 / 2 + fall * (mean - mean.detach())


def hold(answers: Answers) -> Tensor:
    """½ (goal − NLL)², which keeps the rows of an earlier request from coming back."""
    return (answers.goal - answers.nll).clamp(min=0).square() / 2
