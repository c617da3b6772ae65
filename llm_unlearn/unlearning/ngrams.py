"""What the retain rows' phrases alone would teach a model about the forget rows."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean

import torch
from torch import Tensor

from llm_unlearn.data.tokens import Example

CONTEXTS = range(2, 6)  # tokens before a label
DISCOUNT, PRIOR = 0.75, 1.0


def with_retain_phrases(
    logp: Sequence[Tensor], forget: Sequence[Example], retain: Sequence[Example]
) -> list[Tensor]:
    """Mix a base model's log-probabilities of the labels with n-gram counts of the retain rows.

    For each longer context in turn, p ← (max(c − D, 0) + (θ + D·k) p) / (n + θ), where retain rows
    have the context n times, with k different labels, and c times with this one.
    """
    following = _following(forget, retain)
    totals = {context: labels.total() for context, labels in following.items()}

    def mixed(row: Example, at: int, base: float) -> float:
        p = math.exp(max(base, -100))
        for context in (row.ids[at - length : at] for length in CONTEXTS):
            if labels := following.get(context):
                own, rest = max(labels[row.ids[at]] - DISCOUNT, 0), PRIOR + DISCOUNT * len(labels)
                p = (own + rest * p) / (totals[context] + PRIOR)
        return math.log(p)

    return [
        torch.tensor([mixed(row, *pair) for pair in zip(row.scored, own.tolist(), strict=True)])
        for row, own in zip(forget, logp, strict=True)
    ]


def _following(
    forget: Sequence[Example], retain: Sequence[Example]
) -> dict[tuple[int, ...], Counter[int]]:
    """For the forget labels' contexts, the retain labels that follow."""
    asked = {row.ids[at - n : at] for row in forget for at in row.scored for n in CONTEXTS}
    following: dict[tuple[int, ...], Counter[int]] = defaultdict(Counter)
    for row in retain:
        for at in row.scored:
            for length in CONTEXTS:
                if length > at or (context := row.ids[at - length : at]) not in asked:
                    break
                following[context][row.ids[at]] += 1
    return following


def new_pair_shares(forget: Sequence[Example], retain: Sequence[Example]) -> Tensor:
    """(forget,) the share of each row's labels that follow the token before in no retain row."""

    def pairs(row: Example) -> list[tuple[int, ...]]:
        return [row.ids[at - 1 : at + 1] for at in row.scored]

    new = {pair for row in forget for pair in pairs(row)}
    for row in retain:
        new.difference_update(pairs(row))
    return torch.tensor([fmean(pair in new for pair in pairs(row)) for row in forget])
