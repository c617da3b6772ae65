"""The phases of `erase`: edits that remove the forget rows, and a repair of the retain rows."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from math import ceil
from typing import Literal

import numpy as np
from torch import Tensor

from llm_unlearn.data.draws import epochs_of, evenly_spaced, partners_for
from llm_unlearn.methods.gentle import hold
from llm_unlearn.model.forward import row_nll
from llm_unlearn.training.phases import Edit, History, Phase, Term, Training, constant
from llm_unlearn.unlearning.config import MethodConfig
from llm_unlearn.unlearning.editor import Editor
from llm_unlearn.unlearning.inputs import MethodInputs
from llm_unlearn.unlearning.outcome import stops_short

SETTINGS = {"epochs", "batch_size", "pace", "repair_lr", "repair_passes", "rounds"}

STEPS_BETWEEN_EDITS = 2  # the repair goes on for at least as long again after the last edit
REPAIR_ROWS, EARLIER_ROWS = 8, 2  # in a step
MAX_DAMAGE = 0.1  # a rise of the retain rows' mean NLL that calls for a second repair
CLEAR_SHARE, STANDARD_ERRORS = 0.05, 2.5  # a rise over both of these calls for a second round
WARM_UP, COOL_DOWN = 5, 24  # steps; the cool-down is at most a quarter of a repair

Damage = Literal["none", "slight", "heavy"]


def erase(config: MethodConfig, inputs: MethodInputs) -> list[Phase]:
    """A round of edits and repair, and further rounds while the rows are far from their goal.

    Slight damage to the retain rows gets a second round too, since a repair alone would bring the
    forget rows partly back. Heavy damage gets a longer repair. A last edit takes the secrets that
    can still be guessed.
    """
    config = replace(config, repair_lr=config.repair_lr or _repair_lr(inputs))
    editor = Editor.of(inputs, config.pace)
    assert inputs.goals and inputs.goals.retain_nll is not None
    before = inputs.goals.retain_nll
    checked = evenly_spaced(inputs.retain, len(before))

    @cache  # two phases may ask after the same step
    def damage_after(_steps: int) -> Damage:
        return damage_between(before, row_nll(inputs.model, checked))

    def needs_round(later: int, steps: int) -> bool:
        return _is_short_of_goal(inputs) or (later == 1 and damage_after(steps) == "slight")

    phases = _round(config, editor, inputs.seed)
    for later in range(1, config.rounds):
        for number, phase in enumerate(_round(config, editor, inputs.seed + 1 + later)):
            starts = None if number else partial(needs_round, later)
            phases.append(replace(phase, is_needed=partial(_goes_on, len(phases), starts)))
    again = _repair(config, inputs, 2 * _repair_steps(config, inputs), inputs.seed + 1)
    return [
        *phases,
        replace(again, is_needed=lambda history: damage_after(len(history)) == "heavy"),
        Edit(editor.edit_secrets),
    ]


def _round(config: MethodConfig, editor: Editor, seed: int) -> list[Phase]:
    """An edit for each batch of forget rows, each followed by a few steps of one repair."""
    inputs, phases = editor.inputs, list[Phase]()
    batches = edit_batches(config, inputs, seed)
    repair = _repair(config, inputs, _repair_steps(config, inputs), seed)
    for number, batch in enumerate(batches, start=1):
        stop = None if number == len(batches) else number * STEPS_BETWEEN_EDITS
        steps = repair.part(slice((number - 1) * STEPS_BETWEEN_EDITS, stop))
        ends_epoch = number % (len(batches) // config.epochs) == 0
        phases += [Edit(partial(editor.edit, batch), ends_epoch), steps]
    return phases


def edit_batches(config: MethodConfig, inputs: MethodInputs, seed: int) -> list[list[int]]:
    """The forget rows of each edit of a round, in batches of about equal size."""
    rows = len(inputs.forget)
    return epochs_of(rows, config.epochs, ceil(rows / ceil(rows / config.batch_size)), seed)


def repair_draws(config: MethodConfig, inputs: MethodInputs) -> float:
    """How often a round's repair draws each retain row, on average."""
    return _repair_steps(config, inputs) * min(REPAIR_ROWS / len(inputs.retain), 1)


def _repair_steps(config: MethodConfig, inputs: MethodInputs) -> int:
    edits = len(edit_batches(config, inputs, inputs.seed))
    # Protected rows take half of the places.
    places = config.repair_passes * len(inputs.retain) * (2 if inputs.protected else 1)
    # A row is mended only by its own step, so the passes must end before the rate has died away.
    drawing = ceil(places / REPAIR_ROWS)
    cooling = min(drawing // 3, COOL_DOWN)  # a quarter of both together
    return max(2 * STEPS_BETWEEN_EDITS * edits, drawing + cooling)


def _goes_on(phase: int, starts: Callable[[int], bool] | None, history: History) -> bool:
    """Whether a phase of a further round runs. A round that `starts` is finished."""
    return history[-1]["phase"] == phase - 1 and (starts is None or starts(len(history)))


def _is_short_of_goal(inputs: MethodInputs) -> bool:
    assert inputs.goals
    now = row_nll(inputs.model, inputs.forget)
    before, after, goal = (nll.mean().item() for nll in (inputs.forget_nll, now, inputs.goals.nll))
    return stops_short(before, after, goal)


def _repair(config: MethodConfig, inputs: MethodInputs, steps: int, seed: int) -> Training:
    """AdamW on the retain rows, and on what must stay as it is in the forget and earlier rows."""
    size = min(REPAIR_ROWS, len(inputs.retain))
    drawn = partners_for([[0] * size] * steps, len(inputs.retain), seed, inputs.protected)
    terms = [Term("retain", inputs.retain, drawn)]
    for name, phrases in inputs.stock_phrases.items():
        if phrases:
            drawn = partners_for([[0]] * steps, len(phrases), seed)
            terms.append(Term(f"phrases_{name}", phrases, drawn, weight=constant(1 / size)))
    if earlier := inputs.earlier:
        held = partners_for([[0] * EARLIER_ROWS] * steps, len(earlier), seed)
        terms.append(Term("earlier", earlier, held, hold, goal=inputs.earlier_nll))
    assert config.repair_lr is not None
    return Training(terms, [config.repair_lr * share for share in repair_schedule(steps)])


def repair_schedule(steps: int) -> list[float]:
    """Each step's share of the highest rate.

    It warms up, and is 1 until half way. Then it falls to a half, and in the cool-down to zero.
    """
    step, cools = np.arange(steps), steps - min(steps / 4, COOL_DOWN)
    falling = np.interp(step, [steps / 2, cools, steps], [1, 0.5, 0])
    return np.minimum((step + 1) / WARM_UP, falling).tolist()


def damage_between(before: Tensor, after: Tensor) -> Damage:
    """Judge the rise in some rows' NLL. A slight one is more than a trifle, and more than chance.

    Where rows are known by heart, a hundredth of a nat can be a wrong digit in one row of ten.
    """
    rise = after - before
    if rise.mean() > MAX_DAMAGE:
        return "heavy"
    error = rise.std(correction=0) / max(len(rise) - 1, 1) ** 0.5
    is_clear = rise.mean() > max(CLEAR_SHARE * before.mean(), STANDARD_ERRORS * error)
    return "slight" if is_clear else "none"


def _repair_lr(inputs: MethodInputs) -> float:
    """About half of the rate that the adapter was trained at, judged by how far it has come.

    Under AdamW that distance grows with the rate and the root of the number of steps.
    """
    rows = len(inputs.forget) + len(inputs.retain)
    return inputs.adapter.learned_size() * min(0.8 / rows**0.5, 0.05)
