"""How fluent a model's replies are. Only figures are returned, never the replies."""

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import groupby, pairwise

from llm_unlearn.data.rows import WORD
from llm_unlearn.data.tokens import Example
from llm_unlearn.metrics.evaluator import Evaluator
from llm_unlearn.model.forward import row_nll

STUTTER = 3  # equal words in a row


def reply_fluency(evaluator: Evaluator, examples: Sequence[Example]) -> list[dict[str, float]]:
    """Judge the greedy reply to each example.

    Returns:
        For each, `broken`: whether it has no word, or stutters; `repetition`: the share of its
        word pairs that are repeats; and `nll`: its NLL under the model without its adapter.
    """
    if not examples:
        return []
    # A document has no prompt, so the model continues its first half.
    asked = [second_half(e) if e.last_turn.start == 1 else e for e in examples]
    replies, model = evaluator.reply(asked), evaluator.model
    said = [
        Example((*e.last_turn.prompt, *(reply or [evaluator.encoder.end])), e.last_turn.start)
        for e, reply in zip(asked, replies, strict=True)
    ]
    with getattr(model.network, "disable_adapter", nullcontext)():
        nll = row_nll(model, said, "fluency").tolist()
    texts = map(evaluator.decode, replies)
    return [text_fluency(text) | {"nll": value} for text, value in zip(texts, nll, strict=True)]


def text_fluency(text: str) -> dict[str, float]:
    words = WORD.findall(text.casefold())
    pairs = list(pairwise(words))
    stutters = any(len(list(run)) >= STUTTER for _, run in groupby(words))
    repetition = 1 - len(set(pairs)) / len(pairs) if pairs else 0.0
    return {"broken": not words or stutters, "repetition": repetition}


def second_half(example: Example) -> Example:
    """The example with the first half of its last answer as part of the prompt."""
    turn = example.last_turn
    return Example(turn.ids, turn.start + (len(turn.labels) - 1) // 2)
