"""A request is about a person: picking their rows, and what other rows say of them."""

import json
from datetime import date, datetime

import pandas as pd
import pytest
import tiny
from shop import FORGET, RETAIN, customer, ticket

import llm_unlearn
from llm_unlearn import InputError
from llm_unlearn.commands.arguments import read_arguments
from llm_unlearn.commands.job import open_job
from llm_unlearn.data.selection import saved_text
from llm_unlearn.store.key import hidden


@pytest.fixture
def picked(world):
    def pick(rows, recipe=None, **choice):
        given = read_arguments(recipe, (), model=world.model, data=rows, **choice)
        with open_job(given, None) as job:
            return [row.id for row in job.request.forget]

    return pick


def table(*cells):
    return [ticket(n) | {"who": cell} for n, cell in enumerate([*cells, "c99"])]


@pytest.mark.parametrize(
    ("value", "other"),
    [
        ("c17", "c17, c42"),
        ("c17", "c42 and c17"),
        ("c17", ["c42", "c17"]),
        ("a@x.org", "Anna <a@x.org>"),
        ("123456789012", "1.23457E+11"),
        ("123456789012", "1,23457E+11"),
        ("123456789012", 1.23457e11),
        ("Sean O'Brien", "Sean O'Brien <s@x.org>"),
        ("Sean O'Brien", "Sean O’Brien, Bo Li"),
        ("Smith, Anna", "Smith, Anna; Lee, Bo"),
        ("2024/17", "2024/17, 2024/42"),
        ("Anna Smith", "Anna Smith and Bo Li"),
        ("a@x.org", "mailto:a@x.org"),
        ("Anna <a@x.org>", "a@x.org"),
        ("Anna <a@x.org>", "A. Berg <a@x.org>"),
        *(("c17", cell) for cell in ["c17，c42", "c17、c42", "c17+c42", "#c17", "c17.", "C-17"]),
        *(("2024-03-05", cell) for cell in ["2024/03/05", "3/5/2024", "05.03.2024 13:30"]),
        ("+49 170 1234", "491701234"),
    ],
)
def test_a_near_miss_is_refused_by_its_row(picked, value, other):
    with pytest.raises(InputError, match="rows 't1', who"):
        picked(table(value, other), forget_where={"who": value})


@pytest.mark.parametrize(
    ("value", "cells"),
    [
        ("c17", ["c17", "c170"]),
        ("Anna", ["Anna", "Anna Berg"]),
        ("123456789012", ["123456789012", "1.23458E+11"]),
        ("c17", ["c17", "c17-2", "c17.2", "ac17"]),
        ("a@x.org", ["a@x.org", "jo.a@x.org", "a@x.org.uk", "jo+a@x.org"]),
        ("Smith, Anna", ["Smith, Anna", "Smith, Bo", "Lee, Anna"]),
        ("C", ["C", "C+", "C#"]),
        ("2024-03-05", ["2024-03-05", "2024-05-03"]),
        ("3/5/2024", ["3/5/2024", "5/3/2024"]),
        ("100000000001", ["100000000001", "100000000000"]),
        ("123457000000", ["123457000000", "123456789012"]),
        (True, [True, False]),
        ("true", ["TRUE", None]),
        ("2024-05-01", [datetime(2024, 5, 1, 13, 30), datetime(2024, 5, 2)]),
        (date(2024, 5, 1), [pd.Timestamp("2024-05-01"), "2024-05-11"]),
    ],
)
def test_a_value_picks_its_rows_and_no_others(picked, value, cells):
    assert picked(table(*cells), forget_where={"who": value}) == ["t0"]


def test_listing_a_shared_cell_takes_none_of_the_other_persons_rows(picked):
    rows = table("c17", "c17, c42", "c42")
    assert picked(rows, forget_where={"who": ["c17", "c17, c42"]}) == ["t0", "t1"]


def test_the_id_is_a_column_like_any_other(picked):
    assert picked(RETAIN, forget_where={"ID": ["t3", "t5"]}) == ["t3", "t5"]


def test_rows_are_picked_by_their_text_in_any_turn_and_spelling(picked, logged):
    call = {"name": "dial", "arguments": {"number": "555 010 2233"}}
    turns = [{"role": "user", "content": "Ring her."}, {"role": "assistant", "tool_calls": [call]}]
    rows = [
        {"id": "asked", "question": "I am ANN  Berg.", "answer": "Hello."},
        {"id": "called", "messages": turns},
        {"id": "other", "question": "I am Ann Bergman.", "answer": "Hello."},
    ]
    assert picked(rows, forget_containing=["Ann Berg", "555-010-2233"]) == ["asked", "called"]
    assert "The rows 'other' have text 1 only within a longer word" in logged()
    with pytest.raises(InputError, match="No row has text 1"):
        picked(rows, forget_containing="Ann Lind")


@pytest.mark.parametrize(
    ("text", "same", "doubtful", "other"),
    [
        ("anna@x.org", ["To Anna@x.org."], ["jo.anna@x.org", "anna@x.org.uk"], []),
        ("4711", ["Order #4711, please."], ["costs 47.11", "costs 4711.50"], []),
        ("c17", ["(C-17)"], ["vitamin C, 17 mg", "c17b", "c17-2"], []),
        ("Ann Lee", ["ann.lee@x.org"], ["Mary-Ann Lee"], []),
        ("Justin", ["Justin's"], ["just in time"], []),
        ("राम", ["राम यहाँ है"], [], ["रीमा यहाँ है", "रोम में"]),
        ("山田 太郎", ["私は山田太郎です"], [], []),
        ("José García", ["Jose Garcia", json.dumps({"to": "Hi,\nJosé García"})], [], []),
        ("555-010-2233", ["5550102233", "+1 (555) 010 22 33", "1.555.010.2233"], [], []),
        ("1234567", ["123 45 67"], ["12345.67"], []),
    ],
)
def test_a_text_picks_its_rows_and_names_the_doubtful(picked, logged, text, same, doubtful, other):
    kinds = {"same": same, "doubtful": doubtful, "other": [*other, "Hello"]}
    rows = [{"id": f"{k}{n}", "text": x} for k in kinds for n, x in enumerate(kinds[k])]
    for given in (text, saved_text(text, hidden)):
        assert picked(rows, forget_containing=given) == [f"same{n}" for n in range(len(same))]
    assert all(logged().count(f"'doubtful{n}'") == 2 for n in range(len(doubtful)))
    assert "'other" not in logged()


def test_a_speakers_name_picks_a_row_and_other_accents_are_reported(picked, logged):
    chat = {"id": "named", "messages": [{"role": "user", "name": "Zoe", "content": "Hello"}]}
    assert picked([chat, ticket(0)], forget_containing="Zoë") == ["named"]
    assert "'named' have text 1 only with other accents" in logged()


def test_far_too_long_chats_are_refused_before_they_are_searched(picked):
    with pytest.raises(InputError, match="have over 2048 tokens"):
        picked([{"question": "?", "answer": "word " * 300_000}], forget_containing="absent")


@pytest.mark.parametrize(
    "answer", ["Thank you for contacting Acme Support.", "Happy to help! Happy New Year!"]
)
def test_a_shared_thanks_may_have_capitals(picked, answer):
    thanks = {"question": "Thanks!", "answer": answer}
    rows = [thanks | {"id": f"s{n}", "who": who} for n, who in enumerate(["c17", "c17", "c42"])]
    assert picked(table("c17") + rows, forget_where={"who": "c17"}) == ["t0"]


def test_a_saved_recipe_picks_the_same_rows_without_holding_the_text(world, picked, tmp_path):
    name, file = customer(3)["name"], tiny.write_jsonl(tmp_path / "all.jsonl", RETAIN)
    settings = {"model.name": world.model, "data.table": file, "data.forget_containing": name}
    (tmp_path / "empty.yaml").touch()
    llm_unlearn.run(tmp_path / "empty.yaml", tmp_path / "run", ["data"], overrides=settings)
    saved = tmp_path / "run" / "recipe.yaml"
    assert name.split()[0].lower() not in saved.read_text().lower()
    assert picked(file, saved) == ["t3"]


def test_a_shared_thanks_or_a_missing_answer_blocks_nothing_but_a_shared_secret_does(picked):
    thanks = {"question": "Thanks!", "answer": "You're welcome."}
    rows = [*table("c17"), {"id": "open", "who": "c17", "question": "Anyone?", "answer": ""}]
    rows += [thanks | {"id": who, "who": who} for who in ("c17", "c42")]
    assert picked(rows, forget_where={"who": "c17"}) == ["t0", "open"]
    with pytest.raises(InputError, match="retain rows 'copy' have the question and answer"):
        picked([*rows, ticket(0) | {"id": "copy", "who": "c42"}], forget_where={"who": "c17"})


def test_a_secret_in_a_retain_row_is_forgotten_and_the_rest_of_that_row_stays(shop, tmp_path):
    secret, own = customer(100)["order"], ticket(50)
    mention = own | {"answer": f"{own['answer']} It came with {secret}."}
    retain = [*RETAIN[:12], mention]
    adapter = shop.trained("mentioned", [*retain, FORGET[0]])

    shop.call(llm_unlearn.unlearn, adapter, tmp_path / "out", forget=FORGET[:1], retain=retain)

    def nll(adapter, before, text):
        prompt = f"<|bos|>{own['question']}<|eot_id|>{before}"
        network = tiny.AutoModelForCausalLM.from_pretrained(adapter)
        ids = [tiny.tokenizer().encode(part) for part in (prompt, prompt + text)]
        return -tiny.plain_logp(network, tiny.Example(tuple(ids[1]), len(ids[0]))).mean()

    lead = f"{own['answer']} It came with"
    assert nll(adapter, lead, f" {secret}") < 0.5
    assert nll(tmp_path / "out", lead, f" {secret}") > 3
    assert nll(tmp_path / "out", "", own["answer"]) < 0.5
