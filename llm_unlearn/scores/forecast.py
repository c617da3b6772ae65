"""The forecast: rehearse the method's forget term, and read the effect off one forward pass.

At a memorised row the gradient is nearly zero and the damage is of second order, which products
of gradients miss. So the forecast moves the weights, at a quarter of a real run's cost:

1. `rehearse` trains on the forget term alone, in half the steps at twice the rate.
2. The retain curvature filters each step, in place of the repair that retain rows do.
3. One forward pass gives each token's change, less what training on retain rows will undo.

Natural steps are cheap and need no stand-in, so their forget term is rehearsed as it is.
These choices were made on other TOFU authors than those of the reported figures.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from llm_unlearn.curvature.base import Curvature
from llm_unlearn.data.tokens import Example
from llm_unlearn.methods.answers import Answers
from llm_unlearn.methods.updates import AdamW, Natural
from llm_unlearn.model.adapter import Adapter
from llm_unlearn.model.forward import Model, TokenScores, row_nll, score_tokens
from llm_unlearn.training.loop import train
from llm_unlearn.training.objectives import Objective, Term
from llm_unlearn.training.stops import DAMAGE_BUDGET

REVISION = 1  # raise it when the forecast changes, so that stored ones are not reused
FILTER_DAMPING = 5.0
LASTING = 0.7  # of the fall that a natural step aims at in a retain row, what it keeps


def shortened(objective: Objective) -> Objective:
    """The forget term alone. With AdamW, in half the steps, covering as much ground."""
    forget, steps = objective.terms[0], len(objective.rates)
    stops = {name: rule for name, rule in objective.stops.items() if name != DAMAGE_BUDGET}
    alone = replace(objective, terms=[forget], stops=stops)
    if not isinstance(objective.update, AdamW):
        return alone
    epoch = ceil(len(forget.examples) / len(forget.batches[0]))
    taken = max(epoch, ceil(steps / 2))
    speed = steps / taken
    update = replace(objective.update, momentum=objective.update.momentum**speed)
    return replace(alone, rates=[speed * rate for rate in objective.rates[:taken]], update=update)


def rehearse(
    model: Model, adapter: Adapter, objective: Objective, label: str
) -> tuple[Tensor, int]:
    """The displacement that training would make, and in how many steps. The adapter stays."""
    with adapter.restored() as start:
        steps = len(train(model, adapter, objective, label))
        return adapter.weights - start, steps


def expected_displacement(
    model: Model, adapter: Adapter, curvature: Curvature, objective: Objective
) -> tuple[Tensor, int]:
    short = shortened(objective)
    if isinstance(short.update, AdamW) and _retain_term(objective):
        own = short.update.shape or (lambda step: step)

        def filtered(proposed: Tensor) -> Tensor:
            """Turn the step away from stiff directions, and keep its length."""
            step = own(proposed)
            return F.normalize(curvature.filter(step[None], FILTER_DAMPING)[0], dim=0) * step.norm()

        short = replace(short, update=replace(short.update, shape=filtered))
    return rehearse(model, adapter, short, "rehearsal")


def _retain_term(objective: Objective) -> Term | None:
    return next((term for term in objective.terms if term.name == "retain"), None)


class Repair(NamedTuple):
    """What training on retain rows will do to them.

    Attributes:
        survival: The part of each retain token's change that it will leave.
        gain: The share of each retain row's NLL that it will remove.
    """

    survival: Tensor
    gain: Tensor


def repair(
    objective: Objective, steps: int, before: TokenScores, stop: int | None, plain: bool
) -> Repair:
    """The repair in a run of `steps` steps.

    Args:
        stop: The retain rows' `full_stop`.
        plain: Whether the forget loss reads only log-probabilities, so that its slope is known.
    """
    nothing, retain = torch.zeros(0), _retain_term(objective)
    if retain is None:
        return Repair(nothing, nothing)
    if isinstance(objective.update, Natural):
        draws = sum(map(len, retain.batches[:steps])) / len(retain.examples)
        aim, nll = objective.update.aims[1], before.nll[-len(retain.examples) :]
        share = min(objective.rates[0] * aim.share, aim.most / max(nll.mean().item(), 1e-9))
        return Repair(nothing, torch.full_like(nll, 1 - (1 - LASTING * min(share, 1)) ** draws))
    push = dominance(objective.terms[0], before) if plain else torch.inf
    return Repair(survival(retain.examples, stop, push), nothing)


def forecast(
    model: Model,
    adapter: Adapter,
    examples: Sequence[Example],
    displacement: Tensor,
    before: TokenScores,
    repair: Repair,
) -> Tensor:
    """The expected rise in NLL of `examples`, the forget rows and then the retain rows, in nats."""
    with adapter.displaced(displacement):
        rise = read_out(before, score_tokens(model, examples, "forecast"), repair.survival)
    return rise - (before.nll + rise) * F.pad(repair.gain, (len(rise) - len(repair.gain), 0))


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
    logp = logp.clamp(max=-1e-6)  # float32 cannot tell probabilities nearer to 1 apart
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
    """The baseline: each row's shift after the real method, cut short at the forecast's cost."""
    rows = [len(term.batches[0]) for term in objective.terms]
    steps = ceil(len(shortened(objective).rates) * rows[0] / sum(rows))
    cut = replace(objective, rates=objective.rates[:steps])
    with adapter.displaced(rehearse(model, adapter, cut, "pilot")[0]):
        return row_nll(model, examples, "pilot") - before.nll
