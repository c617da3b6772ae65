"""Whether an unlearning run did anything, and whether it left a model behind."""

import math
from dataclasses import dataclass

NEAR_GOAL = 0.7  # of the way from the start


@dataclass(frozen=True)
class Outcome:
    """Mean NLLs before and after unlearning; those of the retain rows are from a sample.

    Attributes:
        stopped_by: The rule that ended the run, or "epochs".
        goal, judge: The mean NLL at which the forget rows look unseen, and what said so.
        largest_stable_weight: GradDiff's, as estimated before the run.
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

    def fault(self, min_forget_shift: float, max_retain_shift: float) -> str | None:
        """What went wrong and what to try, or None."""
        size, rise = (
            "unlearn.lr (unlearn.pace for natural steps)",
            self.forget_after - self.forget_before,
        )
        gentler, harder = f"Lower {size} or unlearn.epochs.", f"Raise {size} or unlearn.epochs."
        if self.retain_after - self.retain_before > max_retain_shift:
            return f"COLLAPSED: the retain rows' NLL rose by over {max_retain_shift:g}. {gentler}"
        if rise < min_forget_shift:
            return (
                f"FORGOT NOTHING: the forget rows' NLL rose by under {min_forget_shift:g}. {harder}"
            )
        if self.goal and rise < NEAR_GOAL * (self.goal - self.forget_before):
            return f"STOPPED SHORT: the forget rows do not look unseen yet. {harder}"
        if self.forget_after > max(math.log(self.vocabulary), 1.5 * (self.goal or 0)):
            return (
                "DIVERGED: the forget rows are now less likely than random tokens, "
                f"which gives them away. {gentler}"
            )
        return None

    def __str__(self) -> str:
        goal = f" (goal {self.goal:.2f}, by {self.judge})" if self.goal else ""
        stable = self.largest_stable_weight
        return (
            f"forget NLL {self.forget_before:.2f} -> {self.forget_after:.2f}{goal}, "
            f"retain NLL {self.retain_before:.2f} -> {self.retain_after:.2f} (a sample); "
            f"ended by {self.stopped_by} after {self.steps} steps"
            + (f"; largest stable forget weight {stable:.2g}" if stable else "")
        )
