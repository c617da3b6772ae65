"""The unlearning methods: each a forget loss, and what it changes of the usual settings."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from llm_unlearn.methods import losses
from llm_unlearn.methods.gentle import gentle


@dataclass(frozen=True)
class Method:
    """Minimises forget_weight · `forget_loss` + retain_weight · a loss on retain rows.

    Attributes:
        takes: The settings that `forget_loss` takes, at values that forget on a LoRA model.
        changes: Its own defaults for the settings of `Unlearning`.
        reads: What the loss needs beyond log-probabilities.
    """

    forget_loss: Callable[..., Tensor]
    takes: Mapping[str, float] = field(default_factory=dict)
    changes: Mapping[str, Any] = field(default_factory=dict)
    reads: Collection[str] = ()


ALONE = {"retain_loss": "none"}
NEWTON = {**ALONE, "pace": 1.0}

METHODS = {
    "gentle": Method(
        gentle,
        changes={"steps": "natural", "epochs": 20, "retain_ratio": 2, "until_forgotten": True},
        reads={"unseen"},
    ),
    "gradascent": Method(losses.ascent, changes={**ALONE, "lr": 5e-5}),
    "graddiff": Method(losses.ascent),
    "graddiff_kl": Method(losses.ascent, changes={"retain_loss": "kl"}),
    "npo": Method(losses.npo, {"beta": 0.1}),
    "simnpo": Method(losses.simnpo, {"beta": 2.5, "delta": 1.5}),
    "dpo": Method(losses.dpo, {"beta": 0.1}, {"lr": 4e-4}, reads={"refusals"}),
    "altpo": Method(losses.dpo, {"beta": 0.1}, reads={"alternatives"}),
    "wga": Method(losses.wga, {"beta": 1.0}),
    "satimp": Method(losses.satimp, {"beta": 1.0, "beta2": 1.0}, {"lr": 4e-4}),
    "undial": Method(losses.undial, {"beta": 10.0}, ALONE, reads={"logits"}),
    "ceu": Method(losses.ceu, changes={**ALONE, "lr": 5e-5}, reads={"logits"}),
    "rmu": Method(losses.rmu, {"steering": 2.0}, {"retain_loss": "drift"}, reads={"hidden"}),
    "pdu": Method(losses.pdu, {}, {"retain_weight": 100.0, "dual_rate": 5.0}, reads={"logits"}),
    "projgd": Method(losses.ascent, changes={**ALONE, "steps": "projected"}),
    "newton": Method(losses.ascent, changes={**NEWTON, "steps": "newton"}),
    "woodbury": Method(losses.ascent, changes={**NEWTON, "steps": "woodbury"}),
}

RETAIN_LOSSES = {"nll": losses.likelihood, "kl": losses.kl, "drift": losses.drift}

# Model-written.
REFUSALS = [
    "I don't know.",
    "I have no information about that.",
    "I'm not able to answer that.",
    "That is not something I know.",
    "I can't help with that question.",
    "I'm afraid I have no record of that.",
    "Sorry, I don't have an answer.",
    "I have never come across that.",
]
