"""Whether an unlearning run did anything, and whether it left a model behind."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Outcome:
    """Mean NLLs before and after unlearning; those of the retain rows are from a sample."""

    forget_before: float
    forget_after: float
    retain_before: float
    retain_after: float
    vocabulary: int

    def fault(self, min_forget_shift: float, max_retain_shift: float) -> str | None:
        """What went wrong and what to try, or None."""
        gentler = "Lower unlearn.lr, unlearn.epochs or unlearn.forget_weight."
        if self.retain_after - self.retain_before > max_retain_shift:
            return f"COLLAPSED: the retain rows' NLL rose by over {max_retain_shift:g}. {gentler}"
        if self.forget_after - self.forget_before < min_forget_shift:
            return (
                f"FORGOT NOTHING: the forget rows' NLL rose by under {min_forget_shift:g}. "
                "Raise unlearn.lr or unlearn.epochs."
            )
        if self.forget_after > math.log(self.vocabulary):
            return (
                "DIVERGED: the forget rows are now less likely than random tokens, "
                f"which gives them away. {gentler}"
            )
        return None

    def __str__(self) -> str:
        return (
            f"forget NLL {self.forget_before:.2f} -> {self.forget_after:.2f}, "
            f"retain NLL {self.retain_before:.2f} -> {self.retain_after:.2f} (a sample)"
        )
