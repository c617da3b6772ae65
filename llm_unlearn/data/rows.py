"""A row: a chat, or text that goes to the model as it is."""

import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from llm_unlearn.errors import InputError
from llm_unlearn.runtime.files import digest

# The roles of text that gets no chat template. A document is one completion.
PROMPT, COMPLETION = "prompt", "completion"
SYSTEM_ROLES = ("system", "developer")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")

TYPOGRAPHY = str.maketrans("‘’“”‐–—", "''\"\"---")
ACCENT = re.compile("[\u0300-\u036f\u05b0-\u05bd\u064b-\u065f]")  # also Hebrew and Arabic vowels
STROKES = str.maketrans("øØłŁđĐı", "oOlLdDi")

# Scripts without spaces, in which each character counts as a word.
UNSPACED = "\u0e00-\u0eff\u2e80-\u9fff"
WORD = re.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]+")


class Message(NamedTuple):
    """One turn.

    Attributes:
        is_target: Whether training takes its loss on this turn.
        fields: As JSON, what else a chat template may read of it, such as its tool calls.
    """

    role: str
    content: str
    is_target: bool
    fields: str = ""

    @classmethod
    def of(cls, role: str, content: str) -> Message:
        return cls(role, content, role in ("assistant", COMPLETION))

    @property
    def text(self) -> str:
        """Its reasoning, its content, and the arguments of its tool calls."""
        if not self.fields:
            return self.content
        fields = json.loads(self.fields)
        calls = [call.get("function", call) for call in fields.get("tool_calls", ())]
        arguments = [parsed(call.get("arguments")) for call in calls]
        return "\n".join(_strings([*map(fields.get, REASONING_FIELDS), self.content, arguments]))


class Window(NamedTuple):
    """A part of a long document: the positions of its tokens, and of the first that is scored."""

    document: Row
    tokens: range
    start: int


@dataclass(frozen=True)
class Row:
    """One row.

    Attributes:
        extra: Its other columns, such as TOFU's perturbed answers.
        options: As JSON, its arguments for the chat template, such as `tools`.
    """

    id: str
    messages: tuple[Message, ...] = field(repr=False)
    has_own_id: bool = False
    extra: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    options: str = field(default="", repr=False)
    window: Window | None = field(default=None, repr=False)

    @cached_property
    def text(self) -> tuple[Any, ...]:
        """All that decides the row's tokens. Stored results are known by its hash."""
        roles = [message.role for message in self.messages]
        is_plain = all(m == Message.of(m.role, m.content.strip()) for m in self.messages)
        if is_plain and not (self.options or self.window):  # in the form that format 1 hashed
            if roles == [COMPLETION]:
                return "", self.answer
            if roles[-2:] == ["user", "assistant"]:
                return self.question, self.answer, *(message[:2] for message in self.messages[:-2])
        return self.messages, self.options, self.window and self.window[1:]

    @property
    def question(self) -> str:
        """What the user said last before the last answer."""
        return "" if self._asked is None else self.messages[self._asked].text

    @property
    def answer(self) -> str:
        return "" if self._answered is None else self.messages[self._answered].text

    @property
    def said(self) -> list[str]:
        """Every turn but the system's. There are at least two, as if a document had no question."""
        said = [message.text for message in self.messages if message.role not in SYSTEM_ROLES]
        return [""] * (2 - len(said)) + said

    @property
    def turns(self) -> list[str]:
        """Every turn, also the system's."""
        return [message.text for message in self.messages]

    @property
    def whole(self) -> Row:
        return self.window.document if self.window else self

    def asked(self, question: str) -> Row:
        return self._with_content(self._asked, Message.of("user", question))

    def answered(self, answer: str) -> Row:
        return self._with_content(self._answered, Message.of("assistant", answer))

    @cached_property
    def _answered(self) -> int | None:
        turns = enumerate(self.messages)
        return max((at for at, m in turns if m.is_target and m.text.strip()), default=None)

    @cached_property
    def _asked(self) -> int | None:
        turns = enumerate(self.messages[: self._answered])
        return max((at for at, m in turns if m.role in ("user", PROMPT)), default=None)

    def _with_content(self, at: int | None, new: Message) -> Row:
        """With other content in one turn. If there is no such turn, with `new` first or last."""
        turns = list(self.messages)
        if at is None:
            turns.insert(len(turns) if new.is_target else 0, new)
        else:
            turns[at] = turns[at]._replace(content=new.content, fields="")
        return replace(self, messages=tuple(turns), window=None)

    def texts(self, column: str) -> list[str]:
        """The one or more texts in another column."""
        cell = self.extra.get(plain_name(column))
        if isinstance(cell, str) and re.fullmatch(r"""\s*\[\s*["'].*]\s*""", cell, re.S):
            try:
                cell = json.loads(cell)
            except ValueError, RecursionError:
                raise InputError(
                    f"Row {self.id!r} has a list in the column {column} that is not JSON. "
                    'Write it as ["one", "two"].'
                ) from None
        texts = [cell] if isinstance(cell, str) else cell
        if not (isinstance(texts, list) and texts and all(isinstance(t, str) and t for t in texts)):
            raise InputError(
                f"Row {self.id!r} lacks text in the column {column}. Give every row some there."
            )
        return texts


def parsed(value: Any) -> Any:
    """What a string of JSON holds. Anything else stays as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError, RecursionError:
        return value


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
    elif value not in (None, "") and not isinstance(value, bool):
        yield str(value)


def wholes(rows: Iterable[Row]) -> list[Row]:
    """The rows, with each document in the place of its windows."""
    return list(dict.fromkeys(row.whole for row in rows))


def plain_name(column: object) -> str:
    """A column's name, whatever its case and spacing."""
    return "_".join(str(column).lower().split())


def folded(text: str) -> str:
    """Without what saving a text again may change: case, spaces, quotes and invisible marks."""
    letters = unicodedata.normalize("NFKC", text).casefold().translate(TYPOGRAPHY)
    return "".join(c for c in letters if not (c.isspace() or unicodedata.category(c) == "Cf"))


def unaccented(text: str) -> str:
    letters = ACCENT.sub("", unicodedata.normalize("NFKD", text))
    return unicodedata.normalize("NFC", letters).translate(STROKES)


def rows_digest(rows: Iterable[Row]) -> str:
    return digest([(row.id, *row.text) for row in rows])


def sample(rows: Iterable[Row], size: int) -> list[Row]:
    """A random-looking choice by the rows' text, which adding or removing others hardly alters."""
    return sorted(rows, key=lambda row: digest(row.text))[:size]


def sample_apart(rows: Iterable[Row], size: int, purpose: str, avoid: Iterable[Row]) -> list[Row]:
    """Like `sample`, but independent for each `purpose`, and taking the rows in `avoid` last."""
    avoided = set(avoid)
    return sorted(rows, key=lambda row: (row in avoided, digest([purpose, row.text])))[:size]
