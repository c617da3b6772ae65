"""The published losses.

A loss returns one value a row, and a step minimises their mean over the whole batch. So a batch
may be cut into any micro-batches, on any number of processes, without changing the gradient.

S is an answer's summed NLL and T its length, p a label's probability, and E the mean over the
batch's tokens. A subscript 0 marks the model before unlearning, and sg a constant.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from llm_unlearn.methods.loss_batch import LossBatch, reads


def likelihood(batch: LossBatch) -> Tensor:
    """The batch's NLL, in which every token weighs the same: ΣS / ΣT."""
    return batch.token_mean(-batch.logp)


def ascent(batch: LossBatch) -> Tensor:
    """Gradient ascent, and the forget term of gradient difference (Liu et al., 2022): −ΣS / ΣT."""
    return -likelihood(batch)


def kl(batch: LossBatch) -> Tensor:
    """E KL(p₀ ‖ p), over the vocabulary."""
    ours, start = (each.logits().log_softmax(-1) for each in (batch, batch.reference()))
    return batch.token_mean(F.kl_div(ours, start, log_target=True, reduction="none").sum(-1))


def npo(batch: LossBatch, beta: float = 0.1) -> Tensor:
    """Negative preference optimisation (Zhang et al., 2024): −(2/β) ln σ(β (S − S₀))."""
    return _preference((batch.nll - batch.start_nll) * batch.tokens, beta)


def simnpo(batch: LossBatch, beta: float = 2.5, delta: float = 1.5) -> Tensor:
    """SimNPO (Fan et al., 2024): −(2/β) ln σ(β (S/T − δ)).

    The margin δ is in nats a token. The paper's γ is β·δ.
    """
    return _preference(batch.nll - delta, beta)


@reads("alternative")
def dpo(batch: LossBatch, beta: float = 0.1) -> Tensor:
    """DPO (Rafailov et al., 2023): −(2/β) ln σ(β [(S − S₀) − the same of the other answer])."""
    other = batch.alternative()
    rise = (batch.nll - batch.start_nll) * batch.tokens
    return _preference(rise - (other.nll - other.reference().nll) * other.tokens, beta)


def _preference(margin: Tensor, beta: float) -> Tensor:
    return -2 / beta * F.logsigmoid(beta * margin)


def wga(batch: LossBatch, beta: float = 1.0) -> Tensor:
    """Weighted gradient ascent (Wang et al., 2025): E sg(p^β) ln p."""
    return satimp(batch, beta, beta2=0)


def satimp(batch: LossBatch, beta: float = 1.0, beta2: float = 1.0) -> Tensor:
    """SatImp (Yang et al., 2025): E sg(p^β (1 − p)^β₂) ln p."""
    p = batch.logp.detach().exp()
    return batch.token_mean(p**beta * (1 - p) ** beta2 * batch.logp)


def undial(batch: LossBatch, beta: float = 10.0) -> Tensor:
    """UNDIAL (Dong et al., 2025): E of the cross-entropy to softmax(logits₀ − β at the label)."""
    target = lowered(batch.reference().logits(), batch.labels, beta).softmax(-1)
    return batch.token_mean(F.cross_entropy(batch.logits(), target, reduction="none"))


def ceu(batch: LossBatch) -> Tensor:
    """CE-U (Yang, 2025): E of the cross-entropy to sg(softmax without the label).

    An answer's first token is left out.
    """
    logits = batch.logits()
    target = lowered(logits.detach(), batch.labels, torch.inf).softmax(-1)
    later = batch.owners.diff(prepend=batch.owners[:1] - 1) == 0
    entropies = F.cross_entropy(logits, target, reduction="none")
    return batch.row_sums(entropies * later) / (batch.mean_tokens - 1)


def lowered(logits: Tensor, labels: Tensor, by: float) -> Tensor:
    """A copy of (labels, vocabulary) `logits` with each label's own entry lowered."""
    return logits.scatter_add(1, labels[:, None], logits.new_full((len(labels), 1), -by))


@reads("hidden")
def rmu(batch: LossBatch, steering: float = 2.0) -> Tensor:
    """RMU (Li et al., 2024): the mean square of h − c·u, for a fixed random unit vector u ≥ 0."""
    hidden = batch.hidden()
    direction = torch.rand(hidden.shape[1], generator=torch.Generator().manual_seed(0))
    return _square_error(batch, hidden, steering * F.normalize(direction, dim=0).to(hidden))


@reads("hidden")
def drift(batch: LossBatch) -> Tensor:
    """RMU's retain term: the mean square of h − h₀."""
    return _square_error(batch, batch.hidden(), batch.reference().hidden())


def _square_error(batch: LossBatch, hidden: Tensor, target: Tensor) -> Tensor:
    return batch.row_sums((hidden - target).square().mean(-1)) / batch.tokens


def pdu(batch: LossBatch) -> Tensor:
    """Primal-dual unlearning (Entesari et al., 2025): E (largest logit − mean logit)²."""
    logits = batch.logits()
    return batch.token_mean((logits.amax(-1) - logits.mean(-1)).square())
