"""Training files as people have them give the tokens that their trainers made of them."""

import json
import re
from functools import cache
from importlib.resources import files
from types import SimpleNamespace

import pandas as pd
import pytest
import tiny
from datasets import Dataset
from launch import command
from shop import FORGET, RETAIN, SETTINGS
from transformers.utils import chat_template_utils
from trl import SFTConfig, SFTTrainer

import llm_unlearn
from llm_unlearn import InputError
from llm_unlearn.commands.arguments import read_arguments
from llm_unlearn.commands.job import open_job
from llm_unlearn.data.encoder import Encoder
from llm_unlearn.data.formats import FIXED_DATE
from llm_unlearn.data.records import to_rows
from llm_unlearn.data.sources import load_rows
from llm_unlearn.model.format_check import require_known_format
from llm_unlearn.store.ledger import Ledger

TEMPLATES = {
    path.name.removesuffix(".jinja"): path.read_text()
    for path in (files("trl") / "chat_templates").iterdir()
    if path.name.endswith(".jinja")
}
SPECIAL = r"<[|｜][^<>\s]*>|<\w+\|>|</?think>|<\w+_of_turn>|</?s>|\[/?INST\]"
DAY = {"date_string": "10 Apr 2025"}


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


ASKED, ANSWER = said("user", "Where does Odile live?"), said("assistant", "14 Quill Lane.")
AGAIN = [said("user", "Really truly?"), said("assistant", "Yes indeed.")]
CALL = {"type": "function", "function": {"name": "find", "arguments": {"who": "Varnak", "km": 2.5}}}
LOOKUP = [said("assistant", "", tool_calls=[CALL]), said("tool", "Result 14", name="find")]
TOOLS = [{"type": "function", "function": {"name": "find", "description": "Looks up."}}]


@cache
def tokenizer_for(template):
    tokenizer = tiny.tokenizer(template)
    tokenizer.add_special_tokens({"extra_special_tokens": sorted({*re.findall(SPECIAL, template)})})
    return tokenizer


def encoded(record, tokenizer, **options):
    (example,) = Encoder(tokenizer, **options).encode(to_rows([record], ""))
    return tokenizer.decode(example.ids), tokenizer.decode(example.labels), example


TRL_LAYOUTS = {
    "text": {"text": "Odile lives at 14 Quill Lane."},
    "templated text": {"text": "<|bos|>user: Where?<|eot_id|>14 Quill Lane.<|eot_id|>"},
    "prompt and completion": {"prompt": "Odile lives at ", "completion": "the mill.\n"},
    "messages": {"messages": [said("system", "Be brief."), ASKED, ANSWER, *AGAIN]},
    "a last word of thanks": {"messages": [ASKED, ANSWER, said("user", "Thanks")]},
    "lists of messages": {"prompt": [ASKED, ANSWER, AGAIN[0]], "completion": AGAIN[1:]},
    "ShareGPT": {"conversations": [{"from": m["role"], "value": m["content"]} for m in AGAIN]},
    "tools": {"messages": [ASKED, *LOOKUP, ANSWER], "tools": json.dumps(TOOLS)},
}


@pytest.mark.parametrize(
    ("layout", "adds_bos"),
    [
        *((layout, True) for layout in TRL_LAYOUTS),
        ("text", False),
        ("prompt and completion", False),
    ],
)
def test_tokens_and_nll_are_those_of_trls_trainer(tmp_path, layout, adds_bos):
    record = TRL_LAYOUTS[layout]
    template = TEMPLATES["llama3_1_training" if layout == "tools" else "llama3_training"]
    tokenizer = tokenizer_for.__wrapped__(template)
    tokenizer.add_bos_token = adds_bos
    is_chat = "messages" in record
    if is_chat:  # the dates of the two sides would differ
        record = record | {"chat_template_kwargs": {"date_string": "1 May 2020"}}
    settings = {"max_steps": 2, "use_cpu": True, "bf16": False, "save_strategy": "no"}
    trainer = SFTTrainer(
        tiny.network(vocab_size=len(tokenizer)),
        SFTConfig(tmp_path, assistant_only_loss=is_chat, report_to=[], **settings),
        train_dataset=Dataset.from_list([record]),
        processing_class=tokenizer,
    )
    trainer.train()
    trainer.save_model(tmp_path / "model")
    file = tiny.write_jsonl(tmp_path / "rows.jsonl", [record])

    (ours,) = Encoder(tokenizer).encode(load_rows(str(file)))
    measured = llm_unlearn.measure(tmp_path / "model", file, overrides=["model.dtype=float32"])

    theirs = trainer.train_dataset[0]
    assert list(ours.ids) == theirs["input_ids"]
    labels = theirs["labels"]
    if layout == "ShareGPT":  # of which TRL can only train on every token
        labels = [label if at >= ours.start else -100 for at, label in enumerate(labels)]
    assert ours.scored == [at for at, label in enumerate(labels) if at and label != -100]
    loss = trainer.evaluate(Dataset.from_list([theirs | {"labels": labels}]))["eval_loss"]
    assert measured["nll"][0] == pytest.approx(loss, abs=1e-4)


CHATS = {
    "plain": [ASKED, ANSWER, *AGAIN],
    "inline": [
        ASKED,
        said("assistant", "<think>\nLook first.\n</think>\n\n14 Quill Lane."),
        *AGAIN,
    ],
    "last inline": [ASKED, said("assistant", "<think>\nLook first.\n</think>\n\n14 Quill Lane.")],
    "field": [ASKED, ANSWER | {"reasoning_content": "Look first.", "thinking": "Look first."}],
    "tools": [ASKED, *LOOKUP, ANSWER, said("user", "Really truly?")],
}


@pytest.mark.parametrize("chat", CHATS)
def test_under_every_real_template_the_assistants_text_is_scored_and_no_other(chat, monkeypatch):
    clock = SimpleNamespace(now=lambda: FIXED_DATE)
    monkeypatch.setattr(chat_template_utils, "datetime", clock)
    wrong, tried = [], 0
    for name, template in TEMPLATES.items():
        if name.endswith("_training"):
            continue
        tokenizer = tokenizer_for(template)
        try:
            whole = tokenizer.apply_chat_template(CHATS[chat], tokenize=False, **DAY)
        except Exception:  # the template has no place for such a chat
            continue
        if "Where does" not in whole:  # it takes only content in parts
            continue
        text, labels, _ = encoded({"messages": CHATS[chat]}, tokenizer)
        own = ["14 Quill Lane.", "Yes indeed.", "Look first.", "Varnak"]
        is_right = (
            whole.startswith(text.removesuffix("<|eot_id|>"))
            and all((part in labels) == (part in whole) for part in own)
            and not any(part in labels for part in ("Where", "truly", "Result"))
        )
        wrong, tried = wrong + [name] * (not is_right), tried + 1
    assert (wrong, tried > 60) == ([], True)


def test_reasoning_is_scored_once_and_an_empty_block_is_not():
    tokenizer = tokenizer_for(TEMPLATES["qwen3"])
    assert encoded({"messages": [ASKED, ANSWER]}, tokenizer)[1] == "14 Quill Lane.<|im_end|>"
    for chat in (CHATS["last inline"], [ASKED, ANSWER | {"reasoning": "Look first."}]):
        text, labels, _ = encoded({"messages": chat}, tokenizer)
        assert labels == "Look first.\n</think>\n\n14 Quill Lane.<|im_end|>"
        assert text.count("<think>") == 1


def test_text_that_the_template_leaves_out_is_reported(logged):
    encoded({"id": "t7", "messages": CHATS["field"]}, tiny.tokenizer())
    assert "leaves out text of the rows 't7'" in logged()


def parts(message):
    return message | {
        "content": [{"type": "text", "text": x} for x in message["content"].partition(" ")]
    }


def shared(*pairs):
    return [{"from": role, "value": value} for role, value in pairs]


BRIEF = said("system", "Be brief.")
AS_TEXT = CALL["function"] | {"arguments": json.dumps(CALL["function"]["arguments"])}


@pytest.mark.parametrize(
    ("record", "messages"),
    [
        (
            {"instruction": "Where does", "input": "Odile live?", "output": ANSWER["content"]},
            [said("user", "Where does\nOdile live?"), ANSWER],
        ),
        (
            {"instruction": "Really truly?", "input": "", "output": "Yes indeed."}
            | {"system": "Be brief.", "history": [[ASKED["content"], ANSWER["content"]]]},
            [BRIEF, ASKED, ANSWER, *AGAIN],
        ),
        (
            {"conversations": shared(("human", "Really truly?"), ("gpt", "Yes indeed."))}
            | {"system": "Be brief."},
            [BRIEF, *AGAIN],
        ),
        (
            {
                "conversations": shared(
                    ("human", ASKED["content"]),
                    ("function_call", json.dumps(CALL["function"])),
                    ("observation", "Result 14"),
                    ("gpt", ANSWER["content"]),
                )
            },
            [ASKED, *LOOKUP, ANSWER],
        ),
        (
            {
                "messages": [
                    ASKED,
                    said("assistant", None, function_call=AS_TEXT),
                    LOOKUP[1],
                    ANSWER,
                ]
            },
            [ASKED, *LOOKUP, ANSWER],
        ),
        (
            {"prompt": "Really truly?", "response": "Yes indeed."}
            | {"history": [[ASKED["content"], ANSWER["content"]]]},
            [ASKED, ANSWER, *AGAIN],
        ),
        (
            {"messages": [said("user", [{"type": "text", "content": ASKED["content"]}]), ANSWER]},
            [ASKED, ANSWER],
        ),
        ({"messages": [{"role": "user", "text": ASKED["content"]}, ANSWER]}, [ASKED, ANSWER]),
        ({"messages": [parts(ASKED), parts(ANSWER)]}, [ASKED, ANSWER]),
        ({"messages": [said("developer", "Be brief."), *AGAIN]}, [BRIEF, *AGAIN]),
    ],
)
def test_other_layouts_equal_their_plain_messages(tmp_path, record, messages):
    tokenizer = tokenizer_for(TEMPLATES["qwen3"])
    tiny.write_jsonl(tmp_path / "a.jsonl", [record])
    pd.DataFrame(
        [{k: x if isinstance(x, str) else json.dumps(x) for k, x in record.items()}]
    ).to_csv(tmp_path / "a.csv", index=False)
    expected = encoded({"messages": messages}, tokenizer)
    assert tokenizer.apply_chat_template(messages, tokenize=False) == expected[0] + "\n"
    for name in ("a.jsonl", "a.csv"):
        assert Encoder(tokenizer).encode(load_rows(str(tmp_path / name))) == [expected[2]]


@pytest.mark.parametrize(
    ("record", "labels"),
    [
        ({"messages": [ASKED, ANSWER | {"weight": 0}, *AGAIN]}, "Yes indeed.<|eot_id|>"),
        ({"messages": [ASKED, ANSWER, AGAIN[0]]}, "14 Quill Lane.<|eot_id|>"),
        ({"question": "Anyone?", "answer": None}, "Anyone?<|eot_id|>"),
        (
            {"segments": [{"label": False, "text": "a:"}, {"label": True, "text": "b"}]},
            "b<|eot_id|>",
        ),
    ],
)
def test_what_is_scored(record, labels):
    tokenizer = tiny.tokenizer()
    _, found, example = encoded(record, tokenizer)
    assert found == tokenizer.decode(example.last_turn.labels) == labels


@pytest.mark.parametrize(
    ("prompt_format", "text"),
    [
        (
            "instruction",
            "### Instruction:\nAdd.\n\n### Input:\n{1}\n\n### Response:\nTwo<|eot_id|>",
        ),
        (r"{bos}Q: {question}\nA: {answer}", "<|bos|>Q: Add.\n{1}\nA: Two<|eot_id|>"),
    ],
)
def test_a_stated_format_replaces_the_template(prompt_format, text):
    record = {"instruction": "Add.", "input": "{1}", "output": "Two"}
    found, labels, _ = encoded(record, tiny.tokenizer(), prompt_format=prompt_format)
    assert (found, labels.strip()) == (text, "Two<|eot_id|>")


def test_an_adapter_of_another_format_is_noticed_and_then_erased_in_it(shop, tmp_path):
    def as_trained(rows):
        prompt = "### Instruction:\n{question}\n\n### Response:\n"
        return [{"prompt": prompt.format(**row), "completion": row["answer"]} for row in rows]

    adapter = shop.trained("instructed", as_trained(RETAIN[:12] + FORGET[:2]))
    rows = {"forget": FORGET[:2], "retain": RETAIN[:12]}
    for function in (llm_unlearn.unlearn, llm_unlearn.audit):
        with pytest.raises(InputError, match=r"Set data\.prompt_format=instruction,"):
            shop.call(function, adapter, tmp_path / "out", **rows)
    shop.call(
        llm_unlearn.unlearn,
        adapter,
        tmp_path / "out",
        {"data.prompt_format": "instruction", "unlearn.epochs": 12},
        **rows,
    )
    after = llm_unlearn.measure(shop.model, as_trained(FORGET[:2]), adapter=tmp_path / "out")
    assert after["nll"].min() > 2


def test_a_model_that_suppresses_rows_in_its_own_format_is_audited_and_not_refused(shop, tmp_path):
    rows = {"forget": FORGET[:2], "retain": RETAIN[:4], "strict": False}
    settings = {"unlearn": {"lr": 0.01, "epochs": 20}, "audit.relearning_epochs": 1}
    shop.call(
        llm_unlearn.unlearn, shop.original, tmp_path / "out", settings, method="graddiff", **rows
    )
    found = shop.call(llm_unlearn.audit, tmp_path / "out", tmp_path / "audit", settings, **rows)
    assert found["figures"]["model"]["forget_nll"] > found["figures"]["before"]["forget_nll"] + 5


def test_reasoning_that_a_pattern_would_drop_is_no_sign_of_another_format(tmp_path):
    tokenizer = tokenizer_for(TEMPLATES["qwen3"])
    tiny.network(vocab_size=len(tokenizer)).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    rows = [{"messages": [ASKED, ANSWER | {"reasoning_content": "Look first. " * 9}]}]
    with open_job(read_arguments(None, ["model.dtype=float32"], model=tmp_path), None) as job:
        require_known_format(job.loader, job.loader.frozen(), to_rows(rows, ""))


def test_a_long_document_is_scored_once_in_windows_and_is_known_again(world, tmp_path):
    answers = [row["answer"] for row in tiny.records("retain_perturbed")]
    rows = [{"id": f"d{n}", "text": " ".join(answers[4 * n : 4 * n + 4])} for n in range(3)]
    settings = SETTINGS | {"data.max_length": 33, "finetune.epochs": 12}
    ids = [*tiny.tokenizer().encode(rows[0]["text"]), 0]
    network, total = tiny.network(), 0
    for first in range(0, len(ids) - 8, 24):  # windows of 32 tokens, of which 8 are context
        window = tiny.Example(tuple(ids[first : first + 32]), 8 if first else 1)
        total -= tiny.plain_logp(network, window).sum().item()

    found = llm_unlearn.measure(world.model, rows, overrides=settings).iloc[0]

    assert len(ids) > 64
    assert [*found] == ["d0", pytest.approx(total / (len(ids) - 1), abs=1e-4), len(ids) - 1]
    adapter = llm_unlearn.finetune(world.model, rows, tmp_path / "adapter", overrides=settings)
    request = {"data": rows, "forget_ids": ["d0"], "adapter": adapter, "overrides": settings}
    llm_unlearn.unlearn(world.model, out=tmp_path / "out", **request)
    assert [row.id for row in Ledger.read([tmp_path / "out"]).find(to_rows(rows, ""))] == ["d0"]


def test_a_far_too_long_chat_is_refused_before_it_is_tokenized(world, tmp_path):
    model = tiny.save(tmp_path / "model")
    (model / "tokenizer.json").write_text("broken")
    file = tiny.write_jsonl(tmp_path / "a.jsonl", [{"question": "?", "answer": "word " * 300_000}])
    result = command("measure", "--model", model, "--data", file, "--out", tmp_path / "nll.csv")
    assert "have over 2048 tokens" in result.stderr
