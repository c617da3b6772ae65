"""Rows to examples. The tokens are those of the whole rendered row, as a trainer makes them.

A turn's place in the rendering is where it differs from the rendering with a mark in that turn's
stead. So a template may rewrite the turn or those before it, as reasoning templates do.
"""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, count
from typing import Any

from jinja2 import TemplateError

from llm_unlearn.data.formats import Chat, Render, opening_text, renderer
from llm_unlearn.data.rows import (
    COMPLETION,
    PROMPT,
    REASONING_FIELDS,
    SYSTEM_ROLES,
    WORD,
    Message,
    Row,
    parsed,
)
from llm_unlearn.data.tokens import Example, common_length
from llm_unlearn.errors import InputError, first_few
from llm_unlearn.runtime.progress import warn_once

PRIVATE_USE = 0xF0000  # the first of the characters that can mark a turn
CHAT_ROLES = {PROMPT: "user", COMPLETION: "assistant"}
REFUSALS = (TemplateError, TypeError, ValueError)  # what a template raises of a chat


class Tokens:
    """A text's ids, and which of them hold which characters."""

    def __init__(self, tokenizer: Any, text: str) -> None:
        self._encode = partial(tokenizer, add_special_tokens=False, verbose=False)
        found = self._encode(text, return_offsets_mapping=tokenizer.is_fast)
        self.text, self.ids = text, found["input_ids"]
        self._offsets = found.get("offset_mapping")

    def holding(self, begin: int, end: int) -> range:
        """The positions of the tokens with any of these characters."""
        if self._offsets is None:
            before, through = (self._encode(self.text[:at])["input_ids"] for at in (begin, end))
            return range(common_length(before, self.ids), min(len(through), len(self.ids)))
        first = bisect_right(self._offsets, begin, key=lambda offsets: offsets[1])
        return range(first, bisect_left(self._offsets, end, key=lambda offsets: offsets[0]))


class Encoder:
    """Turns rows into examples, for one tokenizer and one format.

    Attributes:
        end: The token that ends an answer.
    """

    def __init__(
        self,
        tokenizer: Any,
        system_prompt: str | None = None,
        prompt_format: str | None = None,
        template: str | None = None,
    ) -> None:
        self.tokenizer, self._formats_prompts = tokenizer, bool(prompt_format or template)
        self._render = renderer(tokenizer, prompt_format, template)
        self._system = [{"role": "system", "content": system_prompt}] if system_prompt else []
        self._opening = opening_text(tokenizer)
        self._added = {i for i, t in tokenizer.added_tokens_decoder.items() if t.content.strip()}
        # A marked answer shows what the format writes on either side of any answer.
        chat = self._chat([Message.of("user", "?"), Message.of("assistant", "ANSWERMARK")])
        try:
            head, found, tail = self._render(chat).partition("ANSWERMARK")
            prompt = self._render(chat[:-1], add_generation_prompt=True)
        except REFUSALS as error:
            raise _refusal("the conversation", error) from error
        if not found:
            raise InputError("The chat template drops the assistant's answer. Fix the template.")
        self._lead = lead if (lead := head.removeprefix(prompt)).isspace() else ""
        ends = [*filter(self._added.__contains__, Tokens(tokenizer, tail).ids)]
        if (end := next(iter(ends), tokenizer.eos_token_id)) is None:
            raise InputError("The tokenizer has no token that ends an answer. Set its eos_token.")
        self.end: int = end

    def encode(self, rows: Sequence[Row], warns: bool = True) -> list[Example]:
        examples, cut = [], []
        for row in rows:
            try:
                example, is_whole = self._raw(row) if self.is_raw(row) else self._templated(row)
            except REFUSALS as error:
                raise _refusal(f"row {row.id!r}", error) from error
            examples.append(example)
            cut += [] if is_whole else [row.id]
        if warns and cut:
            warn_once(
                f"WARNING: The chat template leaves out text of the rows {first_few(cut)}, such as "
                "reasoning or tool calls, so it is not unlearned. If the model was trained with "
                "another template, give that as data.chat_template."
            )
        if warns and (unanswered := [row.id for row in rows if not row.answer]):
            warn_once(
                f"The rows {first_few(unanswered)} have no answer, so their prompt is scored."
            )
        return examples

    def is_raw(self, row: Row) -> bool:
        """Whether a row's text goes to the model as it is."""
        roles = [message.role for message in row.messages]
        is_formatted = self._formats_prompts and roles == [PROMPT, COMPLETION]
        return roles[0] in CHAT_ROLES and not is_formatted

    def _raw(self, row: Row) -> tuple[Example, bool]:
        """With the tokenizer's own start token and the end token, unless the text has them."""
        texts = [message.content for message in row.messages]
        opening = "" if "".join(texts).startswith(self._opening) else self._opening
        closing = self.tokenizer.eos_token or self.tokenizer.decode([self.end])
        texts[-1] += "" if "".join(texts).endswith(closing) else closing
        tokens = Tokens(self.tokenizer, opening + "".join(texts))
        starts = list(accumulate(map(len, texts), initial=len(opening)))
        spans = (tokens.holding(starts[at], starts[at + 1]) for at in _targets(row.messages))
        return _example(row, tokens.ids, {at for span in spans for at in span}), True

    def _templated(self, row: Row) -> tuple[Example, bool]:
        """Also returns whether the rendering has all of the row's text."""
        render = partial(self._render, **json.loads(row.options or "{}"))
        chat, text, is_whole = _best_rendering(render, self._chat(row.messages), row)
        tokens, scored = Tokens(self.tokenizer, text), set[int]()
        mark = next(mark for mark in map(chr, count(PRIVATE_USE)) if mark not in text)
        for at in (at + len(chat) - len(row.messages) for at in _targets(row.messages)):
            if chat[at].get("tool_calls"):
                span = self._call_span(render, chat, at, tokens, mark)
            else:
                begin, end = _difference(text, render(_marked(chat, at, mark)))
                if begin >= end:
                    continue
                begin -= len(self._lead) * text.endswith(self._lead, 0, begin)
                span = self._with_end(tokens.holding(begin, end), tokens.ids, at == len(chat) - 1)
            scored.update(span)
        if len(chat) - len(row.messages) + _targets(row.messages)[-1] == len(chat) - 1:
            del tokens.ids[
                max(scored, default=0) + 1 :
            ]  # what the template adds, such as a newline
        return _example(row, tokens.ids, scored), is_whole

    def _with_end(self, span: range, ids: list[int], is_last: bool) -> range:
        """With the special token that follows. If the last answer has none, `ids` gets `end`."""
        for at in range(span.stop, len(ids)):
            if ids[at] in self._added:
                return range(span.start, at + 1)
            if self.tokenizer.decode(ids[at : at + 1]).strip():
                break
        if is_last:
            ids[span.stop :] = [self.end]
        return range(span.start, span.stop + is_last)

    def _call_span(self, render: Render, chat: Chat, at: int, tokens: Tokens, mark: str) -> range:
        """The tokens of a turn with tool calls, which the turns with their results depend on."""
        asked = next((n for n in range(at, len(chat)) if chat[n]["role"] == "user"), len(chat))
        begin = common_length(tokens.text, render(_marked(chat[: at + 1], at, mark) + chat[asked:]))
        marked = (
            [*chat[:n], chat[n] | {"content": mark}, *chat[n + 1 :]]
            for n in range(at + 1, len(chat))
        )
        end = common_length(
            tokens.text, next((x for x in map(render, marked) if mark in x), tokens.text)
        )
        span = tokens.holding(begin, end)
        closing = {self.end, Tokens(self.tokenizer, render(chat[: at + 1]).rstrip()[-64:]).ids[-1]}
        last = next((n for n in reversed(span) if tokens.ids[n] in closing), span.stop - 1)
        return range(span.start, last + 1)

    def _chat(self, messages: Sequence[Message]) -> Chat:
        """As a template reads them. A chat's own system prompt wins."""
        chat = [
            {"role": CHAT_ROLES.get(role, role), "content": content} | json.loads(fields or "{}")
            for role, content, _, fields in messages
        ]
        return chat if chat[0]["role"] in SYSTEM_ROLES else self._system + chat


def _targets(messages: Sequence[Message]) -> list[int]:
    """The turns to score. In a row without an answer, they are what the user typed."""
    spoken = [at for at, m in enumerate(messages) if m.text.strip() or "tool_calls" in m.fields]
    targets = [at for at in spoken if messages[at].is_target]
    return targets or [at for at in spoken if messages[at].role not in SYSTEM_ROLES]


def _example(row: Row, ids: list[int], scored: set[int]) -> Example:
    if not scored - {0}:  # nothing predicts the first token
        raise InputError(f"The chat template leaves nothing of row {row.id!r}. Fix the template.")
    return Example.scoring(ids, scored - {0})


def _marked(chat: Chat, at: int, mark: str) -> Chat:
    own = {k: v for k, v in chat[at].items() if k not in (*REASONING_FIELDS, "tool_calls", "input")}
    return [*chat[:at], own | {"content": mark}, *chat[at + 1 :]]


def _difference(text: str, other: str) -> tuple[int, int]:
    """Where the part of `text` begins and ends that `other` does not have."""
    return common_length(text, other), len(text) - common_length(text[::-1], other[::-1])


def _best_rendering(render: Render, chat: Chat, row: Row) -> tuple[Chat, str, bool]:
    """The chat as it was written or, if the template then takes more of it, in the usual form."""
    found, refusal = list[tuple[int, int, Chat, str]](), None
    for form in _forms(chat):
        try:
            text = render(form)
        except REFUSALS as error:
            refusal = refusal or error
            continue
        if not (lost := sum(_count_absent(said, text) for said in row.turns)):
            return form, text, True
        found.append((lost, len(found), form, text))
    if not found:
        raise refusal or ValueError
    return *min(found)[2:], False


def _forms(chat: Chat) -> Iterator[Chat]:
    def usual(message: dict[str, Any]) -> dict[str, Any]:
        new = message | ({"role": "system"} if message["role"] in SYSTEM_ROLES else {})
        if reasoning := next(filter(None, map(message.get, REASONING_FIELDS)), None):
            new |= dict.fromkeys(REASONING_FIELDS, reasoning)
        if calls := message.get("tool_calls"):
            new["tool_calls"] = list(map(with_parsed_arguments, calls))
        return new

    def with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
        arguments = parsed(call["function"].get("arguments", {}))
        return call | {"function": call["function"] | {"arguments": arguments}}

    yield chat
    yield list(map(usual, chat))


def _count_absent(said: str, text: str) -> int:
    """The number of words of a turn that the rendering lacks. Tags such as <think> are no words."""
    if said.strip() in text:
        return 0
    words = set(WORD.findall(re.sub(r"</?\w+>", " ", said)))
    return sum(word not in text and json.dumps(word)[1:-1] not in text for word in words)


def _refusal(what: str, error: Exception) -> InputError:
    if isinstance(error, InputError):
        return error
    return InputError(
        f"The chat template refused {what}: {str(error)[:200]}. Let user and assistant take "
        "turns. If the model has no system role, unset data.system_prompt."
    )
