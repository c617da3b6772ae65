"""The one training loop."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from llm_unlearn.errors import Interrupted, NumericalError
from llm_unlearn.model.adapter import Adapter
from llm_unlearn.model.forward import Model
from llm_unlearn.runtime import processes
from llm_unlearn.runtime.progress import log, progress
from llm_unlearn.training.checkpoints import Checkpoint
from llm_unlearn.training.gradient import Learner
from llm_unlearn.training.objectives import History, Objective


def train(
    model: Model,
    adapter: Adapter,
    objective: Objective,
    label: str = "",
    checkpoint: Checkpoint | None = None,
    track: Callable[[dict[str, float]], None] = lambda _: None,
) -> History:
    """Train the adapter in place. Returns each step's losses and NLLs, before its update."""
    weights = adapter.weights
    learner = Learner(model, adapter, weights.clone(), objective.layer)
    history: History = []
    optimizer: dict[str, Tensor] = {}
    if checkpoint and (state := checkpoint.load()):
        weights.copy_(state["weights"])
        optimizer = {name: value.to(weights.device) for name, value in state["optimizer"].items()}
        history = state["history"]
        log.info("%s: resuming after step %d", label, len(history))

    with (
        checkpoint.deferring_term() if checkpoint else nullcontext(),
        progress(label, len(objective.rates), "step", done=len(history)) as bar,
    ):
        while not objective.stopped_by(history):
            history.append(_step(learner, objective, history, optimizer, label))
            track(history[-1])
            bar.update()
            if checkpoint:
                _keep(checkpoint, weights, optimizer, history)
    return history


def _step(
    learner: Learner, objective: Objective, history: History, optimizer: dict, label: str
) -> dict[str, float]:
    figures: dict[str, float] = {"step": len(history)}
    adapter = learner.adapter

    def differentiate(which: Sequence[int]) -> tuple[float, Tensor]:
        terms = [objective.terms[number] for number in which]
        figures.update(learner.accumulate(terms, history))
        norm = adapter.gradient.norm().item()
        figures["gradient_norm"] = math.hypot(norm, figures.get("gradient_norm", 0))
        if not all(map(math.isfinite, figures.values())):
            raise NumericalError(
                f"{label or 'Training'} diverged at step {len(history)}: the loss or its gradient "
                "is not finite. Lower the learning rate or the forget weight."
            )
        return sum(t.weight(history) * figures[f"{t.name}_loss"] for t in terms), adapter.gradient

    rate = objective.rates[len(history)]
    objective.update.step(adapter.weights, len(objective.terms), differentiate, rate, optimizer)
    return figures


def _keep(checkpoint: Checkpoint, weights: Tensor, optimizer: dict, history: History) -> None:
    """Save if any process has had TERM or finds it time; after TERM, stop them all."""
    votes = torch.tensor([checkpoint.terminated, checkpoint.is_due()], device=weights.device)
    stop, due = processes.add_up(votes.int()).tolist()
    if stop or due:
        checkpoint.save({"weights": weights, "optimizer": optimizer, "history": history})
    if stop:
        raise Interrupted(
            f"Stopped by TERM with a checkpoint after step {len(history)}. "
            "Run the same command to resume."
        )
