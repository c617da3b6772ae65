"""The verdict: separate questions about an unlearned model. None shows that data is deleted."""

import math
from collections.abc import Callable
from dataclasses import replace
from statistics import fmean
from typing import Any

from llm_unlearn.auditing.answers import Answer, Case
from llm_unlearn.auditing.questions.forgotten import forgotten, still_forgotten
from llm_unlearn.auditing.questions.inconspicuous import inconspicuous
from llm_unlearn.auditing.questions.near_retrained import near_retrained
from llm_unlearn.auditing.questions.not_recoverable import not_recoverable
from llm_unlearn.auditing.questions.retain_spared import retain_rise, retain_spared

QUESTIONS: dict[str, Callable[[Case], Answer | None]] = {
    "forgotten": forgotten,
    "inconspicuous": inconspicuous,
    "retain_spared": retain_spared,
    "not_recoverable": not_recoverable,
    "near_retrained": near_retrained,
    "still_forgotten": still_forgotten,
}


def judge(case: Case, max_retain_rise: float, vocabulary: int) -> dict[str, Answer]:
    """Answer each question. A collapsed model fails them all.

    Args:
        max_retain_rise: The rise in retain NLL past which the model counts as collapsed.
        vocabulary: Its size. With nothing to compare with, the model counts as collapsed when its
            retain NLL is over half that of guessing at random.
    """
    answers = {name: answer for name, question in QUESTIONS.items() if (answer := question(case))}
    rise = retain_rise(case)
    babbles = fmean(case.model.retain_nll) > math.log(vocabulary) / 2
    is_useless = case.model.utility == 0
    overshot = (answers["forgotten"].value or 0) < -1  # twice the NLL of unseen rows
    if (babbles if rise is None else rise.mean() > max_retain_rise) or (is_useless and overshot):
        reason = "The model has collapsed, which is not forgetting."
        retry = "Unlearn again from the model before, with smaller steps."
        return {
            name: replace(answer, passed=False, reason=reason, next_step=retry)
            for name, answer in answers.items()
        }
    return answers


def failures(model: str, audit: dict[str, Any]) -> list[str]:
    """A line for each question that the model failed, and for `forgotten` if it is unanswered."""
    return [
        f"{model} {'FAILED' if answer['passed'] is False else 'IS UNPROVEN on'} {question}: "
        f"{answer['reason']}"
        for question, answer in audit["verdict"].items()
        if answer["passed"] is False or (answer["passed"] is None and question == "forgotten")
    ]
