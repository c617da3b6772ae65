"""Asking a model to continue plain text, with no chat template."""

from collections.abc import Iterable, Sequence
from typing import Any

from llm_unlearn.metrics.evaluator import Evaluator
from llm_unlearn.model.forward import context_of
from llm_unlearn.model.generation import generate

ASSUMED_CONTEXT = 2048  # of a model that states none, as in lm-evaluation-harness


def encode(tokenizer: Any, text: str) -> list[int]:
    """With the start token if the tokenizer adds one, and with no end token of ours."""
    has_start = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
    return tokenizer.encode(text, add_special_tokens=not has_start, verbose=False)


def context_length(evaluator: Evaluator) -> int:
    return context_of(evaluator.model.network.config) or ASSUMED_CONTEXT


def end_of_text(evaluator: Evaluator) -> int:
    token = evaluator.encoder.tokenizer.eos_token_id
    return evaluator.encoder.end if token is None else token


def continuations(evaluator: Evaluator, prompts: Sequence[str], most: Sequence[int]) -> list[str]:
    """Each prompt's greedy continuation, of up to its `most` tokens.

    A prompt that leaves too little room in the model's context loses its beginning.
    """
    tokenizer, end = evaluator.encoder.tokenizer, end_of_text(evaluator)
    rooms = (max(context_length(evaluator) - tokens, 1) for tokens in most)
    ids = [encode(tokenizer, p)[-room:] or [end] for p, room in zip(prompts, rooms, strict=True)]
    replies = generate(evaluator.model, ids, [end], most, "generation")
    return [tokenizer.decode(reply, skip_special_tokens=True) for reply in replies]


def cut_at(text: str, stops: Iterable[str]) -> str:
    """The text before any of `stops`."""
    for stop in filter(None, stops):
        text = text.partition(stop)[0]
    return text
