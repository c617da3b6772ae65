"""How far one model's outputs are from another's."""

import torch
from torch import Tensor

DISTANCES = ["logit_rms", "probability_rms", "kl", "l1"]


def token_distances(logits: Tensor, reference: Tensor) -> Tensor:
    """(labels, 4): the mean squares of the logit and probability gaps, KL(reference ‖ ours), L1."""
    ours, theirs = logits.log_softmax(-1), reference.log_softmax(-1)
    gap = ours.exp() - theirs.exp()
    kl = (theirs.exp() * (theirs - ours)).sum(-1)
    squares = (logits - reference).square().mean(-1), gap.square().mean(-1)
    return torch.stack([*squares, kl, gap.abs().sum(-1)], dim=1)


def row_distances(per_token: Tensor) -> list[float]:
    """One row's `DISTANCES`, from its (labels, 4) `token_distances`."""
    logit_square, probability_square, kl, l1 = per_token.mean(0).tolist()
    return [logit_square**0.5, probability_square**0.5, kl, l1]
