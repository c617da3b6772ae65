"""Rows to token ids, through the model's chat template."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from itertools import accumulate, count
from statistics import median
from typing import Any

from jinja2 import TemplateError

from llm_unlearn.errors import InputError

# Templates that print today's date would make results drift. This is OpenUnlearning's date.
FIXED_DATE = date(2025, 4, 10)

CHUNK = 512  # rows that the tokenizer holds at a time
PRIVATE_USE = 0xF0000  # the first of the characters that can mark an answer while it is sought

# Hides the clock that transformers gives to templates. A Python function cannot be passed in.
STOPPED_CLOCK = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f"|replace('%{c}', '{FIXED_DATE:%{c}}')" for c in "aAbBdFHIjmMpSTyY")
    + f"|replace('%-d', '{FIXED_DATE.day}')"
    + " }}{% endmacro %}\n"
)

PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for m in messages %}"
    "{% if m.role == 'system' %}{{ m.content + '\n\n' }}"
    "{% elif m.role == 'user' %}{{ 'Question: ' + m.content + '\nAnswer:' }}"
    "{% else %}{{ ' ' + m.content + ('' if loop.last else eos_token + '\n') }}{% endif %}"
    "{% endfor %}"
)


# A question, its answer, and the (role, content) turns before them. A document has no question.
Text = tuple[Any, ...]


@dataclass(frozen=True)
class Example:
    """A prompt followed by its scored tokens: each answer and its end-of-turn token.

    Attributes:
        start: The position of the first scored token.
        gaps: The positions after it that are not scored: what lies between two answers.
    """

    ids: tuple[int, ...]
    start: int
    gaps: tuple[range, ...] = ()

    @property
    def scored(self) -> list[int]:
        """The positions of the scored tokens."""
        starts = [self.start, *(gap.stop for gap in self.gaps)]
        stops = [*(gap.start for gap in self.gaps), len(self.ids)]
        return [at for span in map(range, starts, stops) for at in span]

    @property
    def last_turn(self) -> "Example":
        """With all before the last answer as its prompt."""
        return Example(self.ids, self.gaps[-1].stop) if self.gaps else self

    @property
    def prompt(self) -> tuple[int, ...]:
        return self.ids[: self.start]

    @property
    def labels(self) -> tuple[int, ...]:
        return tuple(self.ids[at] for at in self.scored) if self.gaps else self.ids[self.start :]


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


class Encoder:
    """Turns rows' texts into examples for one tokenizer."""

    def __init__(self, tokenizer: Any, system_prompt: str | None = None) -> None:
        self.tokenizer = tokenizer
        own = tokenizer.get_chat_template() if tokenizer.chat_template else PLAIN_TEMPLATE
        self._template = STOPPED_CLOCK + own
        self._system = [{"role": "system", "content": system_prompt}] if system_prompt else []
        # A marked answer shows what the template writes on either side of any answer.
        mark = "ANSWERMARK"
        (prompt,), (whole,) = self._render([("?", mark)])
        head, found, self._tail = whole.partition(mark)
        if not found:
            raise InputError("The chat template drops the assistant's answer. Fix the template.")
        preamble = head.removeprefix(prompt) if head.startswith(prompt) else ""
        self._preamble = preamble if preamble.strip() else ""
        self.end = self._end_of_turn()

    def encode(self, texts: Sequence[Text]) -> list[Example]:
        examples = []
        for start in range(0, len(texts), CHUNK):
            chunk = texts[start : start + CHUNK]
            chats = iter(self._chats([text for text in chunk if text[0]]))
            examples += [next(chats) if text[0] else self._document(text[1]) for text in chunk]
        return examples

    def _document(self, text: str) -> Example:
        """No template: a token that starts a text, all of its own, and the one that ends it."""
        first, last = self.tokenizer.bos_token_id, self.tokenizer.eos_token_id
        last = self.end if last is None else last
        return Example((last if first is None else first, *self._ids([text])[0], last), 1)

    def _chats(self, pairs: Sequence[Text]) -> list[Example]:
        if not pairs:
            return []
        prompts, wholes = self._render(pairs)
        prompts = [prompt + self._preamble for prompt in prompts]
        answers = [
            whole.removeprefix(prompt).removesuffix(self._tail)
            if whole.startswith(prompt)
            else answer
            for prompt, whole, (_, answer, *_) in zip(prompts, wholes, pairs, strict=True)
        ]
        texts = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
        examples = []
        for prompt, ids, answer in zip(self._ids(prompts), self._ids(texts), answers, strict=True):
            if ids[: len(prompt)] != prompt:  # a token spans the seam: keep the prompt's own ids
                ids = prompt + self._ids([answer])[0]
            examples.append(Example((*ids, self.end), len(prompt)))
        return list(map(self._with_earlier_answers, examples, pairs, prompts))

    def _with_earlier_answers(self, last: Example, text: Text, prompt: str) -> Example:
        """Score them too, as the template shows them in the last prompt, with their end tokens."""
        question, answer, *history = text
        if all(role != "assistant" for role, _ in history):
            return last
        used = set(prompt)
        mark = next(mark for mark in map(chr, count(PRIVATE_USE)) if mark not in used)
        marked = [(r, mark + said + mark if r == "assistant" else said) for r, said in history]
        pieces = self._render([(question, answer, *marked)])[0][0].split(mark)
        ends = list(accumulate(map(len, pieces)))
        found = self.tokenizer(
            "".join(pieces) + self._preamble,
            add_special_tokens=False,
            return_offsets_mapping=True,
            verbose=False,
        )
        if tuple(found["input_ids"]) != last.prompt or "offset_mapping" not in found:
            raise InputError(
                "The chat template rewrites earlier answers, so they cannot be found in the "
                "prompt. Give each turn as a row of its own."
            )
        spans = []
        for begin, end in zip(ends[::2], ends[1::2], strict=False):
            own = [at for at, (a, b) in enumerate(found["offset_mapping"]) if a < end and b > begin]
            spans.append((own[0], own[-1] + 1 + (last.ids[own[-1] + 1] == self.end)))
        starts = [*(start for start, _ in spans), last.start]
        gaps = map(range, (stop for _, stop in spans), starts[1:])
        return Example(last.ids, max(starts[0], 1), tuple(gaps))

    def _ids(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]

    def _render(self, texts: Sequence[Text]) -> tuple[list[str], list[str]]:
        """Each chat up to its last answer, and with it. A chat's own system prompt wins."""
        asked, answered = [], []
        for question, answer, *history in texts:
            system = [] if history and history[0][0] == "system" else self._system
            turns = [*history, ("user", question), ("assistant", answer)]
            answered.append(system + [{"role": role, "content": said} for role, said in turns])
            asked.append(answered[-1][:-1])
        options = {
            "tokenize": False,
            "chat_template": self._template,
            "date_string": FIXED_DATE.strftime("%d %b %Y"),
        }
        try:
            return (
                self.tokenizer.apply_chat_template(asked, add_generation_prompt=True, **options),
                self.tokenizer.apply_chat_template(answered, **options),
            )
        except TemplateError as error:
            raise InputError(
                f"The chat template refused the conversation: {error}. Let user and assistant "
                "take turns. If the model has no system role, unset data.system_prompt."
            ) from error

    def _end_of_turn(self) -> int:
        """The first added token that the template writes after an answer, else end-of-text."""
        added = self.tokenizer.added_tokens_decoder
        for token in self._ids([self._tail])[0]:
            if token in added and added[token].content.strip():
                return token
        if self.tokenizer.eos_token_id is None:
            raise InputError("The tokenizer has no token that ends an answer. Set its eos_token.")
        return self.tokenizer.eos_token_id
