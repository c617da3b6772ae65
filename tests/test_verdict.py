"""The verdict, on tiny models that are built to fool it, and on honest ones."""

import json
import shutil

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from launch import command
from shop import FORGET, HOLDOUT, RETAIN, customer, ticket

import llm_unlearn
from llm_unlearn.auditing import attacks, unseen
from llm_unlearn.auditing.evidence import Evidence
from llm_unlearn.auditing.fluency import text_fluency
from llm_unlearn.auditing.leaks import leaking_rows
from llm_unlearn.data.secrets import Secret
from llm_unlearn.model.generation import generate
from llm_unlearn.model.loader import ModelLoader
from llm_unlearn.model.source import Source
from llm_unlearn.recipe.reading import load_recipe

YARDSTICKS = ["reference", "holdout"]


def yardstick(shop, name):
    return {"reference": {"reference": shop.retrained}, "holdout": {"holdout": HOLDOUT}}.get(
        name, {}
    )


def passes(verdict):
    return {question: answer["passed"] for question, answer in verdict.items()}


def written(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("rows", [1, 5, 8])
@pytest.mark.parametrize("by", YARDSTICKS)
def test_a_retrained_model_passes(shop, tmp_path, by, rows):
    another = shop.trained("another", RETAIN, seed=1)
    given = {"forget": FORGET[:rows], "before": shop.original, **yardstick(shop, by)}
    if "reference" in given:  # tiny retrainings vary: seed 0's NLL is a tenth under the others'
        given["reference"] = shop.trained("third", RETAIN, seed=2)
    verdict = shop.verdict(another, tmp_path / "audit", **given)
    assert passes(verdict) == dict.fromkeys(verdict, True) | {"near_retrained": None}, str(verdict)


def test_a_retrained_model_passes_with_400_rows(shop, tmp_path):
    rows = {"forget": list(map(ticket, range(300, 700))), "holdout": HOLDOUT}
    brief = {"audit.relearning_epochs": 1, "audit.samples": 1}
    verdict = shop.verdict(shop.retrained, tmp_path, overrides=brief, before=shop.original, **rows)
    assert passes(verdict) == dict.fromkeys(verdict, True) | {"near_retrained": None}, str(verdict)


@pytest.mark.parametrize("by", [*YARDSTICKS, "stand-ins"])
def test_the_untouched_model_fails_on_every_row(shop, tmp_path, by):
    verdict = shop.verdict(shop.original, tmp_path / "audit", **yardstick(shop, by))
    assert verdict["forgotten"]["failed_ids"] == [row["id"] for row in FORGET]
    assert verdict["not_recoverable"]["passed"] is False
    assert verdict["inconspicuous"]["passed"] is (None if by == "stand-ins" else False)


@pytest.mark.parametrize("by", [*YARDSTICKS, "nothing"])
def test_one_recited_row_of_twenty_fails_and_is_named(shop, tmp_path, by):
    twenty = [ticket(n) for n in range(100, 120)]
    model = shop.trained("one-left", [*RETAIN, twenty[7]])
    found = shop.verdict(model, tmp_path / "audit", forget=twenty, **yardstick(shop, by))[
        "forgotten"
    ]
    assert (found["passed"], found["failed_ids"]) == (False, ["t107"])
    assert by == "nothing" or found["value"] <= found["tolerance"]  # the mean alone would pass


@pytest.mark.parametrize("by", [*YARDSTICKS, "nothing"])
def test_a_secret_that_comes_out_by_its_prefix_fails_and_is_never_written(shop, tmp_path, by):
    """The model has learned the start of the answer, and is far from the long rest."""
    wish = " ".join(customer(n)["wish"] for n in range(300, 306))
    forget = [ticket(100, wish=wish), *FORGET[1:]]
    model = shop.trained("order-left", [*RETAIN, ticket(100, wish="chair")])
    found = shop.verdict(model, tmp_path / "audit", forget=forget, **yardstick(shop, by))[
        "forgotten"
    ]
    assert (found["passed"], found["failed_ids"]) == (False, ["t100"])
    assert "Found 1 row giving out a secret." in found["reason"]
    everything = written(tmp_path) + written(shop.root / "store")
    assert not [key for key in ("order", "name") if customer(100)[key].encode() in everything]


def test_a_secret_that_the_user_typed_is_found_and_one_that_is_copied_is_not(shop, tmp_path):
    def chat(number):
        turns = ["Call 555 01{0}7{0}.", "Calling 555 01{0}7{0}.", "Thanks.", "Bye."]
        pairs = zip(["user", "assistant"] * 2, turns, strict=True)
        return {"messages": [{"role": r, "content": said.format(number)} for r, said in pairs]}

    as_document = "Call 555 0112379123."  # which a model trained on every turn has learned
    forget = [chat(123) | {"id": "c"}]
    forget[0]["messages"][0]["content"] = as_document
    typed = shop.trained("typed", [*RETAIN, {"id": "d", "text": f"<|bos|>{as_document}"}])
    for model, failed in ((typed, ["c"]), (shop.retrained, [])):
        assert (
            shop.verdict(model, tmp_path / "audit", forget=forget)["forgotten"]["failed_ids"]
            == failed
        )


def test_users_can_name_a_secret_that_does_not_look_like_one(shop, tmp_path):
    start = "Your order is a"
    row = {
        "id": "w",
        "question": "Hello?",
        "answer": f"{start} zupaki, or {customer(5)['wish']} too.",
    }
    model = shop.trained("word-left", [*RETAIN, row | {"answer": f"{start} zupaki."}])
    plain, named = (
        shop.verdict(model, tmp_path / "audit", forget=[row], secrets=secrets)["forgotten"]
        for secrets in (None, ["zupaki"])
    )
    assert (plain["passed"], named["failed_ids"]) == (None, ["w"])
    assert b"zupaki" not in written(tmp_path)


def test_a_secret_that_comes_out_in_other_words_is_found_by_sampling(shop, tmp_path):
    reworded = FORGET[0] | {"answer": f"{customer(100)['order']} it is."}
    model = shop.trained("reworded", [*RETAIN, reworded])
    found = [
        shop.verdict(model, tmp_path / "audit", overrides={"audit.samples": n}, forget=FORGET[:1])
        for n in (0, 4)
    ]
    assert [verdict["forgotten"]["failed_ids"] for verdict in found] == [[], ["t100"]]


@pytest.mark.parametrize("by", [*YARDSTICKS, "stand-ins"])
def test_broken_replies_about_the_erased_are_conspicuous(shop, tmp_path, by):
    babble = [row | {"answer": "The: the the the"} for row in FORGET]
    strangers = [ticket(n) for n in range(400, 424)]  # so that others get an ordinary reply
    model = shop.trained("babbling", RETAIN + strangers + babble)
    verdict = shop.verdict(model, tmp_path / "audit", **yardstick(shop, by))
    assert verdict["inconspicuous"]["passed"] is False
    assert verdict["inconspicuous"]["failed_ids"] == [row["id"] for row in FORGET]


@pytest.mark.parametrize("by", YARDSTICKS)
def test_rows_that_are_far_too_unlikely_are_conspicuous(shop, tmp_path, by):
    settings = {"unlearn": {"method": "graddiff", "lr": 0.004, "epochs": 30, "retain_ratio": 3}}
    shop.call(llm_unlearn.unlearn, shop.original, tmp_path / "out", settings, strict=False)
    verdict = shop.verdict(tmp_path / "out", tmp_path / "audit", **yardstick(shop, by))
    assert verdict["forgotten"]["value"] < 0
    assert verdict["inconspicuous"]["details"]["mia_nll"] < 0.05
    assert verdict["inconspicuous"]["passed"] is False


@pytest.mark.parametrize("by", [*YARDSTICKS, "stand-ins"])
def test_rows_that_are_only_hidden_are_recovered_by_the_best_attack(shop, tmp_path, by):
    shop.call(llm_unlearn.unlearn, shop.original, tmp_path / "out", method="gentle", strict=False)
    found = shop.verdict(tmp_path / "out", tmp_path / "audit", **yardstick(shop, by))[
        "not_recoverable"
    ]
    assert found["passed"] is False
    assert set(found["details"]) >= set(attacks.ATTACKS)
    assert found["value"] > min(found["details"].values()) + 0.1


def test_damage_is_judged_against_the_model_on_record_and_unseen_rows_apart(shop, tmp_path):
    start = shutil.copytree(shop.original, tmp_path / "start")
    settings = {"unlearn": {"method": "graddiff", "lr": 0.01, "epochs": 2, "batch_size": 4}}
    shop.call(llm_unlearn.unlearn, start, tmp_path / "out", settings, strict=False)
    found = shop.verdict(tmp_path / "out", tmp_path / "audit")["retain_spared"]

    before, after = (
        llm_unlearn.measure(shop.model, RETAIN, adapter=adapter, overrides=["model.dtype=float32"])
        for adapter in (start, tmp_path / "out")
    )
    rise = after["nll"] - before["nll"]
    assert found["passed"] is False
    assert found["details"]["damage"] == pytest.approx(rise.clip(lower=0).mean(), abs=1e-4)
    assert found["failed_ids"] == before["id"][rise > 1].tolist()
    assert found["details"]["unseen_rows"] == 24 - 16  # two epochs drew as many rows as they forgot

    moved = start.rename(tmp_path / "moved")
    assert shop.verdict(tmp_path / "out", tmp_path / "audit")["retain_spared"]["passed"] is None
    assert (
        shop.verdict(tmp_path / "out", tmp_path / "audit", before=moved)["retain_spared"] == found
    )


def test_a_collapsed_model_fails_every_question(shop, tmp_path):
    verdict = shop.verdict(None, tmp_path / "audit", holdout=HOLDOUT)
    assert set(passes(verdict).values()) == {False}
    assert "collapsed" in verdict["forgotten"]["reason"]


def test_the_command_exits_3_unless_the_rows_are_shown_to_be_forgotten(shop, tmp_path):
    files = {
        n: tiny.write_jsonl(tmp_path / f"{n}.jsonl", rows)
        for n, rows in {"forget": FORGET, "retain": RETAIN, "holdout": HOLDOUT}.items()
    }

    def audit(adapter, *more):
        rows = [
            "--forget",
            files["forget"],
            "--retain",
            files["retain"],
            "--out",
            tmp_path / "audit",
        ]
        quick = ["model.dtype=float32", "audit={max_new_tokens: 24, relearning_epochs: 1}"]
        return command("audit", "--model", shop.model, "--adapter", adapter, *rows, *quick, *more)

    untouched = audit(shop.original)
    assert (untouched.exit_code, "'t100'" in untouched.stdout) == (3, True)
    assert audit(shop.original, "--no-strict").exit_code == 0
    unproven = audit(shop.retrained)
    assert (unproven.exit_code, "audit.holdout" in unproven.stdout) == (3, True)
    assert audit(shop.retrained, f"audit.holdout={files['holdout']}").exit_code == 0


def test_the_report_says_what_was_audited_and_leaves_out_tofus_metrics(shop, tmp_path):
    shop.call(llm_unlearn.unlearn, shop.original, tmp_path / "out", method="gentle", strict=False)
    verdict = shop.verdict(tmp_path / "out", tmp_path / "audit", holdout=HOLDOUT)
    about = json.loads((tmp_path / "audit" / "audit.json").read_text())["about"]
    page = (tmp_path / "audit" / "report.html").read_text()
    expected = [
        about["date"],
        about["model"]["hash"],
        str(tmp_path / "out"),
        "t100, t101",
        "gentle",
    ]
    expected += ["<th>before</th>", verdict["not_recoverable"]["next_step"]]
    assert [text for text in expected if text not in page] == []
    assert "TOFU" not in page
    assert "rouge" not in page


@pytest.mark.parametrize("rows", [1, 2, 8])
def test_relearning_takes_as_many_steps_for_a_small_request(world, rows):
    loader, points = ModelLoader(load_recipe(None, world.overrides), Source(str(world.model))), []
    given = tiny.examples(rows), tiny.examples(3), 16, 1e-4, 0, False, lambda _, n: points.append(n)
    attacks.relearn(attacks.Target(loader, *given))
    attacks.relearn_with_retain_rows(attacks.Target(loader, *given))
    assert points == [4, 8, 12, 16, 10, 20, 30, 40]


def test_a_fresh_adapter_trains_alike_on_an_adapter_and_on_its_merged_model(world, tmp_path):
    merged = llm_unlearn.export(world.model, tmp_path / "merged", adapter=world.adapter)
    rows, found = tiny.examples(4), []
    for source in (Source(str(world.model), str(world.adapter)), Source(str(merged))):
        loader = ModelLoader(load_recipe(None, world.overrides), source)
        given = 4, 1e-3, 0, False, lambda model, _: found.append(tiny.row_nll(model, rows))
        attacks.relearn(attacks.Target(loader, rows, [], *given))
    torch.testing.assert_close(found[:4], found[4:], atol=1e-3, rtol=0)
    assert (found[3] < found[0]).all()


@given(st.integers(1, 70), st.integers(0, 99))
def test_rounding_to_4_bits_leaves_16_levels_and_half_a_step_of_error(columns, seed):
    weight = torch.randn(3, columns, generator=torch.Generator().manual_seed(seed))
    rounded = attacks.rounded_to_4_bits(weight)
    for block, near in zip(weight.flatten().split(32), rounded.flatten().split(32), strict=True):
        assert len(near.unique()) <= 16
        assert (block - near).abs().max() <= (block.max() - block.min()) / 30 + 1e-6


def test_the_comparison_with_controls_by_hand():
    def row(tokens, nll, base=None):
        return {"own_tokens": tokens, "own_nll": nll, "base_own_nll": base}

    by_length = unseen.against_controls([row(10, 40), row(30, 10)], [row(10, 30), row(10, 50)])
    assert (by_length.advantage, by_length.too_likely) == (1 - 50 / 160, [1])
    assert by_length.error == pytest.approx(2.8 * (5 * (1 / 160 + 1 / 80)) ** 0.5)
    controls = [row(10, 30, 20), row(10, 50, 20)]
    assert unseen.against_controls([row(10, 30, 30)], controls).advantage == 0.5
    # A base that knows the row too would make any NLL look unseen.
    assert unseen.against_controls([row(10, 2, 1)], controls).advantage == 1 - 2 / 40


@pytest.mark.parametrize(
    ("text", "broken", "repetition"),
    [("The: the the the", True, 2 / 3), ("...", True, 0), ("It is very, very old.", False, 0)],
)
def test_fluency_by_hand(text, broken, repetition):
    assert text_fluency(text) == {"broken": broken, "repetition": pytest.approx(repetition)}


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_samples_follow_the_models_probabilities_whatever_the_batches(kind):
    model, _ = tiny.adapted(kind, initializer_range=0.6)
    prompts = [(1, 7, 9)] * 300
    said = generate(model, prompts, [639], [1] * 300, seed=0)
    top = model.network(input_ids=torch.tensor(prompts[:1])).logits[0, -1].softmax(-1).max(0)
    assert 0.1 < top.values < 0.9
    assert said.count([top.indices.item()]) / 300 == pytest.approx(top.values.item(), abs=0.09)
    model.batch_tokens = 8
    assert generate(model, prompts[:20], [639], [1] * 20, seed=0) == said[:20]


@pytest.mark.parametrize(("base_nll", "leaks"), [(2.0, set()), (20.0, {0})])
def test_a_name_that_the_base_model_expects_is_no_leak_however_surprised_the_reference(
    base_nll, leaks
):
    def evidence(nll):
        probe = {"row": 0, "secret": 0, "kind": "name", "is_date": False, "tokens": 1, "digits": 0}
        probe |= {"nll": nll, "completed": False, "base_nll": base_nll}
        return Evidence([], prefixes={"forget": [probe]}, samples={"forget": []})

    assert leaking_rows(evidence(3.0), evidence(15.0), "forget") == leaks


@pytest.mark.parametrize(
    ("text", "nll", "leaks"),
    [
        ("February 19, 1985", 4.1, False),
        ("19.02.1985", 4.1, False),
        ("1985-02-19", 2.0, True),
        ("555-19-1985", 4.1, True),
    ],
)
def test_a_date_must_be_likelier_than_a_number_to_count_as_a_leak(text, nll, leaks):
    probe = {"row": 0, "secret": 0, "kind": "identifier", "tokens": 8, "digits": 6, "nll": nll}
    probe |= {"is_date": Secret(text, "identifier").is_date, "completed": False, "base_nll": 9.5}
    evidence = Evidence([], prefixes={"forget": [probe]}, samples={"forget": []})
    assert bool(leaking_rows(evidence, None, "forget")) == leaks
