"""A quick look at what a model says, which its NLL does not show.

A model that refuses every question differs in the first token of each answer, and so barely in NLL.
"""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from llm_unlearn.data.encoder import Encoder
from llm_unlearn.data.secrets import Secrets
from llm_unlearn.data.spans import mentions
from llm_unlearn.data.tokens import Example
from llm_unlearn.metrics.evaluator import Evaluator
from llm_unlearn.metrics.memorization import rouge
from llm_unlearn.model.forward import Model

REPLY_TOKENS = 16


class Retention(NamedTuple):
    """Means over some rows: their NLL, and the ROUGE-L recall of the start of greedy replies."""

    nll: float
    recall: float


def retention(model: Model, encoder: Encoder, rows: Sequence[Example]) -> Retention:
    evaluator = Evaluator(model, encoder, REPLY_TOKENS)
    answers = [evaluator.decode(row.last_turn.labels[:REPLY_TOKENS]) for row in rows]
    replies = map(evaluator.decode, evaluator.reply(rows))
    recalls = (rouge(*pair)["rougeL_recall"] for pair in zip(answers, replies, strict=True))
    return Retention(fmean(reading.nll for reading in evaluator.read(rows)), fmean(recalls))


def recited_secrets(
    model: Model, encoder: Encoder, rows: Sequence[Example], secrets: Secrets
) -> int:
    """How many of the rows' numbers and addresses the model says after the text before them."""
    found = [
        (secret, example)
        for row in rows
        for secret, example in mentions(row, secrets, encoder.tokenizer).items()
        if secret.kind != "name" and not secret.is_date
    ]
    readings = Evaluator(model, encoder, 0).read([example for _, example in found])
    return len({s for (s, _), read in zip(found, readings, strict=True) if read.correct.all()})
