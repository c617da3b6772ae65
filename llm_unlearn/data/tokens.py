"""Rows to token ids, through the model's chat template."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any

from jinja2 import TemplateError

from llm_unlearn.errors import InputError

# Templates that print today's date would make results drift. This is OpenUnlearning's date.
FIXED_DATE = date(2025, 4, 10)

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
    "{% else %}{{ ' ' + m.content }}{% endif %}{% endfor %}"
)


@dataclass(frozen=True)
class Example:
    """A prompt followed by its scored tokens: the answer and the end-of-turn token."""

    ids: tuple[int, ...]
    start: int

    @property
    def prompt(self) -> tuple[int, ...]:
        return self.ids[: self.start]

    @property
    def labels(self) -> tuple[int, ...]:
        return self.ids[self.start :]


class Encoder:
    """Turns (question, answer) pairs into examples for one tokenizer."""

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

    def encode(self, pairs: Sequence[tuple[str, str]]) -> list[Example]:
        if not pairs:
            return []
        prompts, wholes = self._render(pairs)
        prompts = [prompt + self._preamble for prompt in prompts]
        answers = [
            whole.removeprefix(prompt).removesuffix(self._tail)
            if whole.startswith(prompt)
            else answer
            for prompt, whole, (_, answer) in zip(prompts, wholes, pairs, strict=True)
        ]
        texts = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
        examples = []
        for prompt, ids, answer in zip(self._ids(prompts), self._ids(texts), answers, strict=True):
            if ids[: len(prompt)] != prompt:  # a token spans the seam: keep the prompt's own ids
                ids = prompt + self._ids([answer])[0]
            examples.append(Example((*ids, self.end), len(prompt)))
        return examples

    def _ids(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]

    def _render(self, pairs: Sequence[tuple[str, str]]) -> tuple[list[str], list[str]]:
        """Each pair's text up to the answer, and with it."""
        asked = [[*self._system, {"role": "user", "content": question}] for question, _ in pairs]
        answered = [
            [*chat, {"role": "assistant", "content": answer}]
            for chat, (_, answer) in zip(asked, pairs, strict=True)
        ]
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
                f"The chat template refused the conversation: {error}. "
                "If the model has no system role, unset data.system_prompt."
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
