"""A cell that holds a chat, as TRL, OpenAI, axolotl or LLaMA-Factory write it, to messages."""

import json
from collections.abc import Mapping
from typing import Any

from llm_unlearn.data.cells import JsonNumber, as_text
from llm_unlearn.data.rows import SYSTEM_ROLES, Message, parsed
from llm_unlearn.errors import InputError

ROLES = {role: role for role in (*SYSTEM_ROLES, "user", "assistant", "tool", "ipython")} | {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "function_call": "assistant",
    "function": "tool",
    "observation": "tool",
}
WEIGHTS = ("weight", "train", "training", "loss")  # a message with a zero there is only context
CONTENT = ("content", "value", "text", "message", "parts")  # where a message or a part has it
REASONING_PARTS = ("thinking", "reasoning")


def read_messages(cell: object, place: str) -> list[Message]:
    turns = parsed(cell)
    if not (isinstance(turns, list) and all(isinstance(turn, Mapping) for turn in turns)):
        raise InputError(
            f"{place}: the messages are not a list of objects. Give each a `role` and a "
            "`content`, and in a CSV file write the list as JSON."
        )
    return [_message({k: v for k, v in turn.items() if v is not None}, place) for turn in turns]


def as_json(value: Any) -> str:
    """For a chat template, which must see numbers as numbers. Empty for nothing."""

    def with_numbers(item: Any) -> Any:
        if isinstance(item, Mapping):
            return {name: with_numbers(inner) for name, inner in item.items()}
        if isinstance(item, list):
            return list(map(with_numbers, item))
        return json.loads(item) if isinstance(item, JsonNumber) else item

    return json.dumps(with_numbers(value), ensure_ascii=False, default=str) if value else ""


def _message(fields: dict[str, Any], place: str) -> Message:
    name = str(fields.pop("role", None) or fields.pop("from", "")).strip().lower()
    if name not in ROLES:
        raise InputError(f"{place} has a role other than {', '.join(ROLES)}. Rename it.")
    content = fields.pop(next((key for key in CONTENT if key in fields), ""), "")
    if name == "function_call":
        fields["function_call"], content = parsed(content), ""
    if calls := parsed(fields.pop("tool_calls", None)) or fields.pop("function_call", None):
        fields["tool_calls"] = _tool_calls(calls, place)
    if isinstance(content, list | Mapping):
        content = _joined_parts(content, fields, ROLES[name] == "tool", place)
    weights = [fields.pop(key) for key in WEIGHTS if key in fields]
    is_target = bool(parsed(weights[0])) if weights else ROLES[name] == "assistant"
    texts = (as_text(text, f"{place}: a message") for text in (content, as_json(fields)))
    return Message(ROLES[name], next(texts), is_target, next(texts))


def _tool_calls(calls: Any, place: str) -> list[Any]:
    """A bare name with its arguments becomes a call of a function, as templates expect it."""
    calls = calls if isinstance(calls, list) else [calls]
    if not all(isinstance(c, Mapping) and isinstance(c.get("function", c), Mapping) for c in calls):
        raise InputError(f"{place}: a tool call is no object. Give its `name` and `arguments`.")
    return [c if "function" in c else {"type": "function", "function": c} for c in calls]


def _joined_parts(parts: Any, fields: dict[str, Any], is_result: bool, place: str) -> str:
    """The text of content in parts. Parts of reasoning go to `fields`."""
    text = ""
    for part in parts if isinstance(parts, list) else [parts]:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if isinstance(part, str):
            text += part
        elif kind in ("text", "input_text", "output_text"):
            text += _text_of(part, place)
        elif kind in REASONING_PARTS:
            said = _text_of(part, place)
            fields["reasoning_content"] = fields.get("reasoning_content", "") + said
        elif is_result:
            return as_json(parts)
        elif isinstance(part, Mapping) and set(part) == {"text"}:
            text += _text_of(part, place)
        else:
            raise InputError(
                f"{place} has content other than text, such as an image, which cannot be "
                "unlearned here. Leave that part out."
            )
    return text


def _text_of(part: Mapping[str, Any], place: str) -> str:
    keys = [key for key in (part.get("type", ""), *CONTENT) if key in part]
    if not keys and len(part) > 1:
        raise InputError(f"{place}: a part of a message has no `text`. Put its words there.")
    return as_text(next(filter(None, map(part.get, keys)), None), f"{place}: a message")
