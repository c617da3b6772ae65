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
from llm_unlearn.unlearning.editor import Editor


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
    """
    products = adapter.like.new_zeros(len(at_risk), len(forget))
    with adapter.displaced(displacement):
        for span, block in gradient_blocks(model, adapter, _without_end(at_risk)):
            filtered = curvature.filter(block, FILTER_DAMPING)
            for rows, gradients in row_gradients(model, adapter, forget, "blame"):
                products[span, rows] = filtered @ gradients.T
    return distributed.all_reduce(products)


def edit_responsibility(
    editor: Editor, displacement: Tensor, at_risk: Sequence[Example], forget_rows: int
) -> Tensor:
    """(at risk, forget) how much an edit for one forget row raises a row's NLL, to first order.

    Gradients are taken at the displaced weights, and the edits at the present ones.
    """
    model, adapter = editor.inputs.model, editor.inputs.adapter
    products = adapter.like.new_zeros(len(at_risk), forget_rows)
    with adapter.displaced(displacement):
        for span, block in gradient_blocks(model, adapter, _without_end(at_risk)):
            adapter.add(-displacement)
            for row in range(forget_rows):
                products[span, row] = block @ editor.displacement([[row]])
            adapter.add(displacement)
    return products


def _without_end(rows: Sequence[Example]) -> list[Example]:
    """Every retain batch repairs the end-of-turn token, so no forget row is to blame for it."""
    return [replace(row, ids=row.ids[:-1]) if len(row.labels) > 1 else row for row in rows]
