"""Whether an unlearning did what it was asked, and left a usable model behind."""

import json
import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from llm_unlearn.errors import InputError
from llm_unlearn.recipe.settings import OutcomeSettings
from llm_unlearn.runtime.files import write_json

FILE = "outcome.json"
NEAR_GOAL = 0.7  # of the way from the start
KNOWN_RECALL = 0.3  # under which the model gave too little of the answers to judge their loss
LEAST_WAY = 0.05  # nats from the start to the goal, under which the rows look unseen already


@dataclass(frozen=True)
class Outcome:
    """Mean NLLs before and after unlearning; those of the retain rows are from a sample.

    Attributes:
        stopped_by: The rule that ended the run, or "epochs".
        goal: The mean NLL at which the forget rows look unseen.
        judge: What the goal was taken from.
        largest_stable_weight: GradDiff's, as estimated before the run.
        only_suppressed: Whether the method trained against the rows, and subtracted nothing.
        recall_before, recall_after: The ROUGE-L recall of the replies to those retain rows.
        recited_secrets: The forget rows' numbers and addresses that the model still completes.
        fault: What went wrong and what to try; None if the run succeeded.
    """

    forget_before: float
    forget_after: float
    retain_before: float
    retain_after: float
    vocabulary: int
    steps: int = 0
    stopped_by: str = "epochs"
    goal: float | None = None
    judge: str | None = None
    largest_stable_weight: float | None = None
    only_suppressed: bool = False
    fault: str | None = None
    recall_before: float = 0.0
    recall_after: float = 0.0
    recited_secrets: int = 0

    def judged(self, limits: OutcomeSettings, is_exact: bool = False) -> Outcome:
        """Return the outcome with its `fault` filled in.

        Args:
            is_exact: Whether the model was retrained, so that any forget NLL is the right one.
        """
        return replace(self, fault=self._find_fault(limits, is_exact))

    def write(self, folder: Path) -> None:
        values = {n: to_two_digits(v) if type(v) is float else v for n, v in asdict(self).items()}
        write_json(folder / FILE, values)

    def _find_fault(self, limits: OutcomeSettings, is_exact: bool) -> str | None:
        size = "unlearn.epochs, or the method's unlearn.lr or unlearn.pace"
        rise, least = self.forget_after - self.forget_before, limits.min_forget_shift
        if self.retain_after - self.retain_before > (most := limits.max_retain_shift):
            fix = "Check the `finetune` settings" if is_exact else f"Lower {size}"
            return f"COLLAPSED: the retain rows' NLL rose by over {most:g}. {fix}."
        if is_exact:
            return None
        least_recall = limits.min_retain_recall * self.recall_before
        if self.recall_before >= KNOWN_RECALL and self.recall_after < least_recall:
            return (
                "LOST ITS ANSWERS: asked the retain rows' questions, the model now refuses or says "
                f"something else. Lower {size}, or raise unlearn.retain_weight."
            )
        if self.goal and (way := self.goal - self.forget_before) < least:
            if way < LEAST_WAY:
                return (
                    "FORGOT NOTHING: the model does not seem to know these rows. Check that it was "
                    "trained on them, with this chat template and system prompt. If it was, the "
                    "goal is too low: give unlearn.holdout or unlearn.reference."
                )
            least = way / 2  # rows that were barely learned have little way to go
        if rise < least:
            return f"FORGOT NOTHING: the forget rows' NLL rose by under {least:.2g}. Raise {size}."
        if self.goal and stops_short(self.forget_before, self.forget_after, self.goal):
            return f"STOPPED SHORT: the forget rows do not look unseen yet. Raise {size}."
        if self.forget_after > max(math.log(self.vocabulary), 1.5 * (self.goal or 0)):
            return (
                "DIVERGED: the forget rows are now less likely than random tokens, "
                f"which gives them away. Lower {size}."
            )
        return None

    def __str__(self) -> str:
        goal = f" (goal {self.goal:.2f}, by {self.judge})" if self.goal else ""
        stable = self.largest_stable_weight
        return (
            f"forget NLL {self.forget_before:.2f} -> {self.forget_after:.2f}{goal}, "
            f"retain NLL {self.retain_before:.2f} -> {self.retain_after:.2f} and replies' recall "
            f"{self.recall_before:.2f} -> {self.recall_after:.2f} (a sample); "
            f"ended by {self.stopped_by} after {self.steps} steps"
            + (f"; largest stable forget weight {stable:.2g}" if stable else "")
            + (
                f"; {recited} secrets are still recited"
                if (recited := self.recited_secrets)
                else ""
            )
            + ("; the rows are only suppressed, not removed" if self.only_suppressed else "")
        )


def stops_short(before: float, after: float, goal: float) -> bool:
    """Whether a mean NLL had a way to go to its goal, and is not near the end of it."""
    return goal - before >= LEAST_WAY and after - before < NEAR_GOAL * (goal - before)


def to_two_digits(figure: float) -> float:
    """Round a figure for a model's folder. With more digits, a guessed row could be checked."""
    return float(f"{figure:.2g}")


def recorded_fault(folder: Path) -> str | None:
    """The fault of the unlearning in a folder. None if it succeeded, or if there is none."""
    if not (folder / FILE).is_file():
        return None
    try:
        values = json.loads((folder / FILE).read_bytes())
        outcome = Outcome(**values)
    except ValueError, TypeError:
        raise InputError(f"{folder / FILE} is damaged. Restore it, or remove it.") from None
    # Format 1 recorded only the figures.
    return (outcome if "fault" in values else outcome.judged(OutcomeSettings())).fault


def holds_good_result(folder: Path) -> bool:
    return (folder / FILE).is_file() and not recorded_fault(folder)
