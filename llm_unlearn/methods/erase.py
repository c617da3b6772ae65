"""The closed-form edit of `erase`: take away the help that one layer gives to some tokens.

The fine-tuning adds Δx = s·B A x to a layer's output. With g the gradient of the forget labels'
log-odds at that output, the layer's help to a token is gᵀΔx. Each edited layer is solved by itself,
so that none is left to cover for another.
"""

import torch
from torch import Tensor

from llm_unlearn.curvature.whitening import Whitening
from llm_unlearn.methods.loss_batch import TeacherTargets
from llm_unlearn.model.precision import upcast

RIDGE_OF_MEAN, RIDGE_OF_OWN = 0.1, 0.01  # shares of the kernel's mean diagonal and of each entry's
OUTPUT_DAMPING = 1e-3
MAX_TOKENS = 1536  # that are solved for together; the cost grows with their cube
TINY = 1e-6  # float32 cannot tell probabilities nearer to 1 apart


def log_odds(logp: Tensor) -> Tensor:
    logp = logp.clamp(max=-TINY)
    return logp - torch.log(-torch.expm1(logp))


def label_leads(logits: Tensor, labels: Tensor, logp: Tensor, teacher: TeacherTargets) -> Tensor:
    """(labels,) each label's logit less the mean of those that the teacher would say instead.

    Unlike the NLL's gradient, that of this lead does not vanish on a memorised token. It is
    weighted from 1 to 0 as the label's log-odds fall from one above the teacher's to one below.
    """
    picked = upcast(logits.gather(1, torch.cat([labels[:, None], teacher.top_k_ids], dim=1)))
    lead = picked[:, 0] - (teacher.top_k_probs * picked[:, 1:]).sum(-1)
    excess = log_odds(logp.detach()) - log_odds(teacher.floor)
    return ((excess + 1) / 2).clamp(0, 1) * lead


def cancel_help(
    a: Tensor,
    b: Tensor | None,
    x: Tensor,
    g: Tensor,
    overshot: Tensor,
    further: float,
    whitening: Whitening,
) -> Tensor:
    """Return the change of A that cancels the help and least disturbs the layer on retain rows.

    With u = Bᵀg, M = BᵀB and C the second moment of the layer's inputs on retain rows, the change
    is −Σ cₜ (M⁻¹uₜ)(C⁻¹xₜ)ᵀ, where c = (K + ridge)⁻¹e and Kₜₛ = (uₜᵀM⁻¹uₛ)(xₜᵀC⁻¹xₛ).

    What is cancelled, e, is a token's help if that is positive, and `further` times the mean help:
    a model that knows its rows by heart hinders the tokens that it never saw, and is not merely
    indifferent to them. In a row that is past its goal, e is the help of either sign.

    Args:
        a: (rank, inputs) A.
        b: (outputs, rank) s·B. None for the identity, where A is a layer's whole difference.
        x, g: (tokens, inputs) and (tokens, outputs), in the model's precision.
        overshot: (tokens,) whether the token's row is past its goal.
        whitening: Multiplies by W, with WᵀW = C⁻¹.
    """
    tiny = torch.finfo(a.dtype).tiny
    if b is None:
        u = dual = g.to(a)
    else:
        metric = b.T @ b
        metric.diagonal().add_(OUTPUT_DAMPING * metric.diagonal().mean() + tiny)
        u = (g @ b.to(g)).to(b)
        dual = _solve(metric, u.T).T
    helps = (u * (x @ a.to(x).T)).sum(-1)
    gains, sizes = helps.clamp(min=0), (u * dual).sum(-1).clamp(min=0).sqrt()
    beyond = gains.sum() * sizes / sizes.sum().clamp(min=tiny)
    excess = torch.where(overshot, helps, gains + further * beyond)

    change = torch.zeros_like(a)
    for part in (slice(at, at + MAX_TOKENS) for at in range(0, len(x), MAX_TOKENS)):
        white, gram = whitening.whiten_with_gram(x[part])
        left = excess[part] + (u[part] * (x[part] @ change.to(x).T)).sum(-1)
        kernel = (dual[part] @ u[part].T).mul_(gram)
        diagonal = kernel.diagonal()
        diagonal += RIDGE_OF_MEAN * diagonal.mean() + RIDGE_OF_OWN * diagonal + 1e-30
        weights = _solve(kernel, left[:, None])
        change -= whitening.transposed((weights * dual[part]).to(white).T @ white).to(a)
    return change


def _solve(matrix: Tensor, right: Tensor) -> Tensor:
    """matrix⁻¹ right, or NaN if it is not positive definite. To raise would wait for the GPU."""
    root, failed = torch.linalg.cholesky_ex(matrix)
    return torch.cholesky_solve(right, root).masked_fill_(failed > 0, torch.nan)
