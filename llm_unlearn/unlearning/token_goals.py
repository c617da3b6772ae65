"""The goals of `erase`: what a model retrained without the rows would predict at their tokens.

They need no holdout rows. The constants were fitted to retrained models of three data sets: other
TOFU authors than the reported ones, the quickstart, and other support chats than the shipped ones.
"""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from llm_unlearn.data.draws import evenly_spaced
from llm_unlearn.data.tokens import Example
from llm_unlearn.methods.erase import log_odds
from llm_unlearn.methods.loss_batch import TeacherTargets
from llm_unlearn.model.adapter import Adapter
from llm_unlearn.model.forward import Model, row_nll, score_tokens
from llm_unlearn.unlearning.goals import Goals
from llm_unlearn.unlearning.ngrams import with_retain_phrases
from llm_unlearn.unlearning.stock_phrases import stock_labels
from llm_unlearn.unlearning.targets import floor_nll, teacher_targets

# A retrained model's log-odds of a label go with these shares of the naive model's and of those
# under half of the adapter. Its other guesses are the latter's, sharpened.
OF_NAIVE, OF_HALF, SHARPENING = 0.45, 1.3, 1.4
STOCK_LOGP = -0.01
RETAIN_ROWS = 32  # that show how well the model has memorised, and later whether it is damaged
MEMORISED, HALF_LEARNED = 0.25, 0.5  # their NLL


def token_goals(
    model: Model,
    adapter: Adapter,
    forget: Sequence[Example],
    retain: Sequence[Example],
    reference: Sequence[TeacherTargets],
    holdout: Sequence[Example],
) -> Goals:
    """Return each forget row's goal and the targets of its tokens.

    Args:
        reference: The targets of a model that never saw the rows, which replace the estimate.
        holdout: Rows that were never trained on, which replace `overconfidence`.
    """
    expected = naive_logp(model, adapter, forget, retain)
    novelty = [-torch.expm1(logp) for logp in expected]
    sample_nll = row_nll(model, evenly_spaced(retain, RETAIN_ROWS))
    retain_nll = sample_nll.mean().item()
    by_heart = min(max((HALF_LEARNED - retain_nll) / (HALF_LEARNED - MEMORISED), 0), 1)
    goals = partial(Goals, novelty=novelty, by_heart=by_heart, retain_nll=sample_nll)
    if reference:
        return goals(floor_nll(reference), "the reference model", reference)
    if holdout:
        unseen = _row_nll(naive_logp(model, adapter, holdout, retain)).mean().item()
        factor, source = row_nll(model, holdout).mean().item() / unseen, "the holdout rows"
    else:
        factor, source = overconfidence(retain_nll), "the base model"
    nll = factor * _row_nll(expected)

    with adapter.scaled(model, 0.5) as halved:
        half = teacher_targets(halved, forget)
    targets = [
        TeacherTargets(
            _shifted_to(OF_NAIVE * log_odds(logp) + OF_HALF * log_odds(own.floor), goal),
            own.top_k_ids,
            F.normalize(own.top_k_probs**SHARPENING, p=1),
        )
        for logp, own, goal in zip(expected, half, nll, strict=True)
    ]
    return goals(nll, source, targets)


def naive_logp(
    model: Model, adapter: Adapter, rows: Sequence[Example], retain: Sequence[Example]
) -> list[Tensor]:
    """The labels' log-probabilities under the base model, with the retain rows' phrases."""
    with adapter.scaled(model, 0) as base:
        scores = score_tokens(base, rows, "goals")
    mixed = with_retain_phrases(scores.logp.split(scores.tokens.tolist()), rows, retain)
    return list(map(_with_stock, mixed, rows, stock_labels(rows, retain), strict=True))


def overconfidence(retain_nll: float) -> float:
    """A fine-tuned model's NLL on unseen rows, as a multiple of their naive NLL.

    A model that has learned its rows a little predicts others better than the naive one. A model
    that knows them by heart is sure of itself, and so more wrong.
    """
    return max(1.2 - 0.6 * retain_nll, 0.83)


def _with_stock(logp: Tensor, row: Example, stock: set[int]) -> Tensor:
    """A row's log-probabilities, with its stock labels all but certain."""
    return torch.where(torch.tensor(row.label_mask(stock)), logp.clamp(min=STOCK_LOGP), logp)


def _row_nll(logp: Sequence[Tensor]) -> Tensor:
    return torch.stack([-row.mean() for row in logp]).double()


def _shifted_to(odds: Tensor, nll: Tensor) -> Tensor:
    """The log-probabilities of `odds` + c, with c found by bisection so that their mean is −nll."""
    low, high = -100.0, 100.0
    for _ in range(24):
        shift = (low + high) / 2
        low, high = (shift, high) if F.softplus(-odds - shift).mean() > nll else (low, shift)
    return F.logsigmoid(odds + shift)
