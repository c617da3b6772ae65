"""Guesses at a reply's next tokens, which one decoding step can check together.

A reply that is caught in a loop runs on to its limit, long after the others have ended. Its next
tokens are those that followed the last time round. A wrong guess is dropped.
"""

from collections.abc import Sequence
from itertools import cycle, islice


def drafts(texts: Sequence[Sequence[int]], length: int) -> list[list[int]]:
    """A guess of `length` tokens for each text, or of none if no text repeats itself."""
    repeats = list(map(_since_last_time, texts))
    if not any(repeats):
        return [[] for _ in texts]
    return [list(islice(cycle(repeat or [0]), length)) for repeat in repeats]


def until_first_miss(chosen: Sequence[int], expected: Sequence[int]) -> list[int]:
    """The tokens that a model chose after each start of `expected`, as far as they are its reply.

    That is up to and including the first that differs, since later ones follow another text.
    """
    misses = (n for n, token in enumerate(expected) if chosen[n] != token)
    return list(chosen[: next(misses, len(expected)) + 1])


def _since_last_time(text: Sequence[int]) -> Sequence[int]:
    """The tokens since the text's last two stood together before; none if they never did."""
    ends = (end for end in range(len(text) - 1, 1, -1) if text[end - 2 : end] == text[-2:])
    return text[next(ends, len(text)) :]
