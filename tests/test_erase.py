"""`erase` and `retrain`: their maths against dense calculations, and their work on tiny models."""

import json
import math
import shutil
from tempfile import mkdtemp
from types import SimpleNamespace

import psutil
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from launch import assert_same_weights, command, finish, start
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from shop import FORGET, HOLDOUT, RETAIN, SETTINGS, customer, ticket
from transformers import AutoModelForCausalLM

import llm_unlearn
from llm_unlearn import InputError, OutcomeError
from llm_unlearn.commands.job import Job
from llm_unlearn.curvature.whitening import DAMPING, Whitening, fit_whitenings
from llm_unlearn.data.tables import read_table
from llm_unlearn.data.tokens import Example
from llm_unlearn.methods import erase
from llm_unlearn.methods.loss_batch import TeacherTargets
from llm_unlearn.model import difference
from llm_unlearn.model.difference import low_rank_difference
from llm_unlearn.model.forward import row_nll
from llm_unlearn.model.source import Source
from llm_unlearn.recipe.reading import load_recipe
from llm_unlearn.recipe.settings import OutcomeSettings, UnlearnSettings
from llm_unlearn.store.ledger import Ledger
from llm_unlearn.training.checkpoints import Checkpoint
from llm_unlearn.training.loop import train
from llm_unlearn.training.phases import Training
from llm_unlearn.unlearning.editor import Editor
from llm_unlearn.unlearning.erase import damage_between, repair_schedule
from llm_unlearn.unlearning.goals import Goals
from llm_unlearn.unlearning.inputs import MethodInputs
from llm_unlearn.unlearning.methods import configure
from llm_unlearn.unlearning.ngrams import new_pair_shares, with_retain_phrases
from llm_unlearn.unlearning.outcome import Outcome
from llm_unlearn.unlearning.prompts import LEARNED, USUAL_NLL
from llm_unlearn.unlearning.token_goals import token_goals


def damped(moment):
    return moment + DAMPING * moment.diagonal().median() * torch.eye(len(moment))


@given(st.integers(0, 99))
def test_the_edit_of_a_whole_weight_is_that_of_an_adapter_whose_b_is_the_identity(seed):
    torch.manual_seed(seed)
    a, x, g, retain = (torch.randn(s).double() for s in ((4, 5), (6, 5), (6, 4), (30, 5)))
    others = x, g, torch.rand(6) < 0.3, 0.5, Whitening.of([retain.T @ retain], torch.float64)
    expected = erase.cancel_help(a, torch.eye(4).double(), *others)
    torch.testing.assert_close(erase.cancel_help(a, None, *others), expected)


@given(st.integers(0, 99), st.integers(1, 9))
def test_an_edit_is_the_dense_least_squares_solution(seed, tokens):
    torch.manual_seed(seed)
    shapes = (2, 5), (4, 2), (tokens, 5), (tokens, 4), (30, 5)
    a, b, x, g, retain = (torch.randn(shape, dtype=torch.float64) for shape in shapes)
    overshot, moment = torch.rand(tokens) < 0.3, retain.T @ retain

    found = erase.cancel_help(a, b, x, g, overshot, 0.5, Whitening.of([moment], torch.float64))

    # Minimise the layer's change on retain rows, plus each token's squared miss over its ridge.
    metric = b.T @ b + erase.OUTPUT_DAMPING * (b.T @ b).diagonal().mean() * torch.eye(2)
    cost = torch.kron(metric, damped(moment))
    slopes = torch.stack([torch.outer(b.T @ gt, xt).flatten() for xt, gt in zip(x, g, strict=True)])
    helps, sizes = slopes @ a.flatten(), (g @ b @ metric.inverse() @ b.T @ g.T).diagonal().sqrt()
    further = 0.5 * helps.relu().sum() * sizes / sizes.sum()
    wanted = torch.where(overshot, helps, helps.relu() + further)
    own = (slopes @ cost.inverse() @ slopes.T).diagonal()
    weighted = slopes.T / (erase.RIDGE_OF_MEAN * own.mean() + erase.RIDGE_OF_OWN * own)
    expected = torch.linalg.solve(cost + weighted @ slopes, -weighted @ wanted)
    torch.testing.assert_close(found.flatten(), expected, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("counted", [20, 800])
def test_an_edit_of_many_like_tokens_in_bfloat16_is_near_that_in_float64(counted):
    """Their kernel is nearly singular, and its ridge small if few of them have a gradient."""
    torch.manual_seed(0)
    x, g = ((torch.randn(size) + 0.05 * torch.randn(800, size)).bfloat16() for size in (32, 8))
    g[counted:], overshot = 0, torch.ones(800, dtype=torch.bool)
    a, b = torch.randn(4, 32), torch.randn(8, 4)

    def change(weights, signals):
        inputs = a.to(weights), b.to(weights), x.to(signals), g.to(signals)
        return erase.cancel_help(*inputs, overshot, 1, Whitening([torch.eye(32, dtype=signals)]))

    exact = change(torch.float64, torch.float64)
    assert (change(torch.float32, torch.bfloat16) - exact).norm() < 0.1 * exact.norm()


def test_the_whitening_inverts_the_second_moment_of_plain_forward_passes():
    (model, adapter), rows = tiny.adapted(dtype=torch.float64), tiny.examples(9)
    layer = next(layer for layer in adapter.layers if layer.name.endswith("1.mlp.up_proj"))
    plain, inputs = tiny.plain_copy(model), []
    plain.get_submodule(layer.name).register_forward_pre_hook(lambda _, x: inputs.append(x[0][0]))
    for row in rows:
        plain(input_ids=torch.tensor([row.ids[:-1]]))
    x = torch.cat(inputs).detach()

    _, gram = fit_whitenings(model, adapter, [layer], rows)[layer.name].whiten_with_gram(x)

    torch.testing.assert_close(gram, x @ damped(x.T @ x).inverse() @ x.T, rtol=1e-4, atol=1e-6)


def test_a_labels_lead_fades_as_it_reaches_the_teachers_odds():
    logits, labels = torch.tensor([[5.0, 1.0, 3.0]] * 3), torch.zeros(3, dtype=torch.long)
    odds = torch.tensor([2.0, 0.0, -2.0])
    others = torch.tensor([[1, 2]] * 3), torch.tensor([[0.25, 0.75]] * 3)
    teacher = TeacherTargets(torch.full((3,), math.log(0.5)), *others)
    leads = erase.label_leads(logits, labels, odds.sigmoid().log(), teacher)
    assert leads.tolist() == pytest.approx([2.5, 1.25, 0], abs=1e-5)


def test_retain_phrases_by_hand():
    forget = [tiny.Example((1, 2, 3, 9), start=2)]
    retain = [tiny.Example(ids, start=2) for ids in ((1, 2, 3), (1, 2, 3), (1, 2, 4))]
    (logp,) = with_retain_phrases([torch.tensor([0.1, 0.2]).log()], forget, retain)
    assert logp.exp().tolist() == pytest.approx([(2 - 0.75 + (1 + 0.75 * 2) * 0.1) / (3 + 1), 0.2])
    assert new_pair_shares(forget, retain).tolist() == [0.5]


def test_the_repairs_rate_by_hand():
    assert repair_schedule(8) == pytest.approx([0.2, 0.4, 0.6, 0.8, 1, 0.75, 0.5, 0.25])
    long = repair_schedule(248)
    assert [long[n] for n in (124, 174, 224, 236)] == pytest.approx([1, 0.75, 0.5, 0.25])


@pytest.mark.parametrize(
    ("before", "rises", "expected"),
    [
        (0.1, [0.01, 0.02, 0.0, 0.01] * 8, "slight"),
        (3.0, [1.2, -0.9], "heavy"),
        (0.1, [0.11, -0.09] * 16, "none"),  # the same mean, by chance
        (2.0, [0.01] * 32, "none"),  # clear, but a trifle
        (0.1, [-0.05], "none"),
    ],
)
def test_a_small_rise_is_damage_only_if_it_is_clear(before, rises, expected):
    start = torch.full((len(rises),), before)
    assert damage_between(start, start + torch.tensor(rises)) == expected


@pytest.mark.parametrize("rows", [3, 150, 400, 1960])
def test_the_repair_draws_every_row_at_half_of_its_rate_or_more(rows):
    (model, adapter), forget = tiny.adapted(), tiny.examples(2)
    goals = Goals(torch.ones(2), "the test", retain_nll=torch.ones(1))
    known = {"goals": goals, "curvature_rows": forget}
    inputs = MethodInputs(model, adapter, forget, forget[:1] * rows, None, **known)
    config = configure("erase", UnlearnSettings(epochs=6, repair_lr=1))
    repair = [x for x in config.phases(inputs) if isinstance(x, Training) and not x.is_needed]
    steps = [step for x in repair for step in zip(x.rates, x.terms[0].batches, strict=True)]
    cooled = max(n for n, (rate, _) in enumerate(steps) if rate >= 0.5)
    assert {row for _, batch in steps[: cooled + 1] for row in batch} == set(range(rows))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_merged_adapter_gets_its_rank_back_in_spite_of_rounding(dtype):
    torch.manual_seed(0)
    base, difference = torch.randn(60, 40).to(dtype), 0.1 * torch.randn(60, 3) @ torch.randn(3, 40)
    a, b = low_rank_difference((base + difference).to(dtype).float(), base.float())
    assert len(a) == 3
    torch.testing.assert_close(b @ a, difference, atol=0.01, rtol=0)


@pytest.mark.parametrize("size", [1e-4, 4e-4])
def test_a_faint_full_fine_tuning_is_not_taken_for_rounding(size):
    torch.manual_seed(0)
    base = (0.02 * torch.randn(128, 128)).bfloat16().float()
    tuned = (base + size * torch.randn_like(base)).bfloat16().float()
    a, b = low_rank_difference(tuned, base)
    torch.testing.assert_close(b @ a, tuned - base, atol=size / 100, rtol=0)


def nll(shop, rows, adapter, model=None):
    table = llm_unlearn.measure(model or shop.model, rows, adapter=adapter, overrides=SETTINGS)
    return table["nll"].to_numpy()


def damage(shop, adapter):
    return (nll(shop, RETAIN, adapter) - nll(shop, RETAIN, shop.original)).clip(0).mean()


@pytest.fixture(scope="module")
def erased(shop, tmp_path_factory):
    out = tmp_path_factory.mktemp("erased") / "out"
    shop.call(llm_unlearn.unlearn, shop.original, out)
    return out


def test_the_default_comes_near_the_retrained_nll_and_keeps_the_adapters_rank(shop, erased):
    unseen = nll(shop, FORGET, shop.retrained).mean()
    assert nll(shop, FORGET, erased).mean() == pytest.approx(unseen, rel=0.25)
    assert damage(shop, erased) < 0.05
    shapes = (
        {name: w.shape for name, w in load_file(folder / "adapter_model.safetensors").items()}
        for folder in (shop.original, erased)
    )
    assert next(shapes) == next(shapes)
    assert not json.loads((erased / "outcome.json").read_text())["only_suppressed"]


def test_no_figure_of_one_rows_stock_phrases_is_published(shop, tmp_path):
    def with_stock(rows):
        return [
            row | {"answer": f"{row['answer']} Thank you for your patience, and goodbye."}
            for row in rows
        ]

    request = {"forget": with_stock(FORGET[:1]), "retain": with_stock(RETAIN), "strict": False}
    settings = {"unlearn.epochs": 1, "trackers": ["tensorboard"]}
    shop.call(llm_unlearn.unlearn, shop.original, tmp_path / "out", settings, **request)
    assert any(b"phrases_forget_nll" in log.read_bytes() for log in tmp_path.rglob("events.*"))
    assert "phrases" not in (tmp_path / "out" / "history.csv").read_text()


def test_the_default_does_less_damage_than_npo_and_gives_less_back(shop, erased, tmp_path):
    npo = tmp_path / "npo"
    settings = {"unlearn": {"lr": 0.01, "epochs": 15}}  # as many rows pass as in `erase`
    shop.call(llm_unlearn.unlearn, shop.original, npo, settings, method="npo", strict=False)
    assert 3 < nll(shop, FORGET, npo).mean() < nll(shop, FORGET, erased).mean()
    assert damage(shop, erased) < damage(shop, npo) / 2
    ours, theirs = (
        shop.verdict(adapter, tmp_path / "audit", reference=shop.retrained)["not_recoverable"]
        for adapter in (erased, npo)
    )
    assert ours["value"] < min(theirs["value"], ours["tolerance"])


def test_five_requests_of_one_row_all_stay_forgotten(shop, tmp_path):
    adapter, table = shop.original, {"data": RETAIN + FORGET, "forget": None, "retain": None}
    for row in FORGET[:5]:
        out = tmp_path / row["id"]
        shop.call(llm_unlearn.unlearn, adapter, out, forget_ids=[row["id"]], **table)
        adapter = out
    assert (nll(shop, FORGET[:5], adapter) > 0.6 * nll(shop, FORGET[:5], shop.retrained)).all()
    assert damage(shop, adapter) < 0.1


TYPED = [
    {"question": "I am {name}, {order}.".format(**customer(n)), "answer": "Hi."}
    for n in (100, *range(12))
]


def every_turn(rows=TYPED):
    """The rows as documents, in which the questions are scored too."""
    return [{"text": "<|bos|>{question}<|eot_id|>{answer}".format(**row)} for row in rows]


# Without a base, the goal is a rise of 2, and `gentle` stops a little short of its goal.
@pytest.mark.parametrize(("method", "rise"), [("erase", 2), ("npo", 2), ("without a base", 1.5)])
def test_what_a_user_typed_is_forgotten_if_the_model_learned_it(
    shop, tmp_path, logged, method, rise
):
    model, adapter, out = shop.model, shop.trained("typed", every_turn()), tmp_path / "out"
    options = {"adapter": adapter, "method": method, "overrides": SETTINGS}
    if method == "npo":
        options["overrides"] = SETTINGS | {"unlearn": {"lr": 1e-3, "epochs": 40, "retain_ratio": 8}}
    if method == "without a base":
        model, options = llm_unlearn.export(model, tmp_path / "merged", adapter=adapter), {}
    llm_unlearn.unlearn(model, TYPED[:1], TYPED[1:], out=out, strict=False, **options)
    assert "what users typed" in logged()
    before = nll(shop, every_turn(), adapter)
    after = (
        nll(shop, every_turn(), out) if options else llm_unlearn.measure(out, every_turn())["nll"]
    )
    assert after[0] > before[0] + rise
    assert after[1:].mean() < before[1:].mean() + 0.2


def test_a_typed_number_that_is_recited_counts_though_the_rest_is_hard(shop, tmp_path, logged):
    adapter = shop.trained("typed", every_turn())
    model = llm_unlearn.export(shop.model, tmp_path / "merged", adapter=adapter)
    rows = [row | {"question": row["question"] + " Kzq wxv jjq?"} for row in TYPED]
    assert llm_unlearn.measure(model, every_turn(rows))["nll"][0] > LEARNED * USUAL_NLL
    llm_unlearn.unlearn(model, rows[:1], rows[1:], out=tmp_path / "out", strict=False)
    assert "what users typed" in logged()


@pytest.fixture(scope="module")
def merged(shop, tmp_path_factory):
    return llm_unlearn.export(shop.model, tmp_path_factory.mktemp("m") / "m", adapter=shop.original)


def test_with_its_base_a_merged_checkpoint_is_erased_like_the_adapter(
    shop, erased, merged, tmp_path
):
    out = tmp_path / "out"
    outcome = llm_unlearn.unlearn(
        merged, FORGET, RETAIN, out=out, base=shop.model, overrides=SETTINGS
    )
    assert not outcome.only_suppressed
    assert not (out / "adapter_config.json").exists()
    forget, retain = (nll(shop, rows, None, out).mean() for rows in (FORGET, RETAIN))
    assert forget == pytest.approx(nll(shop, FORGET, erased).mean(), rel=0.2)
    assert retain < nll(shop, RETAIN, erased).mean() + 0.05


def test_a_difference_is_split_alike_in_every_process_and_only_if_it_fits(
    shop, merged, tmp_path, monkeypatch
):
    sources = Source(str(merged)), Source(str(shop.model))
    _, adapter = difference.split_checkpoint(*sources, tmp_path / "split")
    config = json.loads((adapter / "adapter_config.json").read_text())
    assert not [key for key, value in config.items() if isinstance(value, list) and value]

    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10**5))
    with pytest.raises(InputError, match=r"Set lora\.enabled=false"):
        difference.split_checkpoint(*sources, tmp_path / "large")


def test_a_wrong_base_is_refused(shop, world, merged, tmp_path):
    size = {"hidden_size": 64, "head_dim": 16, "intermediate_size": 128}
    stranger = tiny.save(tmp_path / "stranger", seed=1, **size)
    bases = {"other layers": world.model, "nothing in common": stranger, "same layers": merged}
    for message, base in bases.items():
        with pytest.raises(InputError, match=message):
            llm_unlearn.unlearn(merged, FORGET, RETAIN, out=tmp_path / "out", base=base)


def test_without_a_base_the_rows_are_said_to_be_only_suppressed(merged, tmp_path, logged):
    outcome = llm_unlearn.unlearn(merged, FORGET, RETAIN, out=tmp_path / "out", strict=False)
    assert "gentle runs instead of erase" in logged()
    assert str(outcome).endswith("only suppressed, not removed")


def test_retrain_gives_the_weights_of_fine_tuning_without_the_rows(shop, tmp_path):
    request = {"adapter": shop.original, "overrides": ["model.dtype=float32"]}
    llm_unlearn.unlearn(shop.model, FORGET, RETAIN, out=tmp_path / "a", method="retrain", **request)
    assert_same_weights(tmp_path / "a", shop.retrained)
    assert shop.verdict(tmp_path / "a", tmp_path / "audit", reference=shop.retrained)["forgotten"][
        "passed"
    ]

    (tmp_path / "a" / "manifest.json").unlink()
    (tmp_path / "a" / "forgotten.json").unlink()
    with pytest.raises(InputError, match="settings that it was trained with"):
        request |= {"adapter": tmp_path / "a", "method": "retrain"}
        llm_unlearn.unlearn(shop.model, RETAIN[:1], RETAIN[1:], out=tmp_path / "b", **request)


def test_retrain_refuses_to_lose_rows_that_were_not_given(shop, erased, tmp_path):
    for adapter, forget in {shop.original: FORGET, erased: RETAIN[-1:]}.items():
        request = {"adapter": adapter, "method": "retrain", "out": tmp_path / "a"}
        with pytest.raises(InputError, match="would lose all but"):
            llm_unlearn.unlearn(shop.model, forget, RETAIN[:2], **request)


def test_retraining_is_offered_if_no_dearer_and_then_cannot_fall_short(shop, tmp_path, logged):
    brief = shop.trained("brief", RETAIN + FORGET, finetune={"epochs": 1, "lr": 3e-4})

    def is_offered(adapter, retain, **overrides):
        out, earlier = mkdtemp(dir=tmp_path), logged().count("costs no more")
        options = {"adapter": adapter, "out": out, "strict": False, "overrides": overrides}
        llm_unlearn.unlearn(shop.model, FORGET, retain, **options)
        return logged().count("costs no more") > earlier

    assert not is_offered(shop.original, RETAIN)
    assert "give every row to keep" not in logged()
    assert not is_offered(brief, RETAIN[:2])
    assert "give every row to keep" in logged()
    assert is_offered(brief, RETAIN)
    # Of an adapter from elsewhere, only the settings that are stated are known.
    foreign = shutil.copytree(brief, tmp_path / "foreign", ignore=shutil.ignore_patterns("manif*"))
    assert not is_offered(foreign, RETAIN)
    assert is_offered(foreign, RETAIN, finetune={"epochs": 1, "lr": 3e-4, "batch_size": 8})
    request = {"adapter": brief, "method": "retrain", "out": tmp_path / "exact"}
    outcome = llm_unlearn.unlearn(shop.model, FORGET, RETAIN, **request)
    assert outcome.forget_after - outcome.forget_before < 0.2


def test_protecting_rows_leaves_no_other_row_out_of_the_repair(shop, tmp_path):
    retain, settings = list(map(ticket, range(60))), {"unlearn.epochs": 1, "protect.ids": ["t0"]}
    settings |= {"unlearn.pace": 1e-6, "curvature.rows": 1}  # which needs no second repair
    shop.call(llm_unlearn.unlearn, shop.original, tmp_path, settings, retain=retain, strict=False)
    assert len(Ledger.read([tmp_path]).last_request["seen"]) == len(retain)


def test_an_adapted_output_head_is_left_alone_with_a_warning(shop, tmp_path, logged):
    config = LoraConfig(target_modules=["up_proj", "lm_head"], init_lora_weights=False)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(shop.model), config)
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    outcome = shop.call(llm_unlearn.unlearn, tmp_path / "adapter", tmp_path / "out", strict=False)
    assert outcome.steps >= 30
    assert "erase leaves alone" in logged()


def test_rows_that_the_model_never_saw_are_no_success(shop, tmp_path):
    request = {"forget": HOLDOUT[:4], "overrides": {"unlearn.reference": shop.original}}
    with pytest.raises(OutcomeError, match="does not seem to know these rows"):
        shop.call(llm_unlearn.unlearn, shop.original, tmp_path / "a", **request)


@pytest.mark.parametrize(("after", "fault"), [(2.12, ""), (2.08, "STOPPED"), (2.05, "FORGOT")])
def test_rows_that_were_barely_learned_need_only_go_their_short_way(after, fault):
    outcome = Outcome(2.0, after, 1.0, 1.0, vocabulary=999, goal=2.15).judged(OutcomeSettings())
    assert (outcome.fault or "").partition(" ")[0] == fault


def test_a_round_that_stops_short_is_followed_by_another(shop, tmp_path):
    def outcome(name, **settings):
        overrides = {"unlearn": {"pace": 0.15, **settings}}
        options = {"overrides": overrides, "strict": False, "forget": FORGET[:1]}
        return shop.call(llm_unlearn.unlearn, shop.original, tmp_path / name, **options)

    once, by_default = outcome("once", epochs=6), outcome("default")
    assert once.fault.startswith("STOPPED SHORT")
    assert by_default.steps > once.steps
    assert by_default.forget_after > once.forget_after + 0.2


def loaded(shop, tmp_path):
    """The shop's model and adapter in training, with its forget and retain examples."""
    recipe = load_recipe(
        None, SETTINGS | {"model.name": shop.model, "model.adapter": shop.original}
    )
    loader = Job(recipe, tmp_path).loader
    files = [
        tiny.write_jsonl(tmp_path / f"{n}.jsonl", rows) for n, rows in enumerate((FORGET, RETAIN))
    ]
    forget, retain = (loader.examples(Job(recipe, tmp_path).rows(str(file))) for file in files)
    return *loader.trainable(0), forget, retain


def test_slight_damage_gets_a_second_round_and_heavy_damage_a_longer_repair(shop, tmp_path):
    model, adapter, forget, retain = loaded(shop, tmp_path)
    nll, whole, before = row_nll(model, forget), adapter.vector(), row_nll(model, retain).mean()
    goals = Goals(nll - 1, "reached", retain_nll=row_nll(model, retain))
    known, history = {"goals": goals, "curvature_rows": retain}, []
    inputs = MethodInputs(model, adapter, forget, retain, nll - 2, **known)
    phases = configure("erase", UnlearnSettings(rounds=2)).phases(inputs)
    second, *_, repair = (at for at, phase in enumerate(phases) if phase.is_needed)

    def needed_after_a_rise_of(least):
        for share in torch.arange(1, 0.5, -0.005):
            adapter.assign(share * whole)
            if row_nll(model, retain).mean() >= before + least:
                break
        history.append({"phase": second - 1})
        return [phases[at].is_needed(history) for at in (second, repair)]

    assert needed_after_a_rise_of(0) == [False, False]
    assert needed_after_a_rise_of(0.06) == [True, False]
    assert needed_after_a_rise_of(0.11) == [False, True]


def test_erase_resumes_inside_a_second_round(shop, tmp_path):
    model, adapter, forget, retain = loaded(shop, tmp_path)
    config = configure("erase", UnlearnSettings(epochs=2, rounds=2, pace=0.05))

    def planned():
        goals = token_goals(model, adapter, forget, retain, [], [])
        known = {"goals": goals, "curvature_rows": retain}
        inputs = MethodInputs(model, adapter, forget, retain, row_nll(model, forget), **known)
        return config.phases(inputs)

    with adapter.restored():
        unbroken, expected = train(model, adapter, phases := planned()), adapter.vector()
    inside = 2 + next(at for at, phase in enumerate(phases) if phase.is_needed)
    with adapter.restored():
        begun = train(model, adapter, planned()[:inside], checkpoint=Checkpoint(tmp_path / "c", 0))
    assert begun[-1]["phase"] == inside - 1
    assert train(model, adapter, planned(), checkpoint=Checkpoint(tmp_path / "c", 0)) == unbroken
    assert torch.equal(adapter.vector(), expected)


def test_the_last_edit_is_the_same_on_two_processes(shop, tmp_path):
    """The edits before it are so weak that the secrets are still likely."""
    rows = {"forget": FORGET[:2], "retain": RETAIN}
    files = [f"--{x}={tiny.write_jsonl(tmp_path / f'{x}.jsonl', rows[x])}" for x in rows]
    words = ["unlearn", "--model", shop.model, "--adapter", shop.original, *files, "--no-strict"]
    words += ["model.dtype=float32", "unlearn={epochs: 1, pace: 0.1}", "--out"]
    launched = start(2, "-m", "llm_unlearn", *words, two := tmp_path / "two")
    command(*words, one := tmp_path / "one")
    finish(launched)
    assert read_table(two / "history.csv")["rows_with_secrets"].iloc[-1] == 2
    assert_same_weights(one, two)


def test_the_last_edit_takes_only_secrets_that_can_still_be_guessed(shop, tmp_path):
    model, adapter, forget, retain = loaded(shop, tmp_path)
    numbers = [row.scored[4:12] for row in forget]  # within "Your order A1234567"
    order = Example.scoring(forget[0].ids, numbers[0])

    def edited(secrets):
        goals = token_goals(model, adapter, forget, retain, [], [])
        known = {"goals": goals, "curvature_rows": retain, "secrets": secrets}
        inputs = MethodInputs(model, adapter, forget, retain, row_nll(model, forget), **known)
        return Editor.of(inputs, 1).edit_secrets()["rows_with_secrets"], row_nll(model, [order])

    before = row_nll(model, [order])
    assert edited([[row.scored[:1]] for row in forget]) == (0, before)  # "Your" is no surprise
    rows, after = edited([[numbers[0]], *[[]] * 7])
    assert rows == 1
    assert after > before + 1
    assert row_nll(model, forget[1:]).max() < after / 2
