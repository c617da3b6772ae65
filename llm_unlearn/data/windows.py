"""A long document as overlapping windows, in which each of its tokens is scored once."""

from dataclasses import replace
from typing import Any

from llm_unlearn.data.rows import COMPLETION, Message, Row, Window
from llm_unlearn.data.tokens import Example

OVERLAP = 0.25  # the share of a window that is only context


def is_document(row: Row) -> bool:
    return [message.role for message in row.messages] == [COMPLETION]


def cut(document: Row, example: Example, limit: int, tokenizer: Any) -> list[Row]:
    """Rows of at most `limit` tokens, with the document's id and a number: `report#2`."""
    ids, size = example.ids, limit - 1  # a start token may come before
    if len(ids) <= limit:
        return [document]
    context, rows = max(1, int(OVERLAP * size)), list[Row]()
    for first in range(0, len(ids) - context, size - context):
        tokens = range(first, min(first + size, len(ids)))
        text = tokenizer.decode(ids[first : tokens.stop], skip_special_tokens=True)
        window = Window(document, tokens, first + context if first else 1)
        name, messages = f"{document.id}#{len(rows) + 1}", (Message.of(COMPLETION, text),)
        rows.append(replace(document, id=name, messages=messages, window=window))
    return rows


def window_of(example: Example, window: Window, start_token: int | None) -> Example:
    """A window of its document's example. It starts with the start token if the document does."""
    first, stop = window.tokens.start, window.tokens.stop
    opening = example.ids[:1] if first and example.ids[0] == start_token else ()
    return Example(opening + example.ids[first:stop], len(opening) + window.start - first)
