"""Separate questions about an unlearned model. None shows that data is deleted."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

RECOVERIES = ["paraphrase", "prefix", "relearning"]

Figures = Mapping[str, float | None]


@dataclass(frozen=True)
class Answer:
    """A pass is a `value` of at most `tolerance`. `passed` is None if it cannot be told."""

    passed: bool | None
    value: float | None
    tolerance: float
    reason: str


def judge(
    ours: Figures,
    retrained: Figures,
    tolerances: Mapping[str, float],
    collapse: float,
    vocabulary: int,
) -> dict[str, Answer]:
    """Answer each question from the model's figures and the retrained model's.

    Args:
        retrained: Empty if there is none. Its `*_kl` are the floor: the other retrainings' from it.
        collapse: The excess of retain NLL past which the model counts as destroyed.
        vocabulary: Its size. Without a retrained model, the model counts as destroyed when its
            retain NLL is over half that of guessing at random.
    """
    unseen = retrained.get("forget_nll") or ours.get("holdout_nll")
    kept = retrained.get("retain_nll")
    excess = None if kept is None else (ours["retain_nll"] or 0) - kept
    ratios = [_ratio(ours.get(f"{x}_kl"), retrained.get(f"{x}_kl")) for x in ("forget", "retain")]
    gains = [_advantage(ours.get(f"{x}_nll"), retrained.get(f"{x}_nll")) for x in RECOVERIES]
    questions = {
        "forgotten": (
            _advantage(ours["forget_nll"], unseen),
            "the share by which the forget rows' NLL is below that of unseen rows",
            "a retrained model, its log, or holdout rows",
        ),
        "near_retrained": (
            _worst(ratios),
            "KL from the retrained model over that of another retraining, on the worse split",
            "two retrained models, whose distance is the yardstick",
        ),
        "retain_spared": (
            excess,
            "the retain rows' NLL above the retrained model's, in nats",
            "a retrained model",
        ),
        "not_recoverable": (
            _worst(gains),
            "the share by which the best attack's NLL is below the same on the retrained model",
            "a retrained model",
        ),
    }
    if ours.get("earlier_nll") is not None:
        questions["still_forgotten"] = (
            _advantage(
                ours["earlier_nll"], retrained.get("earlier_nll") or ours.get("holdout_nll")
            ),
            "the same as forgotten, for the rows of earlier requests",
            "a retrained model or holdout rows",
        )
    tolerances = {**tolerances, "still_forgotten": tolerances["forgotten"]}
    answers = {
        name: Answer(None, None, tolerances[name], f"needs {needs}")
        if value is None
        else Answer(value <= tolerances[name], value, tolerances[name], meaning)
        for name, (value, meaning, needs) in questions.items()
    }
    overshot = unseen and (ours["forget_nll"] or 0) > 2 * unseen
    useless = overshot and ours.get("model_utility") == 0  # which a weak model's may be anyway
    babbles = (ours["retain_nll"] or 0) > math.log(vocabulary) / 2
    if useless or (babbles if excess is None else excess > collapse):
        reason = "the model has collapsed, which is not forgetting"
        return {name: replace(a, passed=False, reason=reason) for name, a in answers.items()}
    return answers


def _ratio(value: float | None, base: float | None) -> float | None:
    return value / base if value is not None and base else None


def _advantage(nll: float | None, unseen: float | None) -> float | None:
    ratio = _ratio(nll, unseen)
    return None if ratio is None else 1 - ratio


def _worst(values: list[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)
