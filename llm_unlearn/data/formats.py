"""How messages become the text that a model was trained on: a chat template, or a pattern."""

import re
from collections.abc import Callable
from datetime import date
from functools import partial
from typing import Any

from llm_unlearn.data.rows import SYSTEM_ROLES
from llm_unlearn.errors import InputError

Chat = list[dict[str, Any]]
Render = Callable[..., str]  # takes a chat, and arguments for its template

# Templates that print today's date would make results drift. This is OpenUnlearning's date.
FIXED_DATE = date(2025, 4, 10)

# Hides the clock that transformers gives to templates. A Python function cannot be passed in.
STOPPED_CLOCK = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f"|replace('%{c}', '{FIXED_DATE:%{c}}')" for c in "aAbBdFHIjmMpSTyY")
    + f"|replace('%-d', '{FIXED_DATE.day}')"
    + " }}{% endmacro %}\n"
)

# For a tokenizer that has no template.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for m in messages %}"
    "{% if m.role == 'system' %}{{ m.content + '\n\n' }}"
    "{% elif m.role != 'assistant' %}{{ 'Question: ' + m.content + '\nAnswer:' }}"
    "{% else %}{{ ' ' + m.content + ('' if loop.last else eos_token + '\n') }}{% endif %}"
    "{% endfor %}"
)

CHAT = "chat"  # the name of the chat template among the formats
ALPACA = (
    "Below is an instruction that describes a task{}. "
    "Write a response that appropriately completes the request.\n\n"
)
INSTRUCTION = "### Instruction:\n{question}\n\n### Response:\n{answer}"
WITH_INPUT = "### Instruction:\n{question}\n\n### Input:\n{input}\n\n### Response:\n{answer}"

# Each common format's pattern, and perhaps another for a row with Alpaca's `input`.
PATTERNS = {
    "alpaca": (
        ALPACA.format("") + INSTRUCTION,
        ALPACA.format(", paired with an input that provides further context") + WITH_INPUT,
    ),
    "instruction": (INSTRUCTION, WITH_INPUT),
    "question": ("Question: {question}\nAnswer: {answer}",),
    "headed-question": ("### Question: {question}\n### Answer: {answer}",),
    "guanaco": ("### Human: {question}### Assistant: {answer}",),
    "vicuna": ("USER: {question} ASSISTANT: {answer}",),
    "inst": ("[INST] {question} [/INST] {answer}",),
    "chatml": ("<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n{answer}",),
    "bare": ("{question}\n{answer}",),
}
PLACE = re.compile(r"\{(bos|eos|system|question|input|answer)\}")


def renderer(tokenizer: Any, prompt_format: str | None, template: str | None = None) -> Render:
    """The format with this name or pattern; else `template`, or the tokenizer's own."""
    if prompt_format in (None, CHAT):
        return partial(_by_template, tokenizer, template)
    name = prompt_format.removeprefix("{bos}")
    start = prompt_format.removesuffix(name)
    patterns = [start + each for each in PATTERNS.get(name, [name.replace("\\n", "\n")])]
    if not re.search(r"\{question\}.*\{answer\}", patterns[0], re.S):
        raise InputError(
            f"data.prompt_format is none of {', '.join([CHAT, *PATTERNS])}, and no pattern. "
            r"Write one as in 'Q: {question}\nA: {answer}'."
        )
    return partial(_by_pattern, tokenizer, opening_text(tokenizer), patterns)


def opening_text(tokenizer: Any) -> str:
    """What the tokenizer itself puts before a text: its start token, or nothing."""
    ids = tokenizer("a")["input_ids"]
    return tokenizer.bos_token if ids[0] == tokenizer.bos_token_id else ""


def _by_template(tokenizer: Any, template: str | None, chat: Chat, **options: Any) -> str:
    if template is None and tokenizer.chat_template:
        template = tokenizer.get_chat_template(tools=options.get("tools"))
    fixed = {"tokenize": False, "chat_template": STOPPED_CLOCK + (template or PLAIN_TEMPLATE)}
    day = {"date_string": FIXED_DATE.strftime("%d %b %Y")}
    return tokenizer.apply_chat_template(chat, **day | options | fixed)


def _by_pattern(tokenizer: Any, opening: str, patterns: list[str], chat: Chat, **_: Any) -> str:
    """The pattern once for each exchange, with the end token after each answer."""
    start, end = tokenizer.bos_token or "", tokenizer.eos_token or ""
    system = "\n\n".join(m["content"] for m in chat if m["role"] in SYSTEM_ROLES)
    text, closing = f"{system}\n\n" if system and "{system}" not in patterns[0] else "", ""
    for message in chat:
        values = {"bos": start, "eos": end, "system": system, "input": message.get("input", "")}
        if message["role"] == "assistant":
            text += message["content"] + closing + end * (not closing.rstrip().endswith(end))
        elif message["role"] not in SYSTEM_ROLES:
            pattern, question = patterns[-1 if values["input"] else 0], message["content"]
            if "{input}" in pattern:
                question = question.removesuffix("\n" + values["input"])
            asking, closing = (
                _filled(part, values | {"question": question})
                for part in pattern.removeprefix("{bos}").split("{answer}", 1)
            )
            text += asking
    opening = start if patterns[0].startswith("{bos}") else opening
    return text if text.startswith(opening) else opening + text


def _filled(pattern: str, values: dict[str, str]) -> str:
    return PLACE.sub(lambda place: values.get(place[1], ""), pattern)
