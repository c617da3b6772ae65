"""The forecast: rehearse the method's forget term, and read the effect off one forward pass.

At a memorised row the gradient is nearly zero and the damage is of second order, which products
of gradients miss. So the forecast moves the weights, at a quarter of a real run's cost:

1. `rehearse` trains on the forget term alone, in half the steps at twice the rate.
2. The retain curvature filters each step, in place of the repair that retain rows do.
3. One forward pass gives each token's change, less what training on retain rows will undo.

These choices were made on other TOFU authors than those of the reported figures. Where the
damage hangs on what each retain step repairs they fail, and the method is rehearsed whole. So it
is when all weights are trained, since the choices were made for LoRA.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil

import torch
import torch.nn.functional as F
from torch import Tensor

from llm_unlearn.curvature.base import Curvature
from llm_unlearn.data.tokens import Example
from llm_unlearn.methods.erase import log_odds
from llm_unlearn.methods.loss_batch import LossBatch, Unprepared
from llm_unlearn.model.adapter import Adapter
from llm_unlearn.model.forward import Model, TokenScores, row_nll, score_tokens
from llm_unlearn.training.loop import train
from llm_unlearn.training.phases import Phase, Term, Training
from llm_unlearn.training.stops import DAMAGE_BUDGET
from llm_unlearn.training.updates import AdamW

FILTER_DAMPING = 5.0


def shortcut(phases: Sequence[Phase]) -> Training | None:
    """The forget term alone, in half the steps, covering as much ground.

    None if the method must be rehearsed whole: if it is more than one run of AdamW, or draws every
    retain row.
    """
    training, *others = phases
    if others or not (isinstance(training, Training) and isinstance(training.update, AdamW)):
        return None
    forget, retain = training.term("forget"), _retain_term(training)
    if not forget or (retain and sum(map(len, retain.batches)) >= len(retain.examples)):
        return None
    taken = max(forget.steps_per_epoch, ceil(training.steps / 2))
    speed = training.steps / taken
    return replace(
        training,
        terms=[forget],
        rates=[speed * rate for rate in training.rates[:taken]],
        update=replace(training.update, momentum=training.update.momentum**speed),
        stops={name: rule for name, rule in training.stops.items() if name != DAMAGE_BUDGET},
    )


def rehearse(model: Model, adapter: Adapter, phases: Sequence[Phase], label: str) -> Tensor:
    """The flat displacement that the phases would make. The adapter stays as it is."""
    return adapter.displacement_by(lambda: train(model, adapter, phases, label))


def expected_displacement(
    model: Model, adapter: Adapter, curvature: Curvature, phases: Sequence[Phase]
) -> Tensor:
    if (short := shortcut(phases)) is None:
        return rehearse(model, adapter, phases, "rehearsal")
    if isinstance(short.update, AdamW) and _retain_term(phases[0]):
        own = short.update.transform or (lambda step: step)

        def filtered(proposed: Tensor) -> Tensor:
            """Turn the step away from stiff directions, and keep its length."""
            step = own(proposed)
            return F.normalize(curvature.filter(step[None], FILTER_DAMPING)[0], dim=0) * step.norm()

        short = replace(short, update=replace(short.update, transform=filtered))
    return rehearse(model, adapter, [short], "rehearsal")


def _retain_term(phase: Phase) -> Term | None:
    term = phase.term("retain") if isinstance(phase, Training) else None
    return term if term and term.weight([]) > 0 else None


def repair(
    phases: Sequence[Phase],
    before: TokenScores,
    forget: Sequence[Example],
    retain: Sequence[Example],
    ending: Sequence[int],
) -> Tensor:
    """The `survival` of each retain token's rehearsed change; empty where all of it survives.

    Args:
        ending: The tokens that close most retain answers.
    """
    if (short := shortcut(phases)) is None or (term := _retain_term(phases[0])) is None:
        return torch.zeros(0)
    return survival(retain, ending, dominance(short.terms[0], forget, before) / term.weight([]))


def forecast(
    model: Model,
    adapter: Adapter,
    examples: Sequence[Example],
    displacement: Tensor,
    before: TokenScores,
    survival: Tensor,
) -> Tensor:
    """The expected rise in NLL of `examples`, the forget rows and then the retain rows, in nats."""
    with adapter.displaced(displacement):
        return read_out(before, score_tokens(model, examples, "forecast"), survival)


def read_out(before: TokenScores, after: TokenScores, survival: Tensor) -> Tensor:
    """Each row's rise in NLL, after shrinking its tokens' changes of log-odds by `survival`.

    Args:
        survival: The part of each retain token's change that training on retain rows will leave.
            The retain rows' tokens come last.
    """
    start = log_odds(before.logp)
    change = log_odds(after.logp) - start
    change[len(change) - len(survival) :] *= survival
    return before.row_means(F.softplus(-start - change) - F.softplus(-start))


@torch.enable_grad()
def dominance(forget: Term, rows: Sequence[Example], before: TokenScores) -> float:
    """How hard the forget term first pushes on a token, as a multiple of the retain term's pull.

    It is the forget weight for GradDiff, about twice that for SimNPO, and for NPO that times the
    length of an answer. It is infinite for a loss that reads more than log-probabilities.

    Args:
        rows: The forget rows, which come first in `before`.
    """
    start, tokens = before.nll[: len(rows)], before.tokens[: len(rows)]
    logp = before.logp[: tokens.sum()].clone().requires_grad_()
    labels = torch.tensor([label for row in rows for label in row.labels])
    owners = torch.arange(len(rows)).repeat_interleave(tokens)
    batch = LossBatch(logp, labels, owners, len(logp) / len(rows), start, start + torch.inf)
    try:
        (slopes,) = torch.autograd.grad(forget.weight([]) * forget.loss(batch).sum(), logp)
    except Unprepared:
        return torch.inf
    return slopes.sum().item() / len(rows)


def survival(retain: Sequence[Example], ending: Sequence[int], dominance: float) -> Tensor:
    """Every retain batch trains the tokens that close every answer, and so repairs them.

    The end-of-turn token recovers fully. On the rest of the `ending`, the retain term cancels
    1 / `dominance` of the forget term.
    """
    kept = dict.fromkeys(ending, 1 - 1 / max(dominance, 1)) | {ending[-1]: 0.0}
    return torch.tensor([kept.get(label, 1.0) for example in retain for label in example.labels])


def pilot(
    model: Model,
    adapter: Adapter,
    phases: Sequence[Phase],
    examples: Sequence[Example],
    before: TokenScores,
) -> Tensor:
    """The baseline: the real method's shifts, cut short to about the forecast's cost."""
    with adapter.displaced(rehearse(model, adapter, _cut_short(phases), "pilot")):
        return row_nll(model, examples, "pilot") - before.nll


def _cut_short(phases: Sequence[Phase]) -> Sequence[Phase]:
    training, *others = phases
    if others or not isinstance(training, Training):
        return phases[: sum(not phase.is_needed for phase in phases) // 3 + 1]
    if short := shortcut(phases):
        rows = sum(len(term.batches[0]) for term in training.terms)
        steps = ceil(short.steps * len(short.terms[0].batches[0]) / rows)
    else:
        steps = min(term.steps_per_epoch for term in training.terms if term.name == "forget")
    return [training.part(slice(steps))]
