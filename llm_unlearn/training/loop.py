"""The one training loop: AdamW without weight decay, gradients clipped at norm 1."""

from collections.abc import Callable
from contextlib import nullcontext
from statistics import fmean

import torch
from torch import Tensor

from llm_unlearn.errors import Interrupted, NumericalError
from llm_unlearn.methods.losses import Answers
from llm_unlearn.model.adapter import Adapter
from llm_unlearn.model.forward import Model, my_batches, predict
from llm_unlearn.runtime import processes
from llm_unlearn.runtime.progress import log, progress
from llm_unlearn.training.checkpoints import Checkpoint
from llm_unlearn.training.objectives import Objective, Term

MAX_GRADIENT_NORM = 1.0

History = list[dict[str, float]]


def train(
    model: Model,
    adapter: Adapter,
    objective: Objective,
    label: str = "",
    checkpoint: Checkpoint | None = None,
) -> History:
    """Train the adapter in place. Returns each step's losses and NLLs, before its update."""
    weights = adapter.weights
    weights.grad = adapter.gradient
    optimizer = torch.optim.AdamW(
        [weights], betas=(objective.momentum, 0.999), weight_decay=0.0, fused=True
    )
    history: History = []
    if checkpoint and (state := checkpoint.load()):
        weights.copy_(state["weights"])
        optimizer.load_state_dict(state["optimizer"])
        history = state["history"]
        log.info("%s: resuming after step %d", label, len(history))

    steps = len(objective.rates)
    with (
        checkpoint.deferring_term() if checkpoint else nullcontext(),
        progress(label, steps, "step", done=len(history)) as bar,
    ):
        for step in range(len(history), steps):
            figures = accumulate_gradient(model, adapter, objective.terms, step)
            norm = torch.nn.utils.clip_grad_norm_(weights, MAX_GRADIENT_NORM)
            figures = {"step": step, **figures, "gradient_norm": norm.item()}
            _require_finite(figures, label)
            optimizer.param_groups[0]["lr"] = objective.rates[step]
            _update(weights, optimizer, objective.shape)
            history.append(figures)
            bar.update()
            if checkpoint:
                _keep(checkpoint, weights, optimizer, history)
    return history


@torch.enable_grad()
def accumulate_gradient(
    model: Model, adapter: Adapter, terms: list[Term], step: int
) -> dict[str, float]:
    """Leave one step's gradient, over all processes, in `adapter.gradient`.

    The rows of all terms share micro-batches. Returns each term's loss and mean NLL.
    """
    draws = [(which, row) for which, term in enumerate(terms) for row in term.batches[step]]
    examples = [terms[which].examples[row] for which, row in draws]
    totals = torch.zeros(len(terms), 2, dtype=adapter.weights.dtype, device=model.device)
    adapter.gradient.zero_()
    for members, batch in my_batches(model, examples):
        prediction = predict(model, batch)
        nll, tokens = prediction.nll, prediction.tokens
        shares = []
        for which, term in enumerate(terms):
            places = [at for at, member in enumerate(members) if draws[member][0] == which]
            rows = [draws[members[at]][1] for at in places]
            shares.append(_share(term, term.batches[step], rows, nll[places], tokens[places]))
            totals[which] += shares[-1].detach()
        del prediction  # the logits are the largest tensor, and the backward pass needs none
        torch.stack([t.weight * s[0] for t, s in zip(terms, shares, strict=True)]).sum().backward()
    processes.add_up(adapter.gradient)
    return {
        f"{term.name}_{kind}": value
        for term, values in zip(terms, processes.add_up(totals).tolist(), strict=True)
        for kind, value in zip(("loss", "nll"), values, strict=True)
    }


def _share(term: Term, batch: list[int], rows: list[int], nll: Tensor, tokens: Tensor) -> Tensor:
    """What `rows` add to the mean loss and the mean NLL of their whole `batch`."""
    start = nll.detach() if term.start_nll is None else term.start_nll[rows].to(nll)
    mean_tokens = fmean(len(term.examples[row].labels) for row in batch)
    loss = term.loss(Answers(nll, tokens, start, mean_tokens))
    return torch.stack([loss.sum(), nll.sum()]) / len(batch)


def _update(
    weights: Tensor, optimizer: torch.optim.Optimizer, shape: Callable[[Tensor], Tensor] | None
) -> None:
    if shape is None:
        optimizer.step()
        return
    before = weights.clone()
    optimizer.step()
    weights.copy_(before + shape(weights - before))


def _require_finite(figures: dict[str, float], label: str) -> None:
    if not torch.tensor(list(figures.values())).isfinite().all():
        raise NumericalError(
            f"{label or 'Training'} diverged at step {figures['step']}: the loss or its gradient "
            "is not finite. Lower the learning rate or the forget weight."
        )


def _keep(
    checkpoint: Checkpoint, weights: Tensor, optimizer: torch.optim.Optimizer, history: History
) -> None:
    """Save if any process has had TERM or finds it time; after TERM, stop them all."""
    votes = torch.tensor([checkpoint.terminated, checkpoint.is_due()], device=weights.device)
    stop, due = processes.add_up(votes.int()).tolist()
    if stop or due:
        state = {"weights": weights, "optimizer": optimizer.state_dict(), "history": history}
        checkpoint.save(state)
    if stop:
        raise Interrupted(
            f"Stopped by TERM with a checkpoint after step {len(history)}. "
            "Run the same command to resume."
        )
