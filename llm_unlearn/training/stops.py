"""Rules that end an unlearning early, from the figures that its steps record anyway."""

from statistics import fmean

from llm_unlearn.training.phases import History

DAMAGE_BUDGET = "damage budget"
RECENT = 3  # steps over which a noisy batch figure is averaged


def forgotten(history: History, epoch: int, tolerance: float) -> bool:
    """Over a whole epoch, the rows had on average all but `tolerance` of their way behind them."""
    return not len(history) % epoch and _mean(history, "forget_shortfall", epoch) <= tolerance


def over_budget(history: History, budget: float) -> bool:
    """The retain rows of the last steps had risen by more, on average, with falls as 0."""
    return _mean(history, "retain_damage", RECENT) > budget


def diverged(history: History, nll: float) -> bool:
    """The last forget batch's NLL was higher."""
    return history[-1]["forget_nll"] > nll


def _mean(history: History, figure: str, steps: int) -> float:
    return fmean(figures[figure] for figures in history[-steps:])
