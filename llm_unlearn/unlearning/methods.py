"""The table of methods, and how a recipe's settings are laid over a method's defaults."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from inspect import signature
from typing import Any

from llm_unlearn.errors import InputError
from llm_unlearn.recipe.settings import FULL_LR, MethodSettings, UnlearnSettings, method_label
from llm_unlearn.training.phases import Phase
from llm_unlearn.unlearning import erase
from llm_unlearn.unlearning.config import MethodConfig
from llm_unlearn.unlearning.inputs import MethodInputs
from llm_unlearn.unlearning.loss_import import import_loss, loss_defaults, takes
from llm_unlearn.unlearning.loss_training import loss_training, loss_training_settings
from llm_unlearn.unlearning.retrain import retrain


@dataclass(frozen=True)
class Method:
    """One way to unlearn. A user's own loss is a `Method` with nothing but its `loss`.

    Attributes:
        loss: Where its forget loss is, as `package.module:NAME`, if it has one.
        defaults: Where its defaults differ from those of `MethodConfig`.
        phases: Returns its list of phases.
        settings: Returns the names of the settings that have an effect on those phases.
    """

    loss: str | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)
    phases: Callable[[MethodConfig, MethodInputs], list[Phase]] = loss_training
    settings: Callable[[MethodConfig], set[str]] = loss_training_settings


LOSSES = "llm_unlearn.methods.losses"
NO_RETAIN = {"retain_loss": "none"}
NEWTON = {**NO_RETAIN, "pace": 1.0}
# DPO's loss sums over an answer's tokens, where the retain loss takes their mean.
AGAINST_REFUSING_ALL = {"retain_weight": 30.0, "retain_ratio": 2, "loss_args": {"beta": 0.05}}

METHODS = {
    "erase": Method(
        defaults={
            "needs": ("adapter", "goal", "base"),
            "rounds": 5,
            "batch_size": 16,
            "pace": 1.0,
        },
        phases=erase.erase,
        settings=lambda _: erase.SETTINGS,
    ),
    "retrain": Method(
        defaults={"needs": ("adapter", "training")}, phases=retrain, settings=lambda _: set()
    ),
    "gentle": Method(
        "llm_unlearn.methods.gentle:gentle",
        {"steps": "natural", "epochs": 20, "retain_ratio": 2, "until_forgotten": True},
    ),
    "gradascent": Method(f"{LOSSES}:ascent", {**NO_RETAIN, "lr": 5e-5}),
    "graddiff": Method(f"{LOSSES}:ascent"),
    "graddiff_kl": Method(f"{LOSSES}:ascent", {"retain_loss": "kl"}),
    "npo": Method(f"{LOSSES}:npo"),
    "simnpo": Method(f"{LOSSES}:simnpo"),
    "dpo": Method(
        f"{LOSSES}:dpo",
        {"lr": 4e-4, "least_steps": 24, "prefers_refusals": True, **AGAINST_REFUSING_ALL},
    ),
    "altpo": Method(f"{LOSSES}:dpo"),
    "wga": Method(f"{LOSSES}:wga"),
    "satimp": Method(f"{LOSSES}:satimp", {"lr": 4e-4}),
    "undial": Method(f"{LOSSES}:undial", NO_RETAIN),
    "ceu": Method(f"{LOSSES}:ceu"),
    "rmu": Method(f"{LOSSES}:rmu", {"retain_loss": "drift", "lr": 1e-3, "retain_weight": 3.0}),
    "pdu": Method(f"{LOSSES}:pdu", {"retain_weight": 100.0, "dual_rate": 5.0}),
    "projgd": Method(f"{LOSSES}:ascent", {**NO_RETAIN, "steps": "projected"}),
    "newton": Method(f"{LOSSES}:ascent", {**NEWTON, "steps": "newton"}),
    "woodbury": Method(f"{LOSSES}:ascent", {**NEWTON, "steps": "woodbury"}),
}

# Keys that are short for the same name under `loss_args`.
LOSS_SHORTHANDS = {"beta", "beta2", "delta", "steering"}


def method_named(name: str) -> Method:
    return METHODS.get(name) or Method(name)


def flat_settings(section: MethodSettings) -> dict[str, Any]:
    """The settings that are set, with those of the loss under names such as `loss_args.beta`."""
    given = section.model_dump(exclude_none=True, include=set(MethodSettings.model_fields))
    loss_args = {f"loss_args.{name}": value for name, value in given.pop("loss_args").items()}
    return {long_name(name): value for name, value in given.items()} | loss_args


def long_name(setting: str) -> str:
    return f"loss_args.{setting}" if setting in LOSS_SHORTHANDS else setting


def configure(name: str, section: UnlearnSettings, trains_all: bool = False) -> MethodConfig:
    """A method's defaults, under the `unlearn` section, under its `per_method` entry."""
    method, label = method_named(name), method_label(name)
    given = flat_settings(section) | flat_settings(section.per_method.get(label, MethodSettings()))
    for_loss = {key: given.pop(key) for key in list(given) if key.startswith("loss_args.")}
    fixed = {"rounds": 1, "least_steps": 0} if "epochs" in given else {}  # a stated length is kept
    config = MethodConfig(label, method.phases, **{**method.defaults, **fixed, **given})
    if trains_all and "lr" not in given:  # the defaults' rates are for LoRA
        config = replace(config, lr=config.lr * FULL_LR / MethodConfig.lr)
    if method.loss is None:  # settings that are meant for other methods must not reach it
        own = {key: value for key, value in given.items() if key in method.settings(config)}
        return MethodConfig(label, method.phases, **{**method.defaults, **fixed, **own})
    loss = import_loss(method.loss)
    return _checked(
        replace(config, loss=loss, loss_args=_loss_args(loss, {**config.loss_args, **for_loss})),
        method,
    )


def _loss_args(loss: Callable, given: Mapping[str, Any]) -> dict[str, Any]:
    """The loss's defaults, under those of the `given` settings that it takes."""
    named = {key.removeprefix("loss_args."): value for key, value in given.items()}
    loss_args = loss_defaults(loss) | {name: x for name, x in named.items() if takes(loss, name)}
    try:
        signature(loss).bind(None, **loss_args)
    except TypeError as error:
        raise InputError(f"Cannot call the loss: {error}. Set it in unlearn.loss_args.") from None
    return loss_args


def _checked(config: MethodConfig, method: Method) -> MethodConfig:
    if config.steps == "natural":
        if method.defaults.get("steps") != "natural":
            raise InputError(
                f"Natural steps aim at a loss of 0, which under {config.method} destroys the "
                "model. Use unlearn.steps=filtered."
            )
        forget, retain = (float(w > 0) for w in (config.forget_weight, config.retain_weight))
        config = replace(config, forget_weight=forget, retain_weight=retain, dual_rate=0.0)
    if config.damage_budget is not None and config.retain_loss == "none":
        raise InputError(
            f"{config.method} sees no retain rows, so it cannot keep unlearn.damage_budget. "
            "Set unlearn.retain_loss=nll; with unlearn.retain_weight=0 they are only watched."
        )
    return config
