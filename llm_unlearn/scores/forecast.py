"""The forecast: rehearse the method's forget term, and read the effect off one forward pass.

At a memorised row the gradient is nearly zero and the damage is of second order, which products
of gradients miss. So the forecast moves the weights, at a quarter of a real run's cost:

1. `rehearse` trains on the forget term alone, in half the steps at twice the rate.
2. The retain curvature filters each step, in place of the repair that retain rows do.
3. One forward pass gives each token's change, less what training on retain rows will undo.

These choices were made on other TOFU authors than those of the reported figures.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from math import ceil

import torch
import torch.nn.functional as F
from torch import Tensor

from llm_unlearn.curvature.base import Curvature
from llm_unlearn.data.tokens import Example
from llm_unlearn.methods.losses import Answers
from llm_unlearn.model.adapter import Adapter
from llm_unlearn.model.forward import Model, TokenScores, row_nll, score_tokens
from llm_unlearn.training.loop import train
from llm_unlearn.training.objectives import Objective, Term

REVISION = 1  # raise it when the forecast changes, so that stored ones are not reused
FILTER_DAMPING = 5.0


def shortened(objective: Objective) -> Objective:
    """The forget term in half the steps, covering as much ground, and with every row seen."""
    forget, steps = objective.terms[0], len(objective.rates)
    epoch = ceil(len(forget.examples) / len(forget.batches[0]))
    taken = max(epoch, ceil(steps / 2))
    speed = steps / taken
    rates = [speed * rate for rate in objective.rates[:taken]]
    return Objective([forget], rates, objective.momentum**speed)


def rehearse(model: Model, adapter: Adapter, objective: Objective, label: str) -> Tensor:
    """The displacement that training would make. The adapter is left as it was."""
    with adapter.restored() as start:
        train(model, adapter, objective, label)
        return adapter.weights - start


def expected_displacement(
    model: Model, adapter: Adapter, curvature: Curvature, objective: Objective
) -> Tensor:
    def filtered(step: Tensor) -> Tensor:
        """Turn the step away from stiff directions, and keep its length."""
        turned = curvature.filter(step[None], FILTER_DAMPING)[0]
        return F.normalize(turned, dim=0) * step.norm()

    return rehearse(model, adapter, replace(shortened(objective), shape=filtered), "rehearsal")


def forecast(
    model: Model,
    adapter: Adapter,
    objective: Objective,
    displacement: Tensor,
    before: TokenScores,
    stop: int | None,
) -> Tensor:
    """The expected rise in NLL of the forget rows and then the retain rows, in nats.

    Args:
        stop: The retain rows' `full_stop`.
    """
    forget, retain = objective.terms
    with adapter.displaced(displacement):
        after = score_tokens(model, [*forget.examples, *retain.examples], "forecast")
    return read_out(before, after, survival(retain.examples, stop, dominance(forget, before)))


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
    start, tokens = before.nll[:rows], before.tokens[:rows].double()
    nll = start.clone().requires_grad_()
    loss = forget.loss(Answers(nll, tokens, start, tokens.mean().item()))
    (slopes,) = torch.autograd.grad(forget.weight * loss.sum(), nll)
    return -slopes.mean().item()


def full_stop(retain: Sequence[Example], decode: Callable[[int], str]) -> int | None:
    """The punctuation that ends most answers, if there is any."""
    ((last, count),) = Counter(example.ids[-2] for example in retain).most_common(1)
    return last if count > len(retain) / 2 and not any(map(str.isalnum, decode(last))) else None


def survival(retain: Sequence[Example], stop: int | None, dominance: float) -> Tensor:
    """Every retain batch trains the tokens that close every answer, and so repairs them.

    The end-of-turn token recovers fully. On the full stop, the retain term cancels
    1 / `dominance` of the forget term.
    """
    kept = {stop: 1 - 1 / max(dominance, 1), retain[0].ids[-1]: 0.0}
    return torch.tensor([kept.get(label, 1.0) for example in retain for label in example.labels])


def pilot(model: Model, adapter: Adapter, objective: Objective, before: TokenScores) -> Tensor:
    """The baseline: each row's shift after the real method, cut short at the forecast's cost."""
    steps = ceil(len(shortened(objective).rates) / len(objective.terms))
    cut = Objective(objective.terms, objective.rates[:steps])
    examples = [example for term in objective.terms for example in term.examples]
    with adapter.displaced(rehearse(model, adapter, cut, "pilot")):
        return row_nll(model, examples, "pilot") - before.nll
