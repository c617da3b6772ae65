"""The one training loop, which runs a list of phases."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext

from llm_unlearn.errors import NumericalError
from llm_unlearn.model.cuda_graphs import Graphs
from llm_unlearn.model.forward import Model
from llm_unlearn.model.trainable import Trainable
from llm_unlearn.runtime.progress import log, progress
from llm_unlearn.training.checkpoints import Checkpoint
from llm_unlearn.training.gradient import backward
from llm_unlearn.training.phases import Edit, Figures, History, Phase, Training, steps_of


def train(
    model: Model,
    weights: Trainable,
    phases: Sequence[Phase],
    label: str = "",
    checkpoint: Checkpoint | None = None,
    after_step: Callable[[Figures], None] = lambda _: None,
    after_epoch: Callable[[int], None] = lambda _: None,
) -> History:
    """Run the phases in order, changing `weights` in place. They share one optimizer.

    The reference model of every loss is `model` as it is now, before any phase.

    Args:
        after_epoch: Is given the number of steps so far. The last step counts as an epoch's end.

    Returns:
        Each step's losses and NLLs, from before its update.
    """
    reference = weights.reference(model)
    graphs = Graphs(model, list(weights.parameters.values()))
    history = checkpoint.load(weights) if checkpoint else []
    certain, is_reported = sum(phase.steps for phase in phases if not phase.is_needed), False
    if history:
        log.info("%s: resuming after step %d", label, len(history))
    with (
        checkpoint.deferring_sigterm() if checkpoint else nullcontext(),
        progress(label, certain, "step", done=len(history)) as bar,
    ):
        for number, phase in enumerate(phases):
            own = steps_of(history, number)
            if phase.is_needed:
                is_past = history and history[-1]["phase"] > number  # before a checkpoint
                if not own and (is_past or not phase.is_needed(history)):
                    continue
                bar.total += phase.steps
            while not phase.stopped_by(own):
                if isinstance(phase, Edit):
                    figures = phase.apply()
                else:
                    figures = _gradient_step(model, reference, weights, phase, own, graphs)
                _require_finite(figures, f"{label or 'Training'} diverged at step {len(history)}")
                own.append({"step": len(history), "phase": number, **figures})
                history.append(own[-1])
                after_step(own[-1])
                if is_reported := phase.ends_epoch(len(own)):
                    after_epoch(len(history))
                bar.update()
                if checkpoint:
                    checkpoint.save_if_due(weights, history)
    if not is_reported:
        after_epoch(len(history))
    return history


def _require_finite(figures: Figures, event: str) -> None:
    if not all(map(math.isfinite, figures.values())):
        raise NumericalError(
            f"{event}: the loss or its gradient is not finite. Lower finetune.lr or, whichever the "
            "method has, unlearn.lr, forget_weight, pace or repair_lr; or set model.dtype=float32."
        )


def _gradient_step(
    model: Model,
    reference: Callable[[], Model],
    weights: Trainable,
    phase: Training,
    history: History,
    graphs: Graphs,
) -> Figures:
    figures = {"gradient_norm": 0.0}

    def backward_through(names: Sequence[str]) -> float:
        terms = [term for term in phase.terms if term.name in names]
        figures.update(backward(model, weights, terms, history, reference, phase.layer, graphs))
        norm = weights.gradient_norm().item()
        figures["gradient_norm"] = math.hypot(norm, figures["gradient_norm"])
        return sum(term.weight(history) * figures[f"{term.name}_loss"] for term in terms)

    names = [term.name for term in phase.terms]
    phase.update.step(weights, names, backward_through, phase.rates[len(history)])
    return figures
