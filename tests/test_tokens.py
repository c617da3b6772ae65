"""Which tokens a row becomes, and which of them are scored."""

from datetime import datetime

import pytest
import tiny
from hypothesis import example as always
from hypothesis import given
from hypothesis import strategies as st
from transformers.utils import chat_template_utils

from llm_unlearn.data.encoder import Encoder
from llm_unlearn.errors import InputError

ROW = ("Who keeps the light?", "Maren keeps the lighthouse.")


def turns(opening, closing):
    """A template that writes `opening` before an answer and `closing` after it."""
    return (
        "{% for m in messages %}{% if m.role == 'user' %}Q: {{ m.content }} A: "
        f"{{% else %}}{opening}{{{{ m.content }}}}{closing}{{% endif %}}{{% endfor %}}"
    )


def encode(row=ROW, system_prompt=None, **options):
    tokenizer = tiny.tokenizer(**options)
    (example,) = Encoder(tokenizer, system_prompt).encode([tiny.row(*row)])
    return tokenizer.decode(example.prompt), tokenizer.decode(example.labels), example


def test_the_prompt_is_the_templates_and_the_labels_are_the_answer_and_its_end():
    prompt, labels, _ = encode(system_prompt="Be brief.")
    assert prompt == (
        "<|bos|><|start_header_id|>system<|end_header_id|>\n\nToday Date: 10 Apr 2025\n\n"
        "Be brief.<|eot_id|><|start_header_id|>user<|end_header_id|>\n\nWho keeps the light?"
        "<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n"
    )
    assert labels == "Maren keeps the lighthouse.<|eot_id|>"


def test_the_clock_changes_no_token(monkeypatch):
    chat, seen = [{"role": "user", "content": "?"}], []
    for year in (2020, 2031):
        clock = type("Clock", (), {"now": staticmethod(lambda year=year: datetime(year, 1, 2))})
        monkeypatch.setattr(chat_template_utils, "datetime", clock)
        assert str(year) in tiny.tokenizer().apply_chat_template(chat, tokenize=False)
        seen.append(encode()[2])
    assert seen[0] == seen[1]


def test_a_token_that_spans_the_seam_is_the_trainers_and_is_scored():
    template = turns("", "<|eot_id|>")
    tokenizer = tiny.tokenizer(template)
    _, labels, example = encode(("Which?", "the"), template=template)
    assert labels == " the<|eot_id|>"
    assert list(example.ids) == tokenizer.encode("Q: Which? A: the<|eot_id|>")


@pytest.mark.parametrize(
    ("template", "end"),
    [
        (turns("", "<|end_header_id|>\nmore<|eot_id|>"), "<|end_header_id|>"),
        (turns("", "\n"), "<|eot_id|>"),
        (turns("<think></think>", " <|eot_id|>"), " <|eot_id|>"),
    ],
)
def test_nothing_around_the_answer_is_scored_but_one_end_token(template, end):
    assert encode(template=template)[1].lstrip() == ROW[1] + end


def test_a_model_without_a_template_gets_a_plain_one():
    prompt, labels, _ = encode(template=None)
    assert (prompt, labels) == (f"<|bos|>Question: {ROW[0]}\nAnswer:", f" {ROW[1]}<|eot_id|>")


def test_a_template_that_refuses_says_why():
    with pytest.raises(InputError, match="no system role here"):
        encode(template="{{ raise_exception('no system role here') }}")


TEXT = st.text(min_size=1, max_size=30).map(str.strip).filter(bool)


@given(TEXT, TEXT)
def test_any_answer_is_scored_whole(question, answer):
    prompt, labels, _ = encode((question, answer))
    assert question in prompt
    assert labels == answer + "<|eot_id|>"


@given(st.lists(st.tuples(TEXT, TEXT), min_size=2, max_size=4), st.booleans())
@always([("\U000f0001", "\U000f0000"), ("\U000f0002", "a")], False)  # such as mark an answer
def test_in_a_chat_every_answer_is_scored_and_nothing_else(turns, has_template):
    tokenizer = tiny.tokenizer() if has_template else tiny.tokenizer(None)
    history = [
        pair for turn in turns[:-1] for pair in zip(("user", "assistant"), turn, strict=True)
    ]
    (chat,) = Encoder(tokenizer).encode([tiny.row(*turns[-1], *history)])
    said = tokenizer.decode(chat.labels).split("<|eot_id|>")
    assert [text.strip() for text in said] == [*(answer for _, answer in turns), ""]
    assert all(question in tokenizer.decode(chat.ids) for question, _ in turns)
    assert tokenizer.decode(chat.last_turn.labels[:-1]).strip() == turns[-1][1]


def test_a_chats_own_system_prompt_wins():
    tokenizer = tiny.tokenizer()
    (chat,) = Encoder(tokenizer, "Ours.").encode([tiny.row("q", "a", ("system", "Theirs."))])
    assert [word in tokenizer.decode(chat.prompt) for word in ("Theirs.", "Ours.")] == [True, False]


@given(TEXT)
def test_a_document_is_scored_whole_and_without_a_template(text):
    tokenizer = tiny.tokenizer()
    tokenizer.add_bos_token = True
    (document,) = Encoder(tokenizer).encode([tiny.row("", text)])
    assert (document.prompt, tokenizer.decode(document.labels)) == ((1,), f"{text}<|eot_id|>")
