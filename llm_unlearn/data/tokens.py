"""An example: a row's token ids, and which of them are scored."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median


@dataclass(frozen=True)
class Example:
    """A prompt followed by its scored tokens: each answer and its end-of-turn token.

    Attributes:
        start: The position of the first scored token.
        gaps: The positions after it that are not scored: what follows an answer.
    """

    ids: tuple[int, ...]
    start: int
    gaps: tuple[range, ...] = ()

    @classmethod
    def scoring(cls, ids: Sequence[int], positions: Iterable[int]) -> Example:
        """With these positions as its scored tokens, of which there must be one."""
        scored = sorted(positions)
        gaps = (range(a + 1, b) for a, b in pairwise([*scored, len(ids)]) if b > a + 1)
        return cls(tuple(ids), scored[0], tuple(gaps))

    @property
    def scored(self) -> list[int]:
        """The positions of the scored tokens."""
        starts = [self.start, *(gap.stop for gap in self.gaps)]
        stops = [*(gap.start for gap in self.gaps), len(self.ids)]
        return [at for span in map(range, starts, stops, strict=False) for at in span]

    @property
    def last_turn(self) -> Example:
        """With all before the last answer as its prompt, and nothing after it."""
        if not self.gaps:
            return self
        *others, last = self.gaps
        if last.stop < len(self.ids):
            return Example(self.ids, last.stop)
        return Example(self.ids[: last.start], self.start, tuple(others)).last_turn

    @property
    def prompt(self) -> tuple[int, ...]:
        return self.ids[: self.start]

    @property
    def labels(self) -> tuple[int, ...]:
        return tuple(self.ids[at] for at in self.scored) if self.gaps else self.ids[self.start :]

    def label_mask(self, positions: Iterable[int]) -> list[bool]:
        """For each label, whether it is at one of these positions."""
        return list(map(set(positions).__contains__, self.scored))


def common_ending(examples: Sequence[Example]) -> tuple[int, ...]:
    """The tokens that most answers end with, such as a full stop and the end-of-turn token.

    The ending is at most half of a typical answer, so that a frequent short answer is not one.
    """
    answers = [example.last_turn.labels for example in examples]
    ending = answers[0][-1:]
    for length in range(2, int(median(map(len, answers))) // 2 + 1):
        ((longer, times),) = Counter(answer[-length:] for answer in answers).most_common(1)
        if times <= len(answers) / 2:
            break
        ending = longer
    return ending


def common_length(first: Sequence, second: Sequence) -> int:
    """The length of the prefix that two texts, or two tuples of tokens, share."""
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect_left(lengths, True, key=lambda n: first[:n] != second[:n])
