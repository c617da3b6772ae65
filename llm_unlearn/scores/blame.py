"""Which forget rows are behind a retain row's damage."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from llm_unlearn.curvature.base import Curvature
from llm_unlearn.data.tokens import Example
from llm_unlearn.model.adapter import Adapter
from llm_unlearn.model.forward import Model
from llm_unlearn.model.gradients import gradient_blocks, row_gradients
from llm_unlearn.runtime import distributed
from llm_unlearn.scores.forecast import FILTER_DAMPING


def responsibility(
    model: Model,
    adapter: Adapter,
    curvature: Curvature,
    displacement: Tensor,
    at_risk: Sequence[Example],
    forget: Sequence[Example],
) -> Tensor:
    """(at risk, forget) how much a filtered step of ascent on a forget row raises a row's NLL.

    Gradients are taken at the displaced weights, where a damaged row's is no longer near zero.
    The end-of-turn token of the rows at risk is left out, as it is in their forecast.
    """
    answers = [replace(e, ids=e.ids[:-1]) if len(e.labels) > 1 else e for e in at_risk]
    products = adapter.like.new_zeros(len(at_risk), len(forget))
    with adapter.displaced(displacement):
        for span, block in gradient_blocks(model, adapter, answers):
            filtered = curvature.filter(block, FILTER_DAMPING)
            for rows, gradients in row_gradients(model, adapter, forget, "blame"):
                products[span, rows] = filtered @ gradients.T
    return distributed.all_reduce(products)
