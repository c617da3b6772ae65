"""What a method works on, all loaded and ready."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from llm_unlearn.curvature.base import Curvature
from llm_unlearn.data.tokens import Example
from llm_unlearn.model.adapter import Adapter
from llm_unlearn.model.forward import Model, row_nll
from llm_unlearn.unlearning.goals import Goals
from llm_unlearn.unlearning.stock_phrases import stock_phrases


@dataclass(frozen=True)
class MethodInputs:
    """The model and the rows of one request. Optional parts are there if the method needs them.

    Attributes:
        forget: The rows to forget, and then the retain rows' mentions of their secrets.
        forget_nll: (forget,) each one's NLL before unlearning.
        secrets: For each example of `forget`, the positions of each secret's first mention.
        earlier: The rows of earlier requests, which must stay forgotten.
        protected: Positions in `retain` of the rows that fill half of each retain batch.
        alternatives: For each forget row, the same question with the answers to prefer.
        curvature_rows: A sample of `retain` to estimate statistics from.
        training: The settings that the adapter was fine-tuned with, if they are known.
    """

    model: Model
    adapter: Adapter
    forget: Sequence[Example]
    retain: Sequence[Example]
    forget_nll: Tensor
    earlier: Sequence[Example] = ()
    protected: Sequence[int] = ()
    seed: int = 0
    goals: Goals | None = None
    curvature: Curvature | None = None
    alternatives: Sequence[Sequence[Example]] = ()
    curvature_rows: Sequence[Example] = ()
    training: Mapping[str, Any] | None = None
    secrets: Sequence[Sequence[Sequence[int]]] = ()

    @cached_property
    def earlier_nll(self) -> Tensor:
        """(earlier,) each one's NLL when this is first read, which must be before unlearning."""
        return row_nll(self.model, self.earlier, "earlier rows")

    @cached_property
    def stock_phrases(self) -> dict[str, list[Example]]:
        """The parts of the `forget` and the `earlier` rows that retain rows teach too."""
        sets = {"forget": self.forget, "earlier": self.earlier}
        return {name: stock_phrases(rows, self.retain) for name, rows in sets.items() if rows}
