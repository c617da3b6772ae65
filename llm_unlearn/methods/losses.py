"""The published losses.

A loss returns one value a row, and a step minimises their mean over the whole batch. So a batch
may be cut into any micro-batches, on any number of processes, without changing the gradient.

S is an answer's summed NLL and T its length, p a label's probability, and E the mean over the
batch's tokens. A subscript 0 marks the model before unlearning, and sg a constant.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from llm_unlearn.methods.answers import Answers


def likelihood(answers: Answers) -> Tensor:
    """The batch's NLL, in which every token weighs the same: ΣS / ΣT."""
    return answers.token_mean(-answers.logp)


def ascent(answers: Answers) -> Tensor:
    """Gradient ascent, and the forget term of gradient difference (Liu et al., 2022): −ΣS / ΣT."""
    return -likelihood(answers)


def kl(answers: Answers) -> Tensor:
    """E KL(p₀ ‖ p), over the vocabulary."""
    ours, start = (each.logits().log_softmax(-1) for each in (answers, answers.start()))
    return answers.token_mean(F.kl_div(ours, start, log_target=True, reduction="none").sum(-1))


def npo(answers: Answers, beta: float) -> Tensor:
    """Negative preference optimisation (Zhang et al., 2024): −(2/β) ln σ(β (S − S₀))."""
    return _preference((answers.nll - answers.start_nll) * answers.tokens, beta)


def simnpo(answers: Answers, beta: float, delta: float) -> Tensor:
    """SimNPO (Fan et al., 2024): −(2/β) ln σ(β (S/T − δ)).

    The margin δ is in nats a token. The paper's γ is β·δ.
    """
    return _preference(answers.nll - delta, beta)


def dpo(answers: Answers, beta: float) -> Tensor:
    """DPO (Rafailov et al., 2023): −(2/β) ln σ(β [(S − S₀) − the same of the other answer])."""
    other = answers.alternative()
    rise = (answers.nll - answers.start_nll) * answers.tokens
    return _preference(rise - (other.nll - other.start().nll) * other.tokens, beta)


def _preference(margin: Tensor, beta: float) -> Tensor:
    return -2 / beta * F.logsigmoid(beta * margin)


def wga(answers: Answers, beta: float) -> Tensor:
    """Weighted gradient ascent (Wang et al., 2025): E sg(p^β) ln p."""
    return satimp(answers, beta, beta2=0)


def satimp(answers: Answers, beta: float, beta2: float) -> Tensor:
    """SatImp (Yang et al., 2025): E sg(p^β (1 − p)^β₂) ln p."""
    p = answers.logp.detach().exp()
    return answers.token_mean(p**beta * (1 - p) ** beta2 * answers.logp)


def undial(answers: Answers, beta: float) -> Tensor:
    """UNDIAL (Dong et al., 2025): E of the cross-entropy to softmax(logits₀ − β at the label)."""
    target = lowered(answers.start().logits(), answers.labels, beta).softmax(-1)
    return answers.token_mean(F.cross_entropy(answers.logits(), target, reduction="none"))


def ceu(answers: Answers) -> Tensor:
    """CE-U (Yang, 2025): E of the cross-entropy to sg(softmax without the label).

    An answer's first token is left out.
    """
    logits = answers.logits()
    target = lowered(logits.detach(), answers.labels, torch.inf).softmax(-1)
    later = answers.owners.diff(prepend=answers.owners[:1] - 1) == 0
    entropies = F.cross_entropy(logits, target, reduction="none")
    return answers.row_sums(entropies * later) / (answers.mean_tokens - 1)


def lowered(logits: Tensor, labels: Tensor, by: float) -> Tensor:
    """A copy of (labels, vocabulary) `logits` with each label's own entry lowered."""
    return logits.scatter_add(1, labels[:, None], logits.new_full((len(labels), 1), -by))


def rmu(answers: Answers, steering: float) -> Tensor:
    """RMU (Li et al., 2024): the mean square of h − c·u, for a fixed random unit vector u ≥ 0."""
    hidden = answers.hidden()
    direction = torch.rand(hidden.shape[1], generator=torch.Generator().manual_seed(0))
    return _square_error(answers, hidden, steering * F.normalize(direction, dim=0).to(hidden))


def drift(answers: Answers) -> Tensor:
    """RMU's retain term: the mean square of h − h₀."""
    return _square_error(answers, answers.hidden(), answers.start().hidden())


def _square_error(answers: Answers, hidden: Tensor, target: Tensor) -> Tensor:
    return answers.row_sums((hidden - target).square().mean(-1)) / answers.tokens


def pdu(answers: Answers) -> Tensor:
    """Primal-dual unlearning (Entesari et al., 2025): E (largest logit − mean logit)²."""
    logits = answers.logits()
    return answers.token_mean((logits.amax(-1) - logits.mean(-1)).square())
