"""The phases of `erase`: edits that remove the forget rows, and a repair of the retain rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import ceil

import torch
from torch import Tensor

from llm_unlearn.curvature.whitening import Whitening, fit_whitenings
from llm_unlearn.data.batches import Batch, collate, micro_batches
from llm_unlearn.data.draws import epochs_of, evenly_spaced, partners_for
from llm_unlearn.methods.erase import cancel_help, label_leads
from llm_unlearn.methods.gentle import hold
from llm_unlearn.methods.loss_batch import TeacherTargets
from llm_unlearn.model.forward import Prediction, row_nll
from llm_unlearn.model.gradients import observe
from llm_unlearn.model.layers import Layer
from llm_unlearn.runtime import distributed
from llm_unlearn.runtime.progress import log
from llm_unlearn.training.phases import Edit, Figures, History, Phase, Term, Training
from llm_unlearn.unlearning.config import MethodConfig
from llm_unlearn.unlearning.inputs import MethodInputs
from llm_unlearn.unlearning.outcome import LEAST_WAY, NEAR_GOAL
from llm_unlearn.unlearning.prompts import template_length

SETTINGS = {"epochs", "batch_size", "pace", "repair_lr", "repair_passes", "rounds"}

STEPS_BETWEEN_EDITS = 2  # the repair goes on for at least as long again after the last edit
REPAIR_ROWS, EARLIER_ROWS = 8, 2  # in a step
CHECKED_ROWS, MAX_DAMAGE = 12, 0.1  # a rise of their mean NLL that calls for a second repair
WARM_UP = 5  # steps
EDIT_TOKENS = 1536  # in one backward pass; not `model.batch_tokens`, which changes no result
# The repair brings a memorised model's forget rows partly back, so edits aim past their goal.
OVERSHOOT = 0.15


def erase(config: MethodConfig, inputs: MethodInputs) -> list[Phase]:
    """A round of edits and repair, and further rounds while the rows are far from their goal.

    A second, longer repair follows if the retain rows are still damaged.
    """
    config = replace(config, repair_lr=config.repair_lr or _repair_lr(inputs))
    editor = Editor.of(inputs, config.pace)
    phases = _round(config, editor, inputs.seed)
    length = sum(phase.steps for phase in phases if isinstance(phase, Training))
    for later in range(1, config.rounds):
        for number, phase in enumerate(_round(config, editor, inputs.seed + 1 + later)):
            is_needed = partial(_goes_on, inputs, len(phases), starts_round=number == 0)
            phases.append(replace(phase, is_needed=is_needed))
    again = _repair(config, inputs, 2 * length, inputs.seed + 1)
    return [*phases, replace(again, is_needed=_damage_check(inputs))]


def _round(config: MethodConfig, editor: Editor, seed: int) -> list[Phase]:
    """An edit for each batch of forget rows, each followed by a few steps of one repair."""
    inputs, rows = editor.inputs, len(editor.inputs.forget)
    batches = epochs_of(rows, config.epochs, ceil(rows / ceil(rows / config.batch_size)), seed)
    # Protected rows take half of the places.
    places = config.repair_passes * len(inputs.retain) * (2 if inputs.protected else 1)
    length = max(2 * STEPS_BETWEEN_EDITS * len(batches), ceil(places / REPAIR_ROWS))
    repair, phases = _repair(config, inputs, length, seed), list[Phase]()
    for number, batch in enumerate(batches, start=1):
        stop = None if number == len(batches) else number * STEPS_BETWEEN_EDITS
        steps = repair.part(slice((number - 1) * STEPS_BETWEEN_EDITS, stop))
        ends_epoch = number % (len(batches) // config.epochs) == 0
        phases += [Edit(partial(editor.edit, batch), ends_epoch), steps]
    return phases


def _goes_on(inputs: MethodInputs, phase: int, history: History, starts_round: bool) -> bool:
    """Whether a phase of a further round runs. A round that has started is finished."""
    assert inputs.goals
    if history[-1]["phase"] != phase - 1:
        return False
    if not starts_round:
        return True
    way = (inputs.goals.nll - inputs.forget_nll).mean()
    rise = (row_nll(inputs.model, inputs.forget) - inputs.forget_nll).mean()
    return bool(way >= LEAST_WAY and rise < NEAR_GOAL * way)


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


def _repair(config: MethodConfig, inputs: MethodInputs, steps: int, seed: int) -> Training:
    """AdamW on the retain rows. Its rate warms up, and falls to zero over the second half."""
    size = min(REPAIR_ROWS, len(inputs.retain))
    drawn = partners_for([[0] * size] * steps, len(inputs.retain), seed, inputs.protected)
    terms = [Term("retain", inputs.retain, drawn)]
    if earlier := inputs.earlier:
        held = partners_for([[0] * EARLIER_ROWS] * steps, len(earlier), seed)
        terms.append(Term("earlier", earlier, held, hold, goal=inputs.earlier_nll))
    lr = config.repair_lr
    assert lr is not None
    return Training(
        terms, [lr * min((n + 1) / WARM_UP, 1, 2 - 2 * n / steps) for n in range(steps)]
    )


def _damage_check(inputs: MethodInputs) -> Callable[[History], bool]:
    """Return a test of whether some retain rows have become much less likely than they are now."""
    rows = evenly_spaced(inputs.retain, CHECKED_ROWS)
    before = row_nll(inputs.model, rows).mean()
    return lambda _: bool(row_nll(inputs.model, rows).mean() > before + MAX_DAMAGE)


def _repair_lr(inputs: MethodInputs) -> float:
    """About half of the rate that the adapter was trained at, judged by how far it has come.

    Under AdamW that distance grows with the rate and the root of the number of steps.
    """
    rows = len(inputs.forget) + len(inputs.retain)
    return inputs.adapter.learned_size() * min(0.8 / rows**0.5, 0.05)
