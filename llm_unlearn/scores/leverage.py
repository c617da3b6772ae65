"""The influence scores of Zhao, Amiri and Magdon-Ismail (2026), and the gradient norm."""

from collections.abc import Sequence

import torch
from torch import Tensor

from llm_unlearn.curvature.base import Curvature
from llm_unlearn.data.tokens import Example
from llm_unlearn.model.adapter import Adapter
from llm_unlearn.model.forward import Model
from llm_unlearn.model.gradients import gradient_blocks, row_gradients
from llm_unlearn.model.precision import upcast
from llm_unlearn.runtime import distributed


def _precondition(gradients: Tensor, curvature: Curvature, damping: float) -> Tensor:
    """Overwrite each g with H⁻¹ g. Returns (2, rows): gᵀ H⁻¹ g and the norm of g."""
    wide = upcast(gradients)
    solved, norms = curvature.solve(wide, damping), wide.norm(dim=1)
    products = wide.mul_(solved).sum(dim=1)
    gradients.copy_(solved)
    return torch.stack([products, norms])


def influence_scores(
    model: Model,
    adapter: Adapter,
    curvature: Curvature,
    damping: float,
    forget: Sequence[Example],
    retain: Sequence[Example],
) -> dict[str, Tensor]:
    """`leverage` and `grad_norm` of the forget rows and then the retain rows.

    With g the gradient of a row's NLL, a forget row's leverage is g_fᵀ H⁻¹ g_f, and a retain row's
    is the L2 norm over the forget rows of g_rᵀ H⁻¹ g_f. Where that product is positive,
    preconditioned ascent on the forget row raises the retain row's NLL.
    """
    own, forget_norms = adapter.like.new_zeros(2, len(forget))
    squares, retain_norms = adapter.like.new_zeros(2, len(retain))
    # Gradients are no more exact than the model, so in half precision a block holds twice as many.
    for span, block in gradient_blocks(model, adapter, forget, model.dtype):
        parts = [_precondition(part, curvature, damping) for part in block.split(2)]
        own[span], forget_norms[span] = torch.cat(parts, dim=1)
        for rows, gradients in row_gradients(model, adapter, retain, "leverage"):
            squares[rows] += upcast(block @ gradients.to(block).T).square().sum(dim=0)
            retain_norms[rows] = gradients.norm(dim=1)
    return {
        "leverage": torch.cat([own, distributed.all_reduce(squares).sqrt()]),
        "grad_norm": torch.cat([forget_norms, distributed.all_reduce(retain_norms)]),
    }
