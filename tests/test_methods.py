"""Update rules, stop rules and protection: against dense calculations, and on a tiny model."""

import json
import shutil
from dataclasses import replace
from functools import cache, partial

import pytest
import tiny
import torch

import llm_unlearn
from llm_unlearn import InputError
from llm_unlearn.commands.arguments import read_arguments
from llm_unlearn.commands.job import open_job
from llm_unlearn.commands.methods import checked_configs, runner_for
from llm_unlearn.curvature.downdated import Downdated
from llm_unlearn.curvature.exact import Dense
from llm_unlearn.curvature.fitting import KINDS
from llm_unlearn.curvature.forget_rows import largest_stable_weight
from llm_unlearn.data.draws import partners_for
from llm_unlearn.data.encoder import Encoder
from llm_unlearn.data.sources import load_rows
from llm_unlearn.data.tables import read_table
from llm_unlearn.methods.loss_batch import TeacherTargets
from llm_unlearn.methods.refusals import REFUSALS
from llm_unlearn.model.forward import row_nll
from llm_unlearn.model.trainable import Trainable
from llm_unlearn.recipe.settings import OutcomeSettings
from llm_unlearn.scores.forecast import rehearse
from llm_unlearn.training.updates import Decrease, Natural, Newton
from llm_unlearn.unlearning.goals import ABOVE_BASE, LEAST_RISE, Goals
from llm_unlearn.unlearning.methods import METHODS
from llm_unlearn.unlearning.targets import exempting_ending, scaled_to

FORGET, RETAIN = tiny.examples(4, seed=1), tiny.examples(7, seed=2)


@pytest.fixture(scope="module")
def unlearn(world, tmp_path_factory):
    """Returns the outcome and each row's shift: 13 retain rows and then 5 forget rows."""
    root = tmp_path_factory.mktemp("methods")

    def nll(model, adapter):
        table = llm_unlearn.measure(
            model, world.everything, adapter=adapter, overrides=world.overrides
        )
        return torch.tensor(table["nll"].tolist())

    nll_before = cache(nll)

    def run(method, *overrides, model=world.model, adapter=world.adapter):
        out = root / "out"
        shutil.rmtree(out, ignore_errors=True)
        options = {
            "adapter": adapter,
            "method": method,
            "strict": False,
            "overrides": [*world.overrides, *overrides],
        }
        outcome = llm_unlearn.unlearn(model, world.forget, world.retain, out=out, **options)
        after = nll(model, out) if adapter else nll(out, None)
        return outcome, after - nll_before(model, adapter)

    run.root = root
    return run


def damage(shift):
    return shift[:13].clamp(min=0).mean()


# The learning rates at which each method forgets on the tiny model; None if it takes none.
RATES = dict.fromkeys(METHODS, 0.01) | dict.fromkeys(["gentle", "newton", "woodbury"])
RATES |= {"undial": 0.007}


@pytest.mark.parametrize("method", [name for name, own in METHODS.items() if own.loss])
def test_every_method_forgets_and_raises_the_forget_rows_nll_most(unlearn, method):
    rate = [f"unlearn.lr={RATES[method]}"] if RATES[method] else []
    outcome, shift = unlearn(method, "unlearn={alternatives: perturbed_answer, epochs: 24}", *rate)
    assert shift[13:].mean() > max(OutcomeSettings().min_forget_shift, shift[:13].mean())
    assert method == "gentle" or (outcome.stopped_by, outcome.steps) == ("epochs", 24)


def test_gentle_reaches_its_goal_and_says_so(unlearn):
    outcome, _ = unlearn("gentle", "unlearn.epochs=60")
    assert (outcome.stopped_by, outcome.judge) == ("forgetting", "the base model")
    assert outcome.forget_after == pytest.approx(outcome.goal, rel=0.15)
    assert "ended by forgetting" in str(outcome)


def test_the_goal_comes_from_the_best_judge_at_hand(world, unlearn):
    holdout = tiny.QUICKSTART / "holdout.json"
    mean = partial(llm_unlearn.measure, world.model, overrides=world.overrides)
    base, unseen = (
        mean(world.forget)["nll"].mean(),
        mean(holdout, adapter=world.adapter)["nll"].mean(),
    )

    def goal(*overrides, **arguments):
        outcome, _ = unlearn("gentle", "unlearn.epochs=1", *overrides, **arguments)
        return pytest.approx(outcome.goal, abs=1e-4)

    model, encoder = tiny.network(), Encoder(tiny.tokenizer())
    rows = encoder.encode(load_rows(str(world.forget)))
    logps = [tiny.plain_logp(model, row) for row in rows]
    unclosed = -torch.stack([logp[:-2].sum() / len(logp) for logp in logps]).mean().item()

    assert goal() == ABOVE_BASE * unclosed
    assert goal(f"unlearn.holdout={holdout}") == unseen
    assert goal(f"unlearn.holdout={holdout}", f"unlearn.reference={world.model}") == base
    assert goal("unlearn.forget_rise=1.5", adapter=None) == base + 1.5
    assert goal(adapter=None) == base + LEAST_RISE
    assert goal(f"audit.holdout={holdout}") == ABOVE_BASE * unclosed
    assert goal(f"audit.holdout={holdout}", adapter=None) == mean(holdout)["nll"].mean()


def test_on_a_merged_model_gentle_and_npo_stop_at_the_same_goal(world, unlearn):
    merged = llm_unlearn.export(world.model, unlearn.root / "merged", adapter=world.adapter)
    _, gentle = unlearn("gentle", "unlearn.forget_rise=2", model=merged, adapter=None)
    until = "unlearn={lr: 0.01, epochs: 200, until_forgotten: true, forget_rise: 2}"
    outcome, npo = unlearn("npo", until, model=merged, adapter=None)
    assert outcome.stopped_by == "forgetting"
    assert [gentle[13:].mean(), npo[13:].mean()] == pytest.approx([2, 2], abs=0.4)
    assert damage(gentle) < gentle[13:].mean() / 3


@pytest.mark.parametrize(
    ("setting", "rule", "figure", "limit"),
    [
        ("damage_budget", "damage budget", "retain_damage", 0.2),
        ("diverged_nll", "divergence", "forget_nll", 6),
    ],
)
def test_a_stop_rule_ends_the_run_as_soon_as_it_holds(unlearn, setting, rule, figure, limit):
    outcome, _ = unlearn(
        "graddiff", "unlearn={lr: 0.004, epochs: 99}", f"unlearn.{setting}={limit}"
    )
    values = read_table(unlearn.root / "out" / "history.csv")[figure]
    watched = values.rolling(3 if setting == "damage_budget" else 1, min_periods=1).mean()
    assert outcome.stopped_by == rule
    assert watched.iloc[-1] >= limit >= watched.iloc[:-1].max()  # forget figures are rounded


def test_protected_rows_take_half_of_the_places_and_less_damage(world, unlearn):
    drawn = partners_for([[0] * 4] * 3, rows=50, seed=0, favoured=[7, 9])
    assert all(sorted(batch[::2]) == [7, 9] for batch in drawn)

    settings = "unlearn={lr: 0.002, epochs: 20}"
    _, plain = unlearn("simnpo", settings)
    worst = plain[:13].argmax().item()
    _, kept = unlearn("simnpo", settings, f"protect.ids=[{worst}]")
    assert kept[worst] < plain[worst] / 2

    ranking = unlearn.root / "ranking.csv"
    options = {
        "adapter": world.adapter,
        "method": "simnpo",
        "overrides": [*world.overrides, settings],
    }
    top = llm_unlearn.rank(world.model, world.forget, world.retain, ranking, **options)["id"][:2]
    for source in ([], [f"protect.ranking={ranking}"]):
        unlearn("simnpo", settings, "protect.rows=2", *source)
        inputs = json.loads((unlearn.root / "out" / "manifest.json").read_text())["inputs"]
        assert inputs["protected"] == list(map(int, top))


@pytest.mark.parametrize(
    ("method", "override", "message"),
    [
        ("npo", "protect.ids=[99]", "'99', are not retain rows"),
        ("npo", "unlearn.steps=natural", "destroys the model"),
        ("undial", "protect.ids=[1]", "cannot protect any"),
        ("undial", "unlearn.damage_budget=0.1", "sees no retain rows"),
        ("altpo", "seed=0", "lacks text in the column alternative_answer"),
    ],
)
def test_settings_that_cannot_work_are_refused(unlearn, method, override, message):
    with pytest.raises(InputError, match=message):
        unlearn(method, override)


def with_gradient(gradient):
    """Weights of zero, with this gradient."""
    weights = Trainable(torch.nn.ParameterList([torch.zeros(len(gradient))]))
    weights.parameters["0"].grad = gradient
    return weights


def test_a_natural_step_solves_one_row_exactly_at_the_least_curvature():
    curvature, row = torch.tensor([1.0, 4.0]), torch.tensor([1.0, 2.0])
    weights = with_gradient(-3 * row)  # the loss is (row · weights − 3)² / 2
    Natural(lambda g: g / curvature, {"row": Decrease(2)}).step(weights, ["row"], lambda _: 4.5, 1)
    assert weights.vector().tolist() == [1.5, 0.75]


def dense_setting():
    model, adapter = tiny.adapted(dtype=torch.float64, num_hidden_layers=1)
    gradients = torch.stack([tiny.plain_gradient(model.network, row) for row in FORGET + RETAIN])
    tokens = torch.tensor([len(row.labels) for row in FORGET + RETAIN]).double()
    return model, adapter, gradients, tokens


def test_the_newton_step_and_its_woodbury_form_equal_the_dense_solution():
    model, adapter, gradients, tokens = dense_setting()
    roots = gradients * tokens.sqrt()[:, None]
    retain = roots[4:].T @ roots[4:] / 11 + torch.eye(roots.shape[1]) * 1e3
    whole = Dense(retain + roots[:4].T @ roots[:4] / 11)
    expected = torch.linalg.solve(retain, tokens[:4] @ gradients[:4] / tokens[:4].sum() * 4 / 11)
    for method, curvature in (("newton", Dense(retain * 11 / 7)), ("woodbury", whole)):
        settings = {"inputs": {"curvature": curvature}, "damping": 1e-12, "epochs": 1, "pace": 1}
        phase = tiny.training(method, (model, adapter), FORGET, RETAIN, **settings)
        moved = rehearse(model, adapter, [phase], "")
        torch.testing.assert_close(moved, expected, rtol=1e-4, atol=1e-9)


def test_leverages_that_only_an_approximation_can_give_are_capped():
    downdated = Downdated.of(Dense(torch.eye(1)), torch.tensor([[5.0]]), 0)
    assert downdated.middle.item() == pytest.approx(10)


def test_the_stable_weight_is_where_the_dense_curvature_stops_being_positive():
    model, adapter, gradients, tokens = dense_setting()
    retain = gradients[4:].T @ gradients[4:] + torch.eye(gradients.shape[1])
    forget = gradients[:4].T * tokens[:4] @ gradients[:4] / 4
    weight = largest_stable_weight(model, adapter, Dense(retain), 0, FORGET)
    assert torch.linalg.eigvalsh(retain - weight * forget)[0].item() == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize("kind", ["kfac", "lowrank"])
def test_projection_removes_the_eigenvectors_that_the_filter_halves(kind):
    model, adapter = tiny.adapted(dtype=torch.float64, num_hidden_layers=1)
    curvature = KINDS[kind].bind(model, adapter, KINDS[kind].fit(model, adapter, RETAIN, 64))
    identity = torch.eye(adapter.size).double()
    passing, basis = torch.linalg.eigh(curvature.filter(identity, 1))
    stiff = basis[:, passing < 0.5]
    assert 0 < stiff.shape[1] < len(identity)
    torch.testing.assert_close(curvature.project(identity, 1), identity - stiff @ stiff.T)


@pytest.mark.parametrize(("steps", "shape"), [("filtered", "filter"), ("projected", "project")])
def test_a_shaped_step_is_the_plain_one_through_the_curvature(steps, shape):
    model, adapter = tiny.adapted(dtype=torch.float64)
    curvature = KINDS["kfac"].bind(model, adapter, KINDS["kfac"].fit(model, adapter, RETAIN, 64))

    def step(**settings):
        settings |= {"inputs": {"curvature": curvature}, "epochs": 1, "damping": 2}
        phase = tiny.training("wga", (model, adapter), FORGET, RETAIN, **settings)
        return rehearse(model, adapter, [phase], "")[None]

    torch.testing.assert_close(step(steps=steps), getattr(curvature, shape)(step(), 2))


def test_a_newton_step_stays_in_its_trust_region():
    weights = with_gradient(torch.tensor([-2.0]))
    Newton(lambda g: 1e6 * g).step(weights, ["forget"], lambda _: -5.0, 1)
    assert 2 * weights.vector().item() == pytest.approx(0.3)


def test_losses_see_the_starting_model_and_other_answers_as_plain_transformers_does():
    model, adapter = tiny.adapted(dtype=torch.float64, num_hidden_layers=3)
    others = [tiny.Example((*row.prompt, 5, 6, 7), row.start) for row in FORGET]

    def plain(row):
        output = model.network(input_ids=torch.tensor([row.ids]), output_hidden_states=True)
        return [x[0, row.start - 1 : -1] for x in (output.logits, output.hidden_states[2])]

    @torch.no_grad()
    def figures():
        sums = [[-tiny.plain_logp(model.network, r).sum() for r in rs] for rs in (FORGET, others)]
        return torch.tensor(sums), *zip(*map(plain, RETAIN[:4]), strict=True)

    start, nll = replace(model, weights=adapter.snapshot()), row_nll(model, FORGET)
    sums0, logits0, hidden0 = figures()
    adapter.add(0.02 * torch.randn_like(adapter.vector()))
    sums, logits, hidden = figures()

    def losses(retain_loss):
        inputs = {"alternatives": [[row] for row in others], "forget_nll": nll}
        phase = tiny.training(
            "altpo", (model, adapter), FORGET, RETAIN[:4], inputs, retain_loss=retain_loss
        )
        return tiny.first_step(model, adapter, phase.terms, start, layer=1)

    margin = (sums - sums0)[0] - (sums - sums0)[1]
    p, q = (torch.cat(each).softmax(-1) for each in (logits0, logits))
    drift = torch.stack([(h - h0).square().mean() for h, h0 in zip(hidden, hidden0, strict=True)])
    close = partial(pytest.approx, rel=1e-4)
    assert losses("kl")["forget_loss"] == close(-20 * (0.1 * margin).sigmoid().log().mean().item())
    assert losses("kl")["retain_loss"] == close((p * (p / q).log()).sum(-1).mean().item())
    assert losses("drift")["retain_loss"] == close(drift.mean().item())


def test_pdus_retain_weight_follows_the_retain_loss_after_half_of_the_epochs():
    settings = {"epochs": 4, "retain_weight": 1, "dual_rate": 5, "dual_target": 0.3}
    weight = tiny.training("pdu", tiny.adapted(), FORGET, RETAIN, **settings).term("retain").weight
    history = [{"retain_loss": loss} for loss in (9, 9, 0.5, 0, 0, 0.4)]
    assert [weight(history[:n]) for n in range(7)] == pytest.approx([1, 1, 1, 2, 0.5, 0, 0.5])


def test_a_row_at_its_goal_gives_no_gradient():
    model, adapter = tiny.adapted()
    nll = row_nll(model, FORGET)
    inputs = {"goals": Goals(nll + torch.tensor([1, -1, -1, -1]), "the test")}
    phase = tiny.training("gradascent", (model, adapter), FORGET, RETAIN, inputs)
    tiny.first_step(model, adapter, phase.terms)
    share = len(FORGET[0].labels) / sum(len(row.labels) for row in FORGET)
    torch.testing.assert_close(
        adapter.gradient(), -share * tiny.plain_gradient(model.network, FORGET[0])
    )


def test_the_floors_of_a_short_answer_add_up_to_its_goal_without_its_close():
    row = tiny.Example((1, 20, 21, 0), start=1)
    teacher = [
        TeacherTargets(torch.tensor([-2.0, -3.0, -4.0]), torch.zeros(3, 1), torch.ones(3, 1))
    ]
    (found,) = scaled_to(exempting_ending(teacher, [row], ending=(21, 0)), torch.tensor([3.0]))
    assert found.floor.tolist() == [-9, 0, 0]


def test_gentles_forecast_is_the_shift_of_a_run_with_the_same_seed(world, unlearn):
    options = {"adapter": world.adapter, "overrides": world.overrides, "method": "gentle"}
    ranking = llm_unlearn.rank(world.model, world.forget, world.retain, **options)
    risk = ranking.query("split == 'retain'").astype({"id": int}).sort_values("id")["risk"]
    assert risk.tolist() == pytest.approx(unlearn("gentle")[1][:13].tolist(), abs=1e-3)


def test_the_stable_weight_comes_on_request_and_ignores_leverages_damping(unlearn):
    def weight(*overrides):
        return unlearn("graddiff", "unlearn.epochs=1", *overrides)[0].largest_stable_weight

    asked = "unlearn.stability=true"
    assert weight(asked, "curvature.damping=10", "unlearn.lr=1e-3") == weight(asked) > 0
    assert weight() is None


def test_dpo_gives_a_small_request_more_epochs_unless_they_are_stated(unlearn):
    assert unlearn("dpo")[0].steps == 24
    assert unlearn("dpo", "unlearn.epochs=6")[0].steps == 6


def test_dpo_forgets_a_chats_earlier_answers_too(world, tmp_path):
    first, second = tiny.records("forget_perturbed")[:2]
    turns = [
        {"role": role, "content": row[part]}
        for row in (first, second)
        for role, part in (("user", "question"), ("assistant", "answer"))
    ]
    chat = tiny.write_jsonl(tmp_path / "chat.jsonl", [{"messages": turns}])
    rows = {"forget": chat, "retain": world.retain}
    with open_job(read_arguments(None, world.overrides, model=world.model, **rows), None) as job:
        (config,) = checked_configs(job, ["dpo"])
        with runner_for(job, job.loader).inputs(config, 0, "unlearn") as inputs:
            preferred = job.loader.encoder.tokenizer.decode(inputs.alternatives[0][0].labels[:-1])
    assert preferred.strip() == REFUSALS[0]
