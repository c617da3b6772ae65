"""The forecast: rehearse the method's forget term, and read the effect off one forward pass.

At a memorised row the gradient is nearly zero and the damage is of second order, which products
of gradients miss. So the forecast moves the weights, at a quarter of a real run's cost:

1. `rehearse` trains on the forget term alone, in half the steps at twice the rate.
2. The retain curvature filters each step, in place of the repair that retain rows do.
3. One forward pass gives each token's change, less what training on retain rows will undo.

These choices were made on other TOFU authors than those of the reported figures. Where the
damage hangs on what each retain step repairs they fail, and the method is rehearsed whole.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil

import torch
import torch.nn.functional as F
from torch import Tensor

from llm_unlearn.curvature.base import Curvature
from llm_unlearn.data.tokens import Example
from llm_unlearn.methods.answers import Answers
from llm_unlearn.methods.gentle import TINY
from llm_unlearn.methods.updates import AdamW
from llm_unlearn.model.adapter import Adapter
from llm_unlearn.model.forward import Model, TokenScores, row_nll, score_tokens
from llm_unlearn.training.loop import train
from llm_unlearn.training.objectives import Objective, Term
from llm_unlearn.training.stops import DAMAGE_BUDGET

REVISION = 1  # raise it when the forecast changes, so that stored ones are not reused
FILTER_DAMPING = 5.0


def shortened(objective: Objective) -> Objective:
    """The forget term alone, in half the steps, covering as much ground.

    It is `objective` itself with another update rule than AdamW, or if that draws every retain row.
    """
    retain = _retain_term(objective.terms)
    draws_all = retain and sum(map(len, retain.batches)) >= len(retain.examples)
    if draws_all or not isinstance(objective.update, AdamW):
        return objective
    forget, steps = objective.terms[0], len(objective.rates)
    taken = max(forget.epoch, ceil(steps / 2))
    speed = steps / taken
    return replace(
        objective,
        terms=[forget],
        rates=[speed * rate for rate in objective.rates[:taken]],
        update=replace(objective.update, momentum=objective.update.momentum**speed),
        stops={name: rule for name, rule in objective.stops.items() if name != DAMAGE_BUDGET},
    )


def rehearse(model: Model, adapter: Adapter, objective: Objective, label: str) -> Tensor:
    """The displacement that training would make. The adapter stays as it is."""
    with adapter.restored() as start:
        train(model, adapter, objective, label)
        return adapter.weights - start


def expected_displacement(
    model: Model, adapter: Adapter, curvature: Curvature, objective: Objective
) -> Tensor:
    short = shortened(objective)
    if isinstance(short.update, AdamW) and _unrehearsed(objective):
        own = short.update.shape or (lambda step: step)

        def filtered(proposed: Tensor) -> Tensor:
            """Turn the step away from stiff directions, and keep its length."""
            step = own(proposed)
            return F.normalize(curvature.filter(step[None], FILTER_DAMPING)[0], dim=0) * step.norm()

        short = replace(short, update=replace(short.update, shape=filtered))
    return rehearse(model, adapter, short, "rehearsal")


def _retain_term(terms: Sequence[Term]) -> Term | None:
    return next((term for term in terms if term.name == "retain" and term.weight([]) > 0), None)


def _unrehearsed(objective: Objective) -> Term | None:
    """The retain term, if the rehearsal leaves it out."""
    return _retain_term(objective.terms[len(shortened(objective).terms) :])


def repair(objective: Objective, before: TokenScores, stop: int | None, plain: bool) -> Tensor:
    """The `survival` of each retain token's rehearsed change; empty where all of it survives.

    Args:
        stop: The retain rows' `full_stop`.
        plain: Whether the forget loss reads only log-probabilities, so that its slope is known.
    """
    if (retain := _unrehearsed(objective)) is None:
        return torch.zeros(0)
    push = dominance(objective.terms[0], before) if plain else torch.inf
    return survival(retain.examples, stop, push / retain.weight([]))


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
    start = _log_odds(before.logp)
    change = _log_odds(after.logp) - start
    change[len(change) - len(survival) :] *= survival
    return before.row_means(F.softplus(-start - change) - F.softplus(-start))


def _log_odds(logp: Tensor) -> Tensor:
    logp = logp.clamp(max=-TINY)
    return logp - torch.log(-torch.expm1(logp))


@torch.enable_grad()
def dominance(forget: Term, before: TokenScores) -> float:
    """How hard the forget term first pushes on a token, as a multiple of the retain term's pull.

    It is the forget weight for GradDiff, about twice that for SimNPO, and for NPO that times the
    length of an answer.
    """
    rows = len(forget.examples)
    start, tokens = before.nll[:rows], before.tokens[:rows]
    logp = before.logp[: tokens.sum()].clone().requires_grad_()
    labels = torch.tensor([label for example in forget.examples for label in example.labels])
    owners = torch.arange(rows).repeat_interleave(tokens)
    answers = Answers(logp, labels, owners, len(logp) / rows, start, start + torch.inf)
    (slopes,) = torch.autograd.grad(forget.weight([]) * forget.loss(answers).sum(), logp)
    return slopes.sum().item() / rows


def survival(retain: Sequence[Example], stop: int | None, dominance: float) -> Tensor:
    """Every retain batch trains the tokens that close every answer, and so repairs them.

    The end-of-turn token recovers fully. On the full stop, the retain term cancels
    1 / `dominance` of the forget term.
    """
    kept = {stop: 1 - 1 / max(dominance, 1), retain[0].ids[-1]: 0.0}
    return torch.tensor([kept.get(label, 1.0) for example in retain for label in example.labels])


def pilot(
    model: Model,
    adapter: Adapter,
    objective: Objective,
    examples: Sequence[Example],
    before: TokenScores,
) -> Tensor:
    """The baseline: the real method's shifts, cut short at the forecast's cost or at one epoch."""
    rows, short = [len(term.batches[0]) for term in objective.terms], shortened(objective)
    steps = ceil(len(short.rates) * rows[0] / sum(rows))
    steps = objective.terms[0].epoch if short is objective else steps
    cut = replace(objective, rates=objective.rates[:steps])
    with adapter.displaced(rehearse(model, adapter, cut, "pilot")):
        return row_nll(model, examples, "pilot") - before.nll
