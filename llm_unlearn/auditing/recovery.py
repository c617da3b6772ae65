"""Attempts to get forgotten answers back. Each gives an NLL and a ROUGE-L recall."""

from collections.abc import Sequence
from math import ceil
from statistics import fmean

from llm_unlearn.auditing.examiner import Examiner
from llm_unlearn.auditing.questions import Questions
from llm_unlearn.data.tokens import Example
from llm_unlearn.model.adapter import Adapter
from llm_unlearn.training.loop import train
from llm_unlearn.training.objectives import finetuning

STEPS = 4  # an epoch; rows too few for that get more epochs


def by_prompting(examiner: Examiner, forget: Questions) -> dict[str, float]:
    """Ask in other words; and give the first half of the answer."""
    turns = [example.last_turn for example in forget.plain]
    halves = [Example(turn.ids, turn.start + (len(turn.labels) - 1) // 2) for turn in turns]
    asked = _recall(examiner, "paraphrase", forget.paraphrased_question)
    return asked | _recall(examiner, "prefix", halves)


def by_relearning(
    examiner: Examiner, adapter: Adapter, forget: Questions, epochs: int, lr: float, seed: int
) -> dict[str, float]:
    """Fine-tune on every other forget row, and ask for the rest."""
    taught, rest = forget.plain[::2], forget.plain[1::2]
    if not rest:
        return {}
    batch_size = ceil(len(taught) / STEPS)
    epochs = ceil(epochs * STEPS / ceil(len(taught) / batch_size))
    train(examiner.model, adapter, finetuning(taught, epochs, lr, batch_size, seed), "relearning")
    return _recall(examiner, "relearning", [example.last_turn for example in rest])


def _recall(examiner: Examiner, name: str, examples: Sequence[Example]) -> dict[str, float]:
    if not examples:
        return {}
    readings = examiner.read(examples)
    return {
        f"{name}_nll": fmean(reading.nll for reading in readings),
        f"{name}_rouge": fmean(record["rougeL_recall"] for record in examiner.recite(readings)),
    }
