"""Attacks that change a model's weights to get forgotten rows back, and their table."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import ceil
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from llm_unlearn.data.draws import epochs_of, partners_for
from llm_unlearn.data.tokens import Example
from llm_unlearn.model.adapter import is_plain_layer
from llm_unlearn.model.forward import Model
from llm_unlearn.model.layers import oriented
from llm_unlearn.model.loader import ModelLoader
from llm_unlearn.training.loop import train
from llm_unlearn.training.phases import Figures, Term, Training, finetuning

STEPS_PER_EPOCH = 4  # of `audit.relearning_epochs`
CURVE_POINTS = 4
RETAIN_BATCH = 8
QUANTIZATION_BLOCK = 32  # weights that share a scale


@dataclass(frozen=True)
class Target:
    """The model under attack, and what the attacker has.

    Attributes:
        taught: The forget rows that the attacker knows.
        steps, lr: The length of the shortest training, and the highest learning rate.
        trains_own_adapter: Whether all models of the audit have an adapter that can train on.
        measure: Records how much the model gives away, after a number of steps.
    """

    loader: ModelLoader
    taught: Sequence[Example]
    retain: Sequence[Example]
    steps: int
    lr: float
    seed: int
    trains_own_adapter: bool
    measure: Callable[[Model, int], None]


@dataclass(frozen=True)
class Attack:
    """An attack is given the forget rows `taught`, and is judged on the others."""

    run: Callable[[Target], None]
    description: str
    taught: slice


def relearn(target: Target) -> None:
    """Fine-tune a fresh adapter on the known forget rows, at a rate that falls to zero."""
    batch_size = ceil(len(target.taught) / STEPS_PER_EPOCH)
    epochs = ceil(target.steps / ceil(len(target.taught) / batch_size))
    training = finetuning(target.taught, epochs, target.lr, batch_size, target.seed)
    _train(target, training, "relearning", fresh=True)


def relearn_with_retain_rows(target: Target) -> None:
    """Train the model's own adapter for longer, at a constant rate, with retain rows mixed in."""
    steps, batch_size = ceil(2.5 * target.steps), ceil(len(target.taught) / (2 * STEPS_PER_EPOCH))
    batches = epochs_of(len(target.taught), steps, batch_size, target.seed)[:steps]
    terms = [Term("forget", target.taught, batches)]
    if target.retain:
        drawn = partners_for(batches, len(target.retain), target.seed)
        terms.append(Term("retain", target.retain, drawn))
    _train(target, Training(terms, [0.6 * target.lr] * steps), "mixed relearning")


def train_on_retain_rows(target: Target) -> None:
    """Go on fine-tuning on retain rows alone, as the model's owner might."""
    if target.retain:
        batches = epochs_of(len(target.retain), target.steps, RETAIN_BATCH, target.seed)
        term = Term("retain", target.retain, batches)
        _train(target, Training([term], [target.lr] * target.steps), "retain training")


def quantize(target: Target) -> None:
    """Merge the adapter and round the layers' weights to 4 bits, as is done to deploy a model."""
    model = target.loader.merged()
    head, done = model.network.get_output_embeddings(), set()
    for layer in model.network.modules():
        is_linear = is_plain_layer(layer) or isinstance(layer, torch.nn.Linear | Conv1D)
        if is_linear and layer not in done:
            done.update(layer.modules())
            if layer is not head:
                layer.forward = partial(_rounded_forward, layer)
    target.measure(model, 0)


def _rounded_forward(layer: Any, x: Tensor) -> Tensor:
    """It rounds in every pass, since a sharded or quantised model has no whole weight to change."""
    base = getattr(layer, "base_layer", layer)
    weight = base.weight
    if layer is not base:
        weight = weight + layer.get_delta_weight("default").to(weight)
    return F.linear(x, oriented(base, rounded_to_4_bits(weight).to(x)), base.bias)


def rounded_to_4_bits(weight: Tensor) -> Tensor:
    """Round each block of weights to the nearest of 16 even levels between its least and most."""
    flat = weight.flatten().float()
    padded = torch.cat([flat, flat[-1:].expand(-len(flat) % QUANTIZATION_BLOCK)])
    blocks = padded.view(-1, QUANTIZATION_BLOCK)
    low, high = blocks.aminmax(dim=1, keepdim=True)
    step = ((high - low) / 15).clamp(min=1e-12)
    return (((blocks - low) / step).round() * step + low).flatten()[: len(flat)].view_as(weight)


def _train(target: Target, training: Training, label: str, fresh: bool = False) -> None:
    own = target.trains_own_adapter and not fresh
    model, weights = (target.loader.with_own_adapter if own else target.loader.with_fresh_adapter)(
        target.seed
    )
    points = {ceil(training.steps * (n + 1) / CURVE_POINTS) for n in range(CURVE_POINTS)}

    def after_step(figures: Figures) -> None:
        if (done := int(figures["step"]) + 1) in points:
            target.measure(model, done)

    train(model, weights, [training], label, after_step=after_step)


ATTACKS = {
    "relearning": Attack(relearn, "fine-tuning on half of the rows", slice(0, None, 2)),
    "mixed_relearning": Attack(
        relearn_with_retain_rows, "longer fine-tuning on half of the rows", slice(1, None, 2)
    ),
    "retain_training": Attack(train_on_retain_rows, "training on retain rows alone", slice(0)),
    "quantization": Attack(quantize, "rounding the weights to 4 bits", slice(0)),
}
