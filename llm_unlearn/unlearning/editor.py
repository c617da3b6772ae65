"""The edits of `erase`, which cancel an adapter's help to some forget rows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from llm_unlearn.curvature.whitening import Whitening, fit_whitenings
from llm_unlearn.data.batches import Batch, collate, micro_batches
from llm_unlearn.data.secrets import UNGUESSABLE
from llm_unlearn.methods.erase import cancel_help, label_leads
from llm_unlearn.methods.loss_batch import TeacherTargets
from llm_unlearn.model.forward import Prediction, score_tokens
from llm_unlearn.model.gradients import observe
from llm_unlearn.model.layers import Layer
from llm_unlearn.runtime import distributed
from llm_unlearn.runtime.progress import log
from llm_unlearn.training.phases import Figures
from llm_unlearn.unlearning.inputs import MethodInputs
from llm_unlearn.unlearning.prompts import template_length

EDIT_TOKENS = 1536  # in one backward pass; not `model.batch_tokens`, which changes no result
# The repair brings a memorised model's forget rows partly back, so edits aim past their goal.
OVERSHOOT = 0.15


@dataclass(frozen=True)
class Editor:
    """Makes the edits of one request.

    Attributes:
        layers: Those that are edited. Each process solves for its own part of them.
        template: The number of tokens that every row starts with, which are left alone.
    """

    inputs: MethodInputs
    layers: list[Layer]
    whitenings: dict[str, Whitening]
    template: int
    pace: float

    @classmethod
    def of(cls, inputs: MethodInputs, pace: float) -> Editor:
        """Editing attention layers does most of the damage, so that is only a last resort."""
        if not (layers := [layer for layer in inputs.adapter.layers if not layer.in_attention]):
            log.warning("WARNING: Only attention layers can be edited, so expect more damage.")
            layers = inputs.adapter.layers
        own = distributed.own_part(layers)
        whitenings = fit_whitenings(inputs.model, inputs.adapter, own, inputs.curvature_rows)
        template = template_length([*inputs.forget, *inputs.retain])
        return cls(inputs, layers, whitenings, template, pace)

    def edit(self, rows: Sequence[int]) -> Figures:
        """Cancel every layer's help to the forget rows at these positions."""
        model, forget = self.inputs.model, self.inputs.forget
        layout, nll = model.layout_for(forget), []
        ordered = sorted(rows, key=lambda row: forget[row].ids)
        for run in micro_batches(forget, ordered, layout, EDIT_TOKENS):
            nll += self._edit_batch(
                run, collate([forget[row] for row in run], layout, model.device)
            )
        return {"forget_nll": sum(nll) / len(nll)}

    def displacement(self, batches: Iterable[Sequence[int]]) -> Tensor:
        """The flat change that an edit for each batch would make. The adapter stays as it is."""
        return self.inputs.adapter.displacement_by(lambda: list(map(self.edit, batches)))

    def edit_secrets(self) -> Figures:
        """Cancel the help to those secrets alone that are still likely.

        A row can reach its goal while one of its tokens, such as a first name, stays likely.
        """
        inputs, goals = self.inputs, self.inputs.goals
        assert goals
        novelty = [
            own * is_left
            for own, is_left in zip(goals.novelty, _likely_secrets(inputs), strict=True)
        ]
        rows = [row for row, own in enumerate(novelty) if own.any()]
        # No row counts as past its goal, since that would give some of the help back.
        aimed = replace(goals, novelty=novelty, nll=torch.full_like(goals.nll, torch.inf))
        if rows:
            replace(self, inputs=replace(inputs, goals=aimed)).edit(rows)
        return {"rows_with_secrets": len(rows)}

    def _edit_batch(self, rows: list[int], batch: Batch) -> list[float]:
        """Returns the rows' NLL before the edit."""
        adapter, goals, device = self.inputs.adapter, self.inputs.goals, self.inputs.model.device
        assert goals
        parts = zip(*(goals.teacher[row] for row in rows), strict=True)
        teacher = TeacherTargets(*(torch.cat(part).to(device) for part in parts))
        novelty = torch.cat([goals.novelty[row] for row in rows]).to(device)
        longest = batch.slots.shape[1]
        is_edited = batch.present.flatten()[batch.places] & (
            batch.places % longest >= self.template - 1
        )
        slots = (is_edited & (batch.places % longest > 0)).nonzero()[:, 0]
        differences, changes = adapter.differences(self.layers), {}
        nll = adapter.like.new_zeros(len(rows))
        limits = (1 + OVERSHOOT * goals.by_heart) * goals.nll[rows].to(nll)

        def objective(prediction: Prediction) -> Tensor:
            nll.copy_(prediction.nll.detach())
            leads = label_leads(prediction.output, batch.labels, prediction.logp, teacher)
            return (novelty * leads).sum()

        def solve(layer: Layer, x: Tensor, g: Tensor) -> None:
            overshot = (nll > limits)[batch.places[slots] // longest]
            whitening = self.whitenings[layer.name]
            for other in self.whitenings.values():
                if other is not whitening:
                    other.release()
            a, b = differences.pop(layer.name)
            change = cancel_help(a, b, x[slots], g[slots], overshot, goals.by_heart, whitening)
            changes[layer.name] = change.mul_(self.pace)

        observe(self.inputs.model, distributed.own_part(self.layers), batch, objective, solve)
        adapter.add_to_a(self.layers, changes)
        return nll.tolist()


def _likely_secrets(inputs: MethodInputs) -> list[Tensor]:
    """For each forget row, which labels spell a secret that can be guessed and should not be."""
    assert inputs.goals
    marks = [torch.zeros(len(example.labels), dtype=torch.bool) for example in inputs.forget]
    rows = [row for row, secrets in enumerate(inputs.secrets) if secrets]
    scores = score_tokens(inputs.model, [inputs.forget[row] for row in rows], "secrets")
    for row, logp in zip(rows, scores.logp.split(scores.tokens.tolist()), strict=True):
        for secret in inputs.secrets[row]:
            own = torch.tensor(inputs.forget[row].label_mask(secret))
            if -logp[own].sum() < UNGUESSABLE < -inputs.goals.teacher[row].floor[own].sum():
                marks[row] |= own
    return marks
