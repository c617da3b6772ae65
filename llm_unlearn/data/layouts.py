"""The layouts of training files: which columns each has, and the messages that they make."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from llm_unlearn.data.cells import as_text, is_blank
from llm_unlearn.data.messages import as_json, read_messages
from llm_unlearn.data.rows import (
    COMPLETION,
    PROMPT,
    REASONING_FIELDS,
    SYSTEM_ROLES,
    Message,
    Row,
    parsed,
    plain_name,
)
from llm_unlearn.errors import InputError

Form = tuple[str, ...]  # the columns that tell a layout
EXCHANGE: Form = ("question", "answer")
CHAT: Form = ("messages",)
DOCUMENT: Form = ("text",)
# Beside the layouts' own, the columns whose text a trainer may put before the model.
PROMPT_COLUMNS = {
    *("context", "contexts", "passage", "document", "documents", "history", "query"),
    *("system", "system_prompt", "tools", "functions", "chat_template_kwargs", "chosen"),
    *("rationale", "explanation", "cot", "complex_cot", "think", *REASONING_FIELDS),
}
NESTED = re.compile(r"""\s*(\[\s*([\[({]|array\(|list\()|\{\s*['"])""")
MESSAGES = re.compile(r"""\s*\[\s*\{\s*['"](role|content|from|value)['"]\s*:""")


@dataclass(frozen=True)
class Columns:
    """The user's own names for any of `id`, `question`, `answer`, `messages` and `text`."""

    renamed: Mapping[str, str] = field(default_factory=dict)

    def name(self, part: str) -> str:
        return plain_name(self.renamed.get(part, part))

    @property
    def forms(self) -> list[Form]:
        named = [form for form in (EXCHANGE, CHAT, DOCUMENT) if set(form) & set(self.renamed)]
        return named or list(LAYOUTS)

    def form_in(self, names: Collection[str]) -> Form | None:
        return next((f for f in self.forms if all(self.name(p) in names for p in f)), None)

    def __str__(self) -> str:
        forms = self.forms[:6]
        return ", or ".join(" and ".join(map(repr, map(self.name, form))) for form in forms)


@dataclass(frozen=True)
class Cells:
    """One record under its `plain_name`s. A cell that is read is taken out of it."""

    values: dict[str, Any]
    columns: Columns
    place: str

    def take(self, *parts: str) -> Any:
        """The first of these cells that is filled."""
        cells = (self.values.pop(self.columns.name(part), None) for part in parts)
        return next((cell for cell in cells if not is_blank(cell)), None)

    def nested(self, kind: type, *parts: str) -> Any:
        """The first of these cells that holds a list or a dict, as `kind` says, or an empty one."""
        for part in parts:
            cell = parsed(self.values.get(self.columns.name(part)))
            if isinstance(cell, str) and NESTED.match(cell):
                raise InputError(
                    f"{self.place}: cannot read the {part}. In a CSV file write the "
                    f"{kind.__name__} as JSON."
                )
            if isinstance(cell, kind) and self.take(part) and cell:
                return cell
        return kind()

    def text(self, *parts: str) -> str:
        return as_text(self.take(*parts), f"{self.place}: the {parts[0]}")


def read_layout(cells: Cells) -> tuple[tuple[Message, ...], str]:
    """Return a record's messages, and its arguments for the chat template."""
    form = _form_of(cells)
    messages, options = LAYOUTS[form](cells, *form), {}
    if not any(m.text.strip() for m in messages if m.role not in SYSTEM_ROLES):
        raise InputError(f"{cells.place} has an empty {form[0]}. Fill it in, or remove the row.")
    if messages[0].role not in (PROMPT, COMPLETION) and not _is_plain(cells, form):
        if messages[0].role not in SYSTEM_ROLES and (text := cells.text("system", "system_prompt")):
            messages.insert(0, Message.of("system", text))
        options = {"tools": tools} if (tools := cells.nested(list, "tools", "functions")) else {}
        options |= cells.nested(dict, "chat_template_kwargs")
    return tuple(messages), as_json(options)


def unread_columns(row: Row, columns: Columns) -> list[str]:
    """A row's further columns with text that the model may have seen, and that the row lacks."""
    mapped = columns.forms != list(LAYOUTS)  # then the user has chosen among the layouts
    known = PROMPT_COLUMNS.union(*([("input",)] if mapped else LAYOUTS))
    names = [name for name in row.extra if name in known]
    return [name for name in names if not _holds("\n".join(row.turns), row.extra[name])]


def _holds(text: str, cell: object) -> bool:
    """Whether all the words of a cell, or of the messages in it, are in the text."""
    if isinstance(cell := parsed(cell), Mapping):
        cell = [item for name, item in cell.items() if name not in ("role", "from", "type")]
    if isinstance(cell, list):
        return all(_holds(text, item) for item in cell)
    return not isinstance(cell, str) or cell.strip() in text


def _is_plain(cells: Cells, form: Form) -> bool:
    """Beside plain questions, a column such as `system` is as likely to be a label as a prompt."""
    return form == EXCHANGE and cells.columns.name("question") != "instruction"


def _form_of(cells: Cells) -> Form:
    names, columns, place = cells.values.keys(), cells.columns, cells.place
    used = {name for name, cell in cells.values.items() if not is_blank(cell)}
    # Tables that were joined have the columns of several layouts, and fill those of one a row.
    if (form := columns.form_in(used) or columns.form_in(names)) is None:
        raise InputError(
            f"{place} has no column {columns}. Name them so, or map yours, as in "
            "data.columns.question=request."
        )
    if form == EXCHANGE and CHAT in columns.forms and "messages" in used:
        raise InputError(
            f"{place} has both messages and a question with its answer. Say which the model was "
            "trained on, with data.columns.messages=messages or data.columns.answer=answer."
        )
    if form == DOCUMENT and EXCHANGE in columns.forms and used & set(EXCHANGE):
        raise InputError(
            f"{place} has a text beside a question or an answer. Say what it is, with "
            "data.columns.answer=text, data.columns.question=text or data.columns.text=text."
        )
    # A text that holds the other two is what a template made of them.
    pair = columns.form_in(used - {"text"}) if form == DOCUMENT else None
    values = cells.values
    if pair and len(pair) == 2 and not _holds(str(values["text"]), [*map(values.get, pair)]):
        raise InputError(
            f"{place} has a text beside its {pair[0]} and {pair[1]}. If the model was trained on "
            "the text, set data.columns.text=text. If not, rename that column."
        )
    return form


def _exchange(cells: Cells, question: str, answer: str) -> list[Message]:
    """Alpaca's `input` follows the instruction, and its `history` comes before."""
    is_alpaca = cells.columns.name(question) == "instruction"
    asked, said = cells.text(question).strip(), cells.text(answer).strip()
    given = cells.text("input", "context").strip() if is_alpaca else ""
    if not (asked or given):
        raise InputError(f"{cells.place} has an empty {question}. Fill it in, or remove the row.")
    pairs = [] if _is_plain(cells, (question, answer)) else cells.nested(list, "history")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise InputError(f"{cells.place}: write the history as a list of [question, answer].")
    messages = [
        Message.of(role, as_text(text, f"{cells.place}: the history"))
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    fields = as_json(asked and given and {"input": given})
    messages.append(Message("user", f"{asked}\n{given}".strip(), False, fields))
    return messages + [Message.of("assistant", said)] * bool(said)


def _chat(cells: Cells, column: str) -> list[Message]:
    return read_messages(cells.take(column) or [], cells.place)


def _document(cells: Cells, column: str) -> list[Message]:
    return [Message.of(COMPLETION, cells.text(column).strip())]


def _prompt_and_completion(cells: Cells, prompt: str, completion: str) -> list[Message]:
    """Two texts that are joined as they are, or two lists of messages."""
    start = parsed(cells.values[prompt])
    is_chat = isinstance(start, list) and start and isinstance(start[0], Mapping)
    if not (is_chat or (isinstance(start, str) and MESSAGES.match(start))):
        return [
            Message.of(PROMPT, cells.text(prompt)),
            Message.of(COMPLETION, cells.text(completion)),
        ]
    context = [message._replace(is_target=False) for message in _chat(cells, prompt)]
    return context + _chat(cells, completion)


def _segments(cells: Cells, column: str) -> list[Message]:
    """axolotl's texts without a template, each with a `label` that says if it is trained on."""
    segments = cells.nested(list, column)
    if not all(isinstance(each, Mapping) and {"label", "text"} <= set(each) for each in segments):
        raise InputError(f"{cells.place}: give each of the segments a `label` and a `text`.")
    return [
        Message.of(COMPLETION if each["label"] else PROMPT, as_text(each["text"], cells.place))
        for each in segments
    ]


# The first layout whose columns a record has is the one that it is read in.
LAYOUTS: dict[Form, Callable[..., list[Message]]] = {
    EXCHANGE: _exchange,
    CHAT: _chat,
    DOCUMENT: _document,
    ("conversations",): _chat,
    ("prompt", "completion"): _prompt_and_completion,
    ("instruction", "output"): _exchange,
    ("instruction", "response"): _exchange,
    ("input", "output"): _exchange,
    ("prompt", "response"): _exchange,
    ("question", "response"): _exchange,
    ("conversation",): _chat,
    ("segments",): _segments,
}
