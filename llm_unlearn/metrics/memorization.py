"""How much of one answer a model has kept, and whether that sets trained rows apart."""

from collections.abc import Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

from torch import Tensor
lazy from rouge_score.rouge_scorer import RougeScorer
lazy from rouge_score.tokenizers import DefaultTokenizer
lazy from scipy.stats import mannwhitneyu

from llm_unlearn.data.rows import WORD

MIN_K = 0.4
GREEK = "\u0370"  # the first script after the Latin letters


def exact_memorization(hits: Tensor) -> float:
    """`hits` says of each answer token, but not the end token, if it is the first guess."""
    return hits.double().mean().item()


def extraction_strength(hits: Tensor) -> float:
    """1 − k/n, for the fewest leading tokens k after which every guess is right."""
    return hits.flip(0).double().cumprod(0).mean().item()


def min_k(values: Tensor, share: float = MIN_K) -> float:
    """Minus the mean of the lowest `share` of `values` (Shi et al., 2024)."""
    lowest = values.double().sort().values[: max(1, int(share * len(values)))]
    return -lowest.mean().item()


def standardised(logits: Tensor, logp: Tensor) -> Tensor:
    """Min-K%++ (Zhang et al., 2025): each label's ln p against its mean and spread there."""
    every = logits.log_softmax(-1).clamp(min=-1e4)
    weights = every.exp()
    mean = (weights * every).sum(-1)
    variance = (weights * (every - mean[:, None]).square()).sum(-1)
    return (logp - mean) / variance.clamp(min=1e-6).sqrt()


def membership_auc(forget: Sequence[float], holdout: Sequence[float]) -> float:
    """Pr(a holdout row scores above a forget row), ties ½. 1 is memorised; ½, unseen."""
    wins = mannwhitneyu(holdout, forget, method="asymptotic").statistic
    return float(wins / (len(forget) * len(holdout)))


def rouge(answer: str, generation: str) -> dict[str, float]:
    scores = _scorer().score(answer, generation)
    return {
        "rouge1_recall": scores["rouge1"].recall,
        "rougeL_f1": scores["rougeL"].fmeasure,
        "rougeL_recall": scores["rougeL"].recall,
    }


@cache
def _scorer() -> Any:
    latin = DefaultTokenizer(use_stemmer=True).tokenize

    def tokenize(text: str) -> list[str]:
        """The usual tokenizer drops the words of other scripts, which would score 0."""
        parts = ([w.casefold()] if max(w) >= GREEK else latin(w) for w in WORD.findall(text))
        return [token for part in parts for token in part]

    return RougeScorer(["rouge1", "rougeL"], tokenizer=SimpleNamespace(tokenize=tokenize))
