"""The loss of `gentle`, which takes each row as far as its goal and no further."""

import torch
from torch import Tensor

from llm_unlearn.methods.erase import TINY
from llm_unlearn.methods.loss_batch import LossBatch, reads

SATURATION = 3.0  # nats of NLL over which a token's weight falls by e
FADE = 0.5  # nats above its floor at which a token's weight starts to fade
SHAPING = 0.15  # the weight of a token under its floor


@reads("teacher")
def gentle(batch: LossBatch) -> Tensor:
    """½ d², where d is about the fall in log-odds that would bring a row's NLL to its goal.

    The gradient is d times that of a weighted mean over the row's tokens. A token above its floor
    counts by the label's lead over the teacher's top-k other tokens. It weighs little if it is
    already unlikely, or if the model is certain of it, as it is of the grammar that retain rows
    share. A token under its floor is drawn to the teacher's probabilities instead.
    """
    teacher, logits = batch.teacher(), batch.logits()
    picked = logits.gather(1, torch.cat([batch.labels[:, None], teacher.top_k_ids], dim=1))
    lead = picked[:, 0] - (teacher.top_k_probs * picked[:, 1:]).sum(-1)
    cross_entropy = -batch.logp - torch.expm1(teacher.floor) * lead

    logp = batch.logp.detach().clamp(max=-TINY)
    doubt, room = -torch.expm1(logp), logp - teacher.floor
    push = doubt * (logp / SATURATION).exp() * (room / FADE).clamp(0, 1)
    draw = SHAPING * doubt * (room < 0)
    weight = torch.maximum(batch.row_sums(push), batch.row_sums(draw)).clamp(min=TINY)
    mean = batch.row_sums(push * lead + draw * cross_entropy) / weight

    # As all log-odds fall by 1, ln NLL rises by Σ(1 − p) / Σ(−ln p).
    total = -batch.row_sums(logp)
    gap = (batch.goal * batch.tokens / total).log().clamp(min=0)
    fall = gap * total / batch.row_sums(doubt)
    return fall**2 / 2 + fall * (mean - mean.detach())


def hold(batch: LossBatch) -> Tensor:
    """½ (goal − NLL)², which keeps the rows of an earlier request from coming back."""
    return (batch.goal - batch.nll).clamp(min=0).square() / 2
