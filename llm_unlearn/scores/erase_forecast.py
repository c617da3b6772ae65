"""The forecast for `erase`: one pass of its edits and one forward pass, with no repair.

The first pass over the forget rows does nearly all that the edits do to retain rows. The repair,
which takes most of a real run's time, is replaced by two constants.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from llm_unlearn.data.tokens import Example
from llm_unlearn.methods.erase import log_odds
from llm_unlearn.model.forward import TokenScores, score_tokens
from llm_unlearn.unlearning.config import MethodConfig
from llm_unlearn.unlearning.editor import Editor
from llm_unlearn.unlearning.erase import edit_batches, repair_draws
from llm_unlearn.unlearning.goals import Goals

SURVIVAL = 0.2  # the share of the edits' change of a token's log-odds that outlasts the repair
GAIN = 0.9  # the log-odds that a token gains each time the repair draws its row


def first_pass(config: MethodConfig, editor: Editor) -> Tensor:
    """The flat displacement that the first pass of edits would make."""
    batches = edit_batches(config, editor.inputs, editor.inputs.seed)
    return editor.displacement(batches[: len(batches) // config.epochs])


def forecast(
    config: MethodConfig,
    editor: Editor,
    forget: Sequence[Example],
    retain: Sequence[Example],
    displacement: Tensor,
    before: TokenScores,
) -> Tensor:
    """The expected rise in NLL of the forget rows and then the retain rows, in nats."""
    inputs = editor.inputs
    assert inputs.goals
    with inputs.adapter.displaced(displacement):
        edited = score_tokens(inputs.model, retain, "forecast")
    start, draws = before.logp[-len(edited.logp) :], repair_draws(config, inputs)
    # A forget row's secret in a retain row is not repaired.
    is_repaired = torch.cat(list(map(_is_scored_in, retain, inputs.retain, strict=True)))
    nll = torch.where(is_repaired, after_repair(start, edited.logp, draws), -edited.logp)
    goal = _goal_nll(inputs.goals, inputs.forget, forget)
    return torch.cat([goal, edited.row_means(nll)]) - before.nll


def after_repair(start: Tensor, edited: Tensor, draws: float) -> Tensor:
    """Each retain token's expected NLL, from its log-probabilities before and after the edits."""
    return F.softplus(-torch.lerp(log_odds(start), log_odds(edited), SURVIVAL) - GAIN * draws)


def _is_scored_in(example: Example, other: Example) -> Tensor:
    """For each label of an example, whether another example of the same row scores it too."""
    return torch.tensor(example.label_mask(other.scored))


def _goal_nll(goals: Goals, erased: Sequence[Example], asked: Sequence[Example]) -> Tensor:
    """The goal of each row in `asked`. In `erased`, their prompts may be scored too."""
    floors = (
        teacher.floor[_is_scored_in(whole, row)]
        for row, whole, teacher in zip(asked, erased, goals.teacher, strict=False)
    )
    return torch.stack([-floor.mean() for floor in floors]).double()
