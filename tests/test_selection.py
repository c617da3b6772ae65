"""A request is about a person: picking their rows, and what other rows say of them."""

from datetime import date, datetime

import pandas as pd
import pytest
import tiny
from shop import FORGET, RETAIN, customer, ticket

import llm_unlearn
from llm_unlearn import InputError
from llm_unlearn.commands.arguments import read_arguments
from llm_unlearn.commands.job import open_job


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
        (True, [True, False]),
        ("true", ["TRUE", None]),
        ("2024-05-01", [datetime(2024, 5, 1, 13, 30), datetime(2024, 5, 2)]),
        (date(2024, 5, 1), [pd.Timestamp("2024-05-01"), "2024-05-11"]),
    ],
)
def test_a_value_picks_its_rows_and_no_others(picked, value, cells):
    assert picked(table(*cells), forget_where={"who": value}) == ["t0"]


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
