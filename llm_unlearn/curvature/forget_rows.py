"""What the forget rows' own curvature says: GradDiff's stability, and the Woodbury form."""

from collections.abc import Sequence

import torch
from torch import Tensor

from llm_unlearn.curvature.base import Curvature
from llm_unlearn.curvature.downdated import Downdated, kernel
from llm_unlearn.data.tokens import Example
from llm_unlearn.errors import InputError
from llm_unlearn.model.adapter import Adapter
from llm_unlearn.model.forward import Model
from llm_unlearn.model.gradients import gradient_blocks


def largest_stable_weight(
    model: Model, adapter: Adapter, curvature: Curvature, damping: float, forget: Sequence[Example]
) -> float:
    """The forget weight w at which the stability number, w · λ_max(H⁻¹ H_f), reaches 1.

    That number is (ρ/n) λ_max(K_ff), written for means over batches. H_f is estimated from as many
    forget rows as fit in one block of gradients.
    """
    rows = _fisher_root(model, adapter, forget)
    return len(rows) / torch.linalg.eigvalsh(kernel(curvature, rows, damping))[-1].item()


def without_forget_rows(
    model: Model,
    adapter: Adapter,
    whole: Curvature,
    damping: float,
    forget: Sequence[Example],
    all_rows: int,
) -> Downdated:
    rows = _fisher_root(model, adapter, forget)
    if len(rows) < len(forget):
        raise InputError(
            f"The Woodbury form holds every forget row's gradient, and only {len(rows)} fit. "
            "Use --method newton, or forget fewer rows at a time."
        )
    return Downdated.of(whole, rows.div_(all_rows**0.5), damping)


def _fisher_root(model: Model, adapter: Adapter, examples: Sequence[Example]) -> Tensor:
    """G, with GᵀG the sum of the first rows' Fisher matrices a token."""
    span, block = next(gradient_blocks(model, adapter, examples))
    tokens = block.new_tensor([len(example.labels) for example in examples[span]])
    return block.mul_(tokens.sqrt()[:, None])
