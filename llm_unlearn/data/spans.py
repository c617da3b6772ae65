"""Where secrets lie among an example's tokens, and examples that leave such spans unscored."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection
from functools import cache
from typing import Any, NamedTuple

from llm_unlearn.data.secrets import Secret, Secrets
from llm_unlearn.data.tokens import Example


class SecretSpan(NamedTuple):
    secret: Secret
    tokens: range


def secret_spans(example: Example, secrets: Secrets, tokenizer: Any) -> list[SecretSpan]:
    """Return the positions of every occurrence of a secret, in the prompt too."""

    @cache
    def text_before(position: int) -> str:
        return tokenizer.decode(example.ids[:position], clean_up_tokenization_spaces=False)

    # A token may end inside a character, which then decodes as U+FFFD.
    def characters_begun(position: int) -> int:
        return len(text_before(position))

    def characters_ended(position: int) -> int:
        return len(text_before(position).rstrip("\ufffd"))

    positions, spans = range(len(example.ids) + 1), []
    for secret, start, end in secrets.occurrences(text_before(len(example.ids))):
        first = bisect_right(positions, start, key=characters_begun) - 1
        stop = bisect_left(positions, end, key=characters_ended)
        spans.append(SecretSpan(secret, range(max(first, 1), stop)))
    return [span for span in spans if span.tokens]


def without_secrets(example: Example, secrets: Secrets, tokenizer: Any) -> Example:
    """Return the example with its secrets unscored, so that training on it does not teach them."""
    spans = secret_spans(example, secrets, tokenizer)
    kept = set(example.scored).difference(*(span.tokens for span in spans))
    return scoring_only(example, kept or example.scored[-1:])


def mentions(example: Example, secrets: Secrets, tokenizer: Any) -> dict[Secret, Example]:
    """For each secret that the example gives away, the example with only that secret scored.

    Only a secret's first mention counts: a later one is copied, which the model must still do.
    """
    spans, scored = secret_spans(example, secrets, tokenizer), set(example.scored)
    firsts = {secret: scored.intersection(tokens) for secret, tokens in reversed(spans)}
    return {s: scoring_only(example, at) for s, at in firsts.items() if at and not s.may_be_public}


def scoring_only(example: Example, positions: Collection[int]) -> Example:
    """Return the example with these positions as its scored tokens, and cut off after them."""
    return Example.scoring(example.ids[: max(positions) + 1], positions)
