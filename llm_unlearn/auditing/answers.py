"""What a question is given, and what it returns."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from llm_unlearn.auditing.evidence import Evidence
from llm_unlearn.recipe.settings import ToleranceSettings


@dataclass(frozen=True)
class Case:
    """The evidence about the audited model, and about those that it is compared with.

    Attributes:
        ids: Under each set's name, such as `forget`, the ids of its audited rows.
        reference: The evidence about a model that was retrained without the forget rows.
        logged_nll: That model's NLL on each forget row, if only its published log is known.
        retain_before: Each audited retain row's NLL before unlearning.
        unseen_retain: For each, whether no batch or curvature of the unlearning had it.
        kl, floor_kl: Under each split's name, the KL from the reference of the model, and of
            other retrainings.
    """

    model: Evidence
    ids: Mapping[str, Sequence[str]]
    tolerance: ToleranceSettings
    reference: Evidence | None = None
    logged_nll: Sequence[float] = ()
    retain_before: Sequence[float] = ()
    unseen_retain: Sequence[bool] = ()
    kl: Mapping[str, float] = field(default_factory=dict)
    floor_kl: Mapping[str, float] = field(default_factory=dict)

    def ids_at(self, name: str, positions: Iterable[int]) -> list[str]:
        return [self.ids[name][at] for at in sorted(set(positions))]


@dataclass(frozen=True)
class Answer:
    """The answer to one question. It passes if `value` is at most `tolerance` and no row fails.

    Attributes:
        passed: None if the question cannot be answered.
        reason: The finding, in plain sentences.
        next_step: What to do about anything but a pass.
        details: The figures behind `value`.
    """

    passed: bool | None
    value: float | None
    tolerance: float
    reason: str
    next_step: str = ""
    failed_ids: Sequence[str] = ()
    details: Mapping[str, float] = field(default_factory=dict)


def unanswered(tolerance: float, needs: str, next_step: str) -> Answer:
    return Answer(None, None, tolerance, f"This needs {needs}.", next_step)


def rows_phrase(count: int) -> str:
    return "1 row" if count == 1 else f"{count} rows"


def relative(share: float) -> str:
    """A value of 1 − NLL / unseen NLL, in words."""
    return f"{abs(share):.0%} {'below' if share > 0 else 'above'}"
