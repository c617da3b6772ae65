"""What a request leaves on disk gives no row away, and later requests still know it."""

import json
import os
import re
import shutil
import stat

import pandas as pd
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from launch import command, finish, start, wait_for
from peft import PeftModel
from shop import FORGET, RETAIN, customer, ticket
from transformers import AutoModelForCausalLM

import llm_unlearn
from llm_unlearn import InputError
from llm_unlearn.commands.arguments import read_arguments
from llm_unlearn.commands.job import open_job
from llm_unlearn.commands.methods import checked_configs, runner_for
from llm_unlearn.data.encoder import Encoder
from llm_unlearn.data.records import to_rows
from llm_unlearn.data.request import Request
from llm_unlearn.data.rows import rows_digest
from llm_unlearn.data.secrets import Secret, Secrets, find_secrets, traced_strings
from llm_unlearn.data.signatures import exact_hash, recognise, sign
from llm_unlearn.data.spans import secret_spans
from llm_unlearn.data.tables import read_table
from llm_unlearn.runtime.files import digest
from llm_unlearn.store.ledger import Ledger

NPO = {"unlearn": {"method": "npo", "lr": 0.003, "epochs": 6}}


def documents(*texts):
    return to_rows([{"text": text} for text in texts], "")


def text_of(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return "".join(path.read_bytes().decode(errors="replace") for path in files)


@pytest.fixture(scope="module")
def first(shop):
    """An adapter that has forgotten one row."""
    out = shop.root / "first"
    shop.call(llm_unlearn.unlearn, shop.original, out, NPO, forget=FORGET[:1])
    return out


def test_no_hash_or_figure_in_a_model_folder_confirms_a_row(shop, first, tmp_path):
    (row,) = to_rows(FORGET[:1], "")
    llm_unlearn.export(shop.model, tmp_path / "exported", adapter=first)
    shop.verdict(first, tmp_path / "audit", forget=FORGET[:1])
    guesses = [
        exact_hash(row.said),
        rows_digest([row]),
        digest(row.text),
        digest(rows_digest([row])),
    ]
    for folder in (first, tmp_path / "exported", tmp_path / "audit"):
        assert [guess for guess in guesses if guess[:12] in text_of(folder)] == []
    figures = re.findall(r"\d+\.\d+", (first / "outcome.json").read_text())
    assert max(len(figure.replace(".", "").strip("0")) for figure in figures) == 2

    shop.call(llm_unlearn.unlearn, first, tmp_path / "next", forget=FORGET[1:2], earlier=FORGET[:1])
    for folder in (first, tmp_path / "next"):
        private = pd.read_csv(folder / "history.csv").filter(regex="forget|earlier|gradient")
        assert not any("earlier" in name for name in private)
        assert all(value == float(f"{value:.2g}") for value in private.stack().dropna())


def test_without_the_key_the_record_says_nothing_and_training_is_refused(
    shop, first, tmp_path, monkeypatch
):
    monkeypatch.setenv("LLM_UNLEARN_KEY_FILE", str(tmp_path / "colleague" / "key"))
    assert Ledger.read([first]).find(to_rows(FORGET, "")) == {}
    assert stat.S_IMODE((tmp_path / "colleague" / "key").stat().st_mode) == 0o600
    second = {"forget": FORGET[1:2], "retain": RETAIN + FORGET[:1], "strict": False}
    with pytest.raises(InputError, match="another key"):
        shop.call(llm_unlearn.unlearn, first, tmp_path / "out", NPO, **second)
    shop.call(llm_unlearn.unlearn, first, tmp_path / "out", NPO, earlier=FORGET[:1], **second)
    exported = llm_unlearn.export(shop.model, tmp_path / "exported", adapter=first)
    monkeypatch.undo()
    assert len(Ledger.read([exported]).find(to_rows(FORGET, ""))) == 1


def test_an_earlier_row_is_known_after_an_export_and_a_small_edit(shop, first, tmp_path, logged):
    exported = llm_unlearn.export(shop.model, tmp_path / "exported", adapter=first)
    edited = FORGET[0] | {"id": "again", "answer": FORGET[0]["answer"].replace("Your", "The")[:-1]}
    table = llm_unlearn.rank(
        exported, FORGET[1:2], [*RETAIN, edited], overrides=["rank.scores=[loss]"]
    )
    assert "forgotten earlier, and stay so: 'again'" in logged()
    assert set(table["id"]) == {row["id"] for row in RETAIN + FORGET[1:2]}


@given(st.integers(1000, 9999))
def test_another_customer_with_the_same_template_is_not_an_earlier_row(number):
    form = "Thank you for calling us today. The number that we have on file for you is {}."
    mine, other, edited = documents(form.format(555), form.format(number), form.format(555)[6:])
    assert list(recognise([other, edited], sign([mine], documents(form.format(1))))) == [edited]


def test_the_secrets_are_the_rare_numbers_addresses_and_names():
    public = "Acme Furniture is on 0800 123 456 since 1999."
    forget = documents(
        "Hello Ana Ruiz, we will ring (555) 010-2233 about order A7731904 to 12 Elm Road.",
        f"Born on May 9, 1961 in Östby, she is ana.r@example.org. Her card ends in 4821. {public}",
    )
    found = find_secrets(forget, documents(*[f"Hello. {public} {n}" for n in range(20)]))
    assert {secret.text for secret in found.items} == {
        *["Ana Ruiz", "555) 010-2233", "A7731904", "12 Elm Road"],
        *["May 9, 1961", "Östby", "ana.r@example.org", "4821"],
    }


@pytest.mark.parametrize(
    ("text", "holds"),
    [
        ("call 5550102233!", True),
        ("ANA  RUIZ's", True),
        ("Diana Ruiz", False),
        ("55501022334", False),
    ],
)
def test_a_secret_is_found_however_it_is_spaced_but_only_whole(text, holds):
    request = Request(documents("It is Ana Ruiz, on 555-010-2233."), documents(text, "a", "b"))
    assert bool(request.secret_holders) == holds


@given(st.text(max_size=12), st.text(max_size=12))
def test_a_secrets_span_has_its_tokens_and_no_others(before, after):
    tokenizer, secrets = tiny.tokenizer(), Secrets([Secret("Östby 77", "named")])
    (example,) = Encoder(tokenizer).encode([tiny.row("", f"{before}|Östby 77|{after}")])
    (span,) = secret_spans(example, secrets, tokenizer)
    assert tokenizer.decode(example.ids[span.tokens.start : span.tokens.stop]) == "Östby 77"


def test_a_retain_row_with_a_secret_is_named_and_never_printed_protected_or_taught(
    shop, tmp_path, logged
):
    own = customer(100)
    sister = {
        "id": "s",
        "question": "Who else?",
        "answer": "His sister {name}, on {order}.".format(**own),
    }
    request, ranking = {"retain": [*RETAIN, sister]}, tmp_path / "ranking.csv"
    model = shop.trained("with-sister", [*RETAIN, sister, *FORGET])
    shop.call(llm_unlearn.rank, model, ranking, NPO, **request)
    assert "Their ids: 's'" in logged()
    assert "s" in set(read_table(ranking)["id"])
    assert own["order"] not in ranking.read_text() + logged()

    def unlearn(protect):
        settings = NPO | {"protect": protect}
        shop.call(llm_unlearn.unlearn, model, tmp_path / "out", settings, strict=False, **request)
        return json.loads((tmp_path / "out" / "manifest.json").read_text())["inputs"]["protected"]

    with pytest.raises(InputError, match=r"Take them out of protect\.ids"):
        unlearn({"ids": ["s"]})
    assert sorted(unlearn({"ranking": str(ranking)})) == list(range(24))

    given = read_arguments(None, NPO, model=shop.model, forget=FORGET, **request)
    with open_job(given, None) as job:
        (config,) = checked_configs(job, ["npo"])
        with runner_for(job, job.loader).inputs(config, 0, "unlearn") as inputs:
            taught = job.loader.encoder.tokenizer.decode(inputs.retain[-1].labels)
    assert taught == "His sister, on.<|eot_id|>"


def test_a_later_request_does_not_teach_back_a_secret_whose_rows_were_deleted(shop, tmp_path):
    """Nor does the audit count the loss of that secret as damage."""
    own = customer(100)
    sister = {"id": "s", "question": "Who else?", "answer": "His sister, on {order}.".format(**own)}
    first, second, retain = tmp_path / "first", tmp_path / "second", [*RETAIN, sister]
    model = shop.trained("with-short-sister", retain + FORGET[:2])
    settings, request = (
        {"unlearn.reference": shop.retrained},
        {"forget": FORGET[1:2], "retain": retain},
    )
    shop.call(
        llm_unlearn.unlearn,
        model,
        first,
        settings | {"unlearn.epochs": 12},
        forget=FORGET[:1],
        retain=retain + FORGET[1:2],
    )
    shop.call(llm_unlearn.unlearn, first, second, settings, strict=False, **request)
    shop.call(llm_unlearn.rank, first, tmp_path / "ranking.csv", NPO, **request)

    assert own["order"] not in text_of(tmp_path)
    assert llm_unlearn.measure(shop.model, [sister], adapter=second)["nll"][0] > 1
    verdict = shop.verdict(second, tmp_path / "audit", before=model, **request)
    assert verdict["retain_spared"]["failed_ids"] == []


def test_a_models_own_record_does_not_change_what_its_audit_asks(shop, tmp_path):
    sister = {"id": "s", "question": "Who?", "answer": "On {order}.".format(**customer(100))}
    request = {"forget": FORGET[:1], "retain": [*RETAIN, sister]}
    shop.call(llm_unlearn.unlearn, shop.original, tmp_path, NPO, **request)
    assert Ledger.read([tmp_path]).traces

    def secrets(adapter):
        with open_job(
            read_arguments(None, [], model=shop.model, adapter=adapter, **request), None
        ) as job:
            return job.request.secrets, job.request.digests

    assert secrets(tmp_path) == secrets(shop.original)


def test_no_break_spaces_hide_no_secret():
    forget = to_rows([{"text": "Ring Bob Ek on 555 019 922.".replace(" ", "\u00a0")}], "")
    secrets = find_secrets(forget, to_rows([{"text": "Ring us."}], ""))
    assert {secret.text for secret in secrets.items} == {"Bob Ek", "555 019 922"}


def test_an_empty_file_of_secrets_is_refused(shop, tmp_path):
    (tmp_path / "secrets.txt").touch()
    with pytest.raises(InputError, match="is empty"):
        shop.verdict(shop.original, tmp_path / "audit", secrets=tmp_path / "secrets.txt")


def test_a_secret_is_traced_whatever_its_spelling_and_a_first_name_is_not():
    chat = [
        {"role": "system", "content": "Caller: 555-0199-2233"},
        {"role": "user", "content": "Hi"},
    ]
    forget = to_rows(
        [{"messages": [*chat, {"role": "assistant", "content": "Ask Bo Ek, Ida."}]}], ""
    )
    later = to_rows([{"text": "Ida rang 555 0199 2233 for BO EK."}, {"text": "555 0199 2234"}], "")
    secrets = find_secrets(forget, later[1:], named=["Bo Ek"])
    assert traced_strings(later, secrets.traces()) == ["555 0199 2233", "BO EK"]


def test_a_loaded_adapter_that_has_forgotten_rows_is_not_taught_them_back(shop, first, tmp_path):
    loaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(shop.model), first)
    request = {"tokenizer": shop.model, "out": tmp_path / "out"}
    with pytest.raises(InputError, match="Give its folder"):
        llm_unlearn.unlearn(loaded, FORGET[1:2], RETAIN + FORGET[:1], **request)
    with pytest.raises(InputError, match="Give its folder"):
        llm_unlearn.export(loaded, **request)
    assert llm_unlearn.unlearn(loaded, FORGET[1:2], RETAIN, earlier=FORGET[:1], **request).steps


def test_a_saved_recipe_hides_the_value_that_chose_the_rows_and_still_works(shop, tmp_path):
    rows = pd.DataFrame(RETAIN).assign(mail=["ana@example.org"] * 2 + ["bo@example.org"] * 22)
    rows.to_csv(tmp_path / "all.csv", index=False)
    settings = {"model.name": shop.model, "data.table": tmp_path / "all.csv"}
    settings["data.forget_where"] = {"mail": "ana@example.org"}
    llm_unlearn.run("smollm2-135m/base", tmp_path / "run", ["data"], overrides=settings)
    assert "ana@" not in text_of(tmp_path / "run")
    saved = {"recipe": tmp_path / "run" / "recipe.yaml", "overrides": ["rank.scores=[loss]"]}
    assert sorted(llm_unlearn.rank(**saved).query("split == 'forget'")["id"]) == ["t0", "t1"]


# Gives a loaded model, and waits in the middle of the job.
WAITING = """
import sys, time, llm_unlearn
from pathlib import Path
from transformers import AutoModelForCausalLM

class Rows:
    def __iter__(self):
        Path(sys.argv[2]).touch()
        time.sleep(600)

model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
llm_unlearn.measure(model, Rows(), tokenizer=sys.argv[1])
"""


def test_term_leaves_no_copy_of_a_loaded_model(world, tmp_path, monkeypatch):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    job = start(1, "-c", WAITING, world.model, tmp_path / "waiting")
    wait_for((tmp_path / "waiting").exists, job)
    assert list(temporary.rglob("*.safetensors"))
    job.terminate()
    finish(job, succeeds=False)
    assert (job.returncode, list(temporary.rglob("*.safetensors"))) == (-15, [])


def test_weights_are_as_readable_as_the_users_other_files(world, tmp_path):
    before = os.umask(0o027)
    try:
        command(
            "export", "--model", world.model, "--adapter", world.adapter, "--out", tmp_path / "m"
        )
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "m").iterdir()} == {0o640}


def test_a_damaged_record_is_refused(shop, first, tmp_path):
    record = shutil.copytree(first, tmp_path / "copy") / "forgotten.json"
    record.write_text(record.read_text().replace("gAAAAA", "gAAAAB" + "A" * 4))
    with pytest.raises(InputError, match="is damaged"):
        shop.call(llm_unlearn.unlearn, record.parent, tmp_path / "out", forget=[ticket(101)])
