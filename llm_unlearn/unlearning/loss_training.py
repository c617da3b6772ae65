"""The phase of every loss-based method: training on a forget loss and a retain loss."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import ceil

from llm_unlearn.data.draws import epochs_of, partners_for
from llm_unlearn.methods.gentle import hold
from llm_unlearn.model.forward import row_nll
from llm_unlearn.training import stops
from llm_unlearn.training.phases import History, Phase, Term, Training, constant, schedule
from llm_unlearn.training.updates import AdamW
from llm_unlearn.unlearning.config import RETAIN_LOSSES, MethodConfig
from llm_unlearn.unlearning.inputs import MethodInputs


def loss_training(config: MethodConfig, inputs: MethodInputs) -> list[Phase]:
    """Minimise forget_weight · the forget loss + retain_weight · the retain loss."""
    least_epochs = ceil(config.least_steps / ceil(len(inputs.forget) / config.batch_size))
    config = replace(config, epochs=max(config.epochs, least_epochs))
    assert config.loss
    batches = epochs_of(len(inputs.forget), config.epochs, config.batch_size, inputs.seed)
    forget = Term(
        "forget",
        inputs.forget,
        batches,
        partial(config.loss, **config.loss_args),
        constant(config.forget_weight),
        start_nll=inputs.forget_nll,
        goal=inputs.goals.nll if inputs.goals else None,
        teacher=inputs.goals.teacher if inputs.goals else (),
        alternatives=inputs.alternatives,
    )
    terms = [forget]
    if config.retain_loss != "none":
        terms.append(_retain_term(config, inputs, forget))
    if inputs.earlier:
        drawn = partners_for(batches, len(inputs.earlier), inputs.seed)
        terms.append(Term("earlier", inputs.earlier, drawn, hold, goal=inputs.earlier_nll))

    rule = config.step_rule
    update = rule.update(inputs, config.damping or rule.damping)
    rates = [config.pace] * len(batches)
    if isinstance(update, AdamW):
        update = replace(update, weight_decay=config.weight_decay)
        warmup = config.warmup_epochs / config.epochs
        rates = schedule(config.lr, len(batches), warmup, falls=config.schedule == "linear")
    if rule.scales_with_batch:  # the curvature is a mean over rows, and the gradient over a batch
        rows = len(inputs.retain) + len(inputs.forget) * rule.curvature_of_all_rows
        rates = [config.pace * len(batch) / rows for batch in batches]
    stop_rules = _stop_rules(config, forget.steps_per_epoch)
    return [Training(terms, rates, update, stop_rules, _layer(config, inputs))]


def loss_training_settings(config: MethodConfig) -> set[str]:
    """The names of the settings that have an effect on `loss_training`, given the others."""
    rule, has_retain = config.step_rule, config.retain_loss != "none"
    weighs = not rule.moves_only_a  # a natural step's size does not depend on its loss's scale
    conditional = {
        "forget_weight": weighs or not config.forget_weight,
        "retain_weight": has_retain and (weighs or not config.retain_weight),
        "retain_ratio": has_retain,
        "dual_rate": has_retain and weighs,
        "dual_target": has_retain and config.dual_rate,
        "damping": rule.uses_curvature,
        "layer": "hidden" in config.reads,
        "forget_tolerance": config.until_forgotten,
        **dict.fromkeys(["schedule", "warmup_epochs", "weight_decay"], rule.rate == "lr"),
    }
    always = {"epochs", "batch_size", "retain_loss", "steps", "until_forgotten", rule.rate}
    return (
        always | {"damage_budget", "diverged_nll"} | {n for n, used in conditional.items() if used}
    )


def _retain_term(config: MethodConfig, inputs: MethodInputs, forget: Term) -> Term:
    sizes = [batch * config.retain_ratio for batch in forget.batches]
    drawn = partners_for(sizes, len(inputs.retain), inputs.seed, inputs.protected)
    weight = constant(config.retain_weight)
    if config.dual_rate:
        weight = partial(_dual_weight, config, ceil(config.epochs / 2) * forget.steps_per_epoch)
    watched = config.damage_budget is not None
    start_nll = row_nll(inputs.model, inputs.retain, "retain rows") if watched else None
    return Term(
        "retain", inputs.retain, drawn, RETAIN_LOSSES[config.retain_loss], weight, start_nll
    )


def _dual_weight(config: MethodConfig, warm_up: int, history: History) -> float:
    """PDU's retain weight: after the warm-up, α ← max(0, α + η (retain loss − target))."""
    weight = config.retain_weight
    for figures in history[warm_up:]:
        weight = max(0, weight + config.dual_rate * (figures["retain_loss"] - config.dual_target))
    return weight


def _stop_rules(config: MethodConfig, epoch: int) -> dict[str, Callable[[History], bool]]:
    rules: dict[str, Callable[[History], bool]] = {}
    if config.diverged_nll is not None:
        rules["divergence"] = partial(stops.diverged, nll=config.diverged_nll)
    if config.damage_budget is not None:
        rules[stops.DAMAGE_BUDGET] = partial(stops.over_budget, budget=config.damage_budget)
    if config.until_forgotten:
        tolerance = config.forget_tolerance
        rules["forgetting"] = partial(stops.forgotten, epoch=epoch, tolerance=tolerance)
    return rules


def _layer(config: MethodConfig, inputs: MethodInputs) -> int | None:
    """The layer that a loss reads. The last one's output is only reported after the final norm."""
    layers = inputs.model.network.config.get_text_config().num_hidden_layers
    return max(0, min(config.layer, layers - 2)) if "hidden" in config.reads else None
