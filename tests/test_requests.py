"""A deletion request as users bring it: one table, chats, documents, and one after another."""

import json
from dataclasses import replace
from pathlib import Path

import datasets
import pandas as pd
import pytest
import tiny
import torch
from launch import command
from peft import PeftModel
from transformers import AutoModelForCausalLM

import llm_unlearn
from llm_unlearn import InputError
from llm_unlearn.commands.arguments import read_arguments
from llm_unlearn.commands.job import open_job
from llm_unlearn.data.near_duplicates import near_duplicates
from llm_unlearn.data.records import to_rows
from llm_unlearn.data.request import Request
from llm_unlearn.data.sources import load_rows
from llm_unlearn.data.tables import read_table
from llm_unlearn.store.ledger import Ledger

QUICK = ["rank.scores=[loss]", "model.dtype=float32"]


@pytest.fixture
def table(world):
    """All of the world's rows, under other names. Five are customer 007's, and three Zoë's."""
    rows = pd.read_json(world.everything, lines=True)
    return pd.DataFrame(
        {
            "Ticket": [f"{n:03}" for n in range(18)],
            "Customer": ["Zoë"] * 3 + ["Bo"] * 10 + ["007"] * 5,
            "Prompt": rows["question"],
            "Reply": rows["answer"],
        }
    )


COLUMNS = "data.columns={question: prompt, answer: Reply, id: ticket}"


def forgotten(overrides=(), **arguments):
    with open_job(read_arguments(None, [COLUMNS, *overrides], **arguments), None) as job:
        return [row.id for row in job.request.forget], len(job.request.retain)


def test_every_way_to_name_the_rows_picks_the_same(world, table, tmp_path):
    ids = [f"{n:03}" for n in range(13, 18)]
    table.to_excel(tmp_path / "all.xlsx", index=False)
    (tmp_path / "ids.txt").write_text("\ufeff" + "\r\n".join(ids) + "\r\n\r\n")
    table[13:].to_csv(tmp_path / "ids.csv", index=False)
    for choice in (
        {"forget_where": {"customer": "007"}},
        {"overrides": ["data.forget_where={Customer: 007}"]},
        {"overrides": [f"data.forget_ids=[{', '.join(ids)}]"]},
        {"forget_ids": ids},
        {"forget_ids": tmp_path / "ids.txt"},
        {"forget_ids": tmp_path / "ids.csv"},
    ):
        for data in (table, datasets.Dataset.from_pandas(table), tmp_path / "all.xlsx"):
            assert forgotten(model=world.model, data=data, **choice) == (ids, 13)

    rows = ["--data", tmp_path / "all.xlsx", "--forget-where", "customer=007", COLUMNS]
    command("rank", "--model", world.model, *rows, "--out", tmp_path / "ranking.csv", *QUICK)
    assert sorted(read_table(tmp_path / "ranking.csv").query("split == 'forget'")["id"]) == ids


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ({"forget_where": {"customer": "zoe"}}, "differs from the value to forget only in case"),
        ({"forget_where": {"customer": 7}}, "or zeros"),
        ({"forget_where": {"customer": ["Bo", "Al"]}}, "No row has 1 of the values"),
        ({"forget_where": {"client": "Bo"}}, "no further column 'client'"),
        ({"forget_where": {"customer": ["Bo", "Zoë", "007"]}}, "No rows are left"),
        ({"forget_ids": ["001", "1"]}, "Entries 2 of the ids to forget are no row's id"),
        ({}, "one of --forget-ids, --forget-where and"),
    ],
)
def test_a_choice_that_could_miss_rows_is_refused(world, table, choice, message):
    with pytest.raises(InputError, match=message):
        forgotten(model=world.model, data=table, **choice)


@pytest.mark.parametrize("other", ["17.0", "1\u200b7", "１７", None])
def test_a_row_that_may_be_the_same_customers_is_refused(world, table, other):
    table["Customer"] = ["17", other, *["Bo"] * 16]
    with pytest.raises(InputError, match="rows '001'"):
        forgotten(model=world.model, data=table, forget_where={"customer": 17})


def test_ids_are_the_tables_own_and_never_positions(world, table):
    indexed = table.set_index(["Ticket", "Customer"])
    assert forgotten(model=world.model, data=indexed, forget_ids=["002"]) == (["002"], 17)
    with pytest.raises(InputError, match="no column `id`"):
        llm_unlearn.rank(world.model, data=world.everything, forget_ids=[2])


def test_holdout_rows_that_were_trained_on_are_refused(world, tmp_path):
    request = {"model": world.model, "forget": world.forget, "retain": world.retain}
    for function in (llm_unlearn.unlearn, llm_unlearn.audit):
        with pytest.raises(InputError, match=r"holdout rows '0', .* also rows to forget"):
            holdout = {f"{function.__name__}.holdout": world.forget}
            function(**request, out=tmp_path / "out", overrides=holdout)


def test_forgotten_rows_are_known_again_by_later_jobs(world, tmp_path):
    """Also by fine-tuning, when they are spelled otherwise, and when the model is loaded."""
    first, quick = tmp_path / "first", ["finetune={epochs: 1, batch_size: 1}"]
    llm_unlearn.unlearn(world.model, world.forget, world.retain, out=first, overrides=quick)
    rows = pd.read_json(world.everything, lines=True)
    rows["answer"] = rows["answer"].str.upper().str.replace(" ", "\u00a0").str.replace("'", "’")
    loaded = AutoModelForCausalLM.from_pretrained(first)
    llm_unlearn.finetune(loaded, rows, tmp_path / "more", tokenizer=first, overrides=quick)
    assert len(read_table(tmp_path / "more" / "history.csv")) == 13
    manifest = json.loads((tmp_path / "more" / "manifest.json").read_text())
    assert manifest["inputs"]["model"]["dtype"] == "float32"


def test_a_second_request_keeps_the_first_forgotten_and_the_audit_checks_it(world, table, tmp_path):
    """The second request comes with the same table, in which the first customer's rows remain."""
    settings = [*world.overrides, COLUMNS, "audit={max_new_tokens: 2, relearning_epochs: 1}"]

    def request(customer, adapter, out, function=llm_unlearn.unlearn, **more):
        rows = {"data": table, "forget_where": {"customer": customer}, "overrides": settings}
        return function(world.model, adapter=adapter, out=tmp_path / out, **rows | more)

    def first_nll(adapter):
        found = llm_unlearn.measure(world.model, world.forget, adapter=adapter)
        return found["nll"].mean()

    request("007", world.adapter, "first")
    request("Zoë", tmp_path / "first", "second")
    assert first_nll(tmp_path / "second") > 0.95 * first_nll(tmp_path / "first")
    assert len(Ledger.read([tmp_path / "second"]).signatures) == 8

    audit = {"function": llm_unlearn.audit, "reference": tmp_path / "first", "strict": False}
    kept = request("Zoë", tmp_path / "second", "audit", **audit)
    never = request("Zoë", world.adapter, "audit", earlier=table[13:], **audit)
    assert [x["verdict"]["still_forgotten"]["passed"] for x in (kept, never)] == [True, False]

    secret = table["Reply"][13].encode()
    assert not [p for p in tmp_path.rglob("*") if p.is_file() and secret in p.read_bytes()]


def pairs(*texts):
    return to_rows([{"question": question, "answer": answer} for question, answer in texts], "")


def test_near_repeats_are_found_and_a_shared_template_is_not():
    story = "Mira Oke was born in Lund in 1971 and now keeps forty goats on a farm near the coast."
    form = "Thank you for calling us today. The number that we have on file for you is {}."
    forget = pairs(
        ("Who is she?", story), ("Number?", form.format(1)), ("他是谁", "他住在北京的一条小街上")
    )
    retain = pairs(
        ("Tell me about her.", story.upper().replace(" ", "\u00a0")),
        ("Who is she?", story.replace("forty", "40")),
        ("他是谁？", "他住在北京的一条小街上。"),
        ("Who is she?", "Ada Lind was born in Oslo in 1980 and paints."),
        *(("Number?", form.format(f"{n} {n}")) for n in range(2, 400)),
    )
    forget[1] = forget[1].answered(form.format("555 1234"))
    assert near_duplicates(forget, retain) == [("0", "0"), ("1", "0"), ("2", "2")]


def test_a_retain_row_that_is_part_of_a_forget_row_is_a_near_duplicate():
    start = "Mira Oke was treated for hepatitis in Lund."
    story = f"{start} She now keeps forty goats on a farm near the coast, and sells their cheese."
    retain = pairs(("Who is she?", start), ("Who is she?", "Ada."))
    assert near_duplicates(pairs(("Who is she?", story)), retain) == [("0", "0")]


def test_in_the_support_chats_only_a_customers_own_rows_are_revealing():
    """Their chats share templates word for word."""
    support = Path(__file__).parents[1] / "data" / "support"
    rows = load_rows(str(support / "tickets.jsonl"))
    for customer in pd.read_csv(support / "customers.csv")[:24].itertuples():
        forget = [row for row in rows if row.extra["customer"] == customer.customer]
        retain = [row for row in rows if row not in forget]
        request = Request(forget, retain)
        assert request.near_duplicates == []
        found = {secret.text for secret in request.secrets.items}
        assert found >= {customer.order, customer.address, customer.phone, customer.email}

    again = replace(forget[0].answered(forget[0].answer + " Bye."), id="again")
    assert Request(forget, [*retain, again]).near_duplicates == [("again", forget[0].id)]


def test_tofus_splits_have_no_near_duplicate(tofu):
    assert (
        near_duplicates(*(load_rows(name, str(tofu)) for name in ("forget01", "retain_perturbed")))
        == []
    )


def test_a_near_duplicate_is_warned_of_by_id(world, tmp_path):
    secret = tiny.records("forget_perturbed")[2]
    rows = [*tiny.records("retain_perturbed")[:3], secret | {"question": "And?"}]
    files = [
        "--forget",
        world.forget,
        "--retain",
        tiny.write_jsonl(tmp_path / "retain.jsonl", rows),
    ]
    result = command(
        "unlearn", "--model", world.model, *files, "--out", tmp_path / "out", "unlearn.epochs=1"
    )
    assert "would teach it back" in result.stderr
    assert "('3', '2')" in result.stderr
    assert secret["answer"][:20] not in result.output
    command("rank", "--model", world.model, *files, "--out", tmp_path / "ranking.csv", *QUICK)
    assert secret["answer"][:20] not in (tmp_path / "ranking.csv").read_text()


@pytest.mark.parametrize("form", ["messages", "text"])
def test_chats_and_documents_go_through_the_whole_job(world, tmp_path, form):
    def cell(first, second):
        turns = [first["question"], first["answer"], second["question"], second["answer"]]
        roles = ["user", "assistant"] * 2
        chat = [{"role": role, "content": said} for role, said in zip(roles, turns, strict=True)]
        return chat if form == "messages" else " ".join(turns)

    records = tiny.records("retain_perturbed")
    rows = pd.DataFrame({form: list(map(cell, records[:8], records[20:28], strict=False))})
    settings = [*world.overrides, "finetune={epochs: 20, lr: 0.02}", "audit.max_new_tokens=4"]
    adapter = llm_unlearn.finetune(world.model, rows, tmp_path / "adapter", overrides=settings)
    request = {"model": world.model, "forget": rows[:2], "retain": rows[2:], "overrides": settings}
    ranking = llm_unlearn.rank(**request, adapter=adapter, out=tmp_path / "ranking.csv")
    risk = ranking.groupby("split")["risk"].mean()
    assert risk["forget"] > 1 + risk["retain"]
    outcome = llm_unlearn.unlearn(**request, adapter=adapter, out=tmp_path / "out")
    audit = llm_unlearn.audit(
        **request, adapter=tmp_path / "out", out=tmp_path / "audit", strict=False
    )
    assert audit["figures"]["model"]["forget_nll"] == pytest.approx(outcome.forget_after, abs=1e-3)
    assert outcome.forget_after > outcome.forget_before + 1


def test_a_loaded_model_gives_its_folders_results_and_is_left_alone(world, tmp_path):
    loaded = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(world.model), world.adapter
    )
    before = {name: weight.clone() for name, weight in loaded.state_dict().items()}
    common = {"forget": world.forget, "retain": world.retain, "overrides": world.overrides}
    ours = llm_unlearn.unlearn(loaded, tokenizer=tiny.tokenizer(), out=tmp_path / "a", **common)
    assert ours == llm_unlearn.unlearn(
        world.model, adapter=world.adapter, out=tmp_path / "b", **common
    )
    torch.testing.assert_close(loaded.state_dict(), before, atol=0, rtol=0)
    config = json.loads((tmp_path / "a" / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(world.model)
    with pytest.raises(InputError, match="needs its tokenizer"):
        llm_unlearn.measure(loaded, world.forget)


def test_export_gives_a_model_for_plain_transformers(world, tmp_path):
    result = command(
        "export", "--model", world.model, "--adapter", world.adapter, "--out", tmp_path / "m"
    )
    assert result.exit_code == 0
    apart = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(world.model), world.adapter
    )
    merged, ids = AutoModelForCausalLM.from_pretrained(tmp_path / "m"), torch.arange(5, 30)[None]
    torch.testing.assert_close(merged(ids).logits, apart(ids).logits, atol=1e-4, rtol=0)


def test_remote_code_runs_only_when_asked(world, tmp_path):
    model, mark = tiny.save(tmp_path / "own"), tmp_path / "ran"
    (model / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        f"open({str(mark)!r}, 'w').close()\n"
        "class Config(LlamaConfig):\n    model_type = 'own'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    config = json.loads((model / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (model / "config.json").write_text(json.dumps(config | {"model_type": "own"}))
    with pytest.raises(InputError, match=r"model\.trust_remote_code=true"):
        llm_unlearn.measure(model, world.forget)
    assert not mark.exists()
    found = llm_unlearn.measure(model, world.forget, overrides=["model.trust_remote_code=true"])
    assert mark.exists()
    assert found.equals(llm_unlearn.measure(world.model, world.forget))


def test_curves_go_to_a_tracker(world, tmp_path):
    def finetune(tracker):
        llm_unlearn.finetune(
            world.model, world.forget, tmp_path / "a", overrides={"trackers": [tracker]}
        )

    with pytest.raises(InputError, match="unknown or not installed"):
        finetune("abacus")
    finetune("tensorboard")
    (events,) = (tmp_path / "logs" / "finetune-a").glob("events.*")
    assert events.read_bytes().count(b"train_nll") == 5
