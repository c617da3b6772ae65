"""The forecast's parts by hand, and the whole against real unlearning."""

import math
import shutil

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from scipy.stats import spearmanr

import llm_unlearn
from llm_unlearn import InputError
from llm_unlearn.curvature.fitting import KINDS
from llm_unlearn.data.tables import read_table
from llm_unlearn.data.tokens import Example, common_ending
from llm_unlearn.model.forward import TokenScores
from llm_unlearn.model.layers import Shape
from llm_unlearn.scores import forecast
from llm_unlearn.scores.blame import responsibility

FORGET, RETAIN = tiny.examples(5, seed=1), tiny.examples(7, seed=2)
FORGETS = ["unlearn.method=npo", "unlearn.lr=0.004", "unlearn.epochs=2", "unlearn.batch_size=3"]
LENIENT = "outcome.strict=false"


def training(epochs=4):
    settings = {"epochs": epochs, "lr": 0.01, "batch_size": 2}
    return [tiny.training("npo", tiny.adapted(), FORGET, RETAIN * 3, **settings)]


def scores(*rows):
    logp = torch.tensor([p for row in rows for p in row], dtype=torch.float64).log()
    return TokenScores(logp, torch.tensor([len(row) for row in rows]))


def rank(world, *overrides, **arguments):
    arguments = {
        "model": world.model,
        "adapter": world.adapter,
        "forget": world.forget,
        **arguments,
    }
    settings = [*world.overrides, *FORGETS, *overrides]
    return llm_unlearn.rank(retain=world.retain, overrides=settings, **arguments)


def test_the_rehearsal_takes_half_the_steps_at_twice_the_rate_but_sees_every_row():
    short = forecast.shortcut(training())
    assert [term.name for term in short.terms] == ["forget"]
    assert (short.rates, short.update.momentum) == ([0.02] * 6, pytest.approx(0.81))
    assert forecast.shortcut(training(epochs=1)).rates == [0.01] * 3


def test_a_run_that_draws_every_retain_row_is_rehearsed_whole():
    assert forecast.shortcut(training(epochs=5)) is None


def test_read_out_by_hand():
    """The odds of the retain tokens fall from 9 to 1/9: all of that, half and none survive."""
    before, after = scores([0.8], [0.9, 0.9, 0.9]), scores([0.2], [0.1, 0.1, 0.1])
    risk = forecast.read_out(before, after, torch.tensor([1, 0.5, 0]))
    assert risk.tolist() == pytest.approx([math.log(4), (math.log(9) + math.log(1.8) + 0) / 3])


@pytest.mark.parametrize(
    ("method", "expected"),
    [("graddiff", 3), ("npo", 3 * 4), ("simnpo", 3 * 2 / (1 + math.exp(-2.5 * 1.5)))],
)
def test_dominance_is_the_forget_losss_first_slope(method, expected):
    certain, rows = scores(*[[1.0] * 4] * 5), [Example((1, 5, 6, 7, 8), 1)] * 5
    inputs = {"forget_nll": torch.zeros(5)}
    term = tiny.training(method, tiny.adapted(), rows, RETAIN, inputs, forget_weight=3).term(
        "forget"
    )
    assert forecast.dominance(term, rows, certain) == pytest.approx(expected)


def test_only_the_ending_that_most_answers_share_counts_as_repaired():
    bare = [Example((1, answer, 0), 1) for answer in (5, 5, 6)]  # yes, yes, no
    assert forecast.survival(bare, common_ending(bare), 1).tolist() == [1, 0] * 3
    prose = [Example((1, *words, 7, 0), 1) for words in ((5, 6), (6, 5), (9, 8))]
    assert forecast.survival(prose, common_ending(prose), 4).tolist() == [1, 1, 0.75, 0] * 3
    signed = [Example((1, *row.ids[1:3], n, 20, 21, 0), 1) for n, row in enumerate(prose, 30)]
    assert common_ending(signed) == (20, 21, 0)


def test_the_pilot_is_the_real_method_cut_short(world, tmp_path):
    table = rank(world, "rank.scores=[pilot]", "unlearn.batch_size=5")
    table = table.query("split == 'forget'").sort_values("id")
    settings = [*world.overrides, *FORGETS, "unlearn={epochs: 1, batch_size: 5}", LENIENT]
    rows = world.model, world.forget
    llm_unlearn.unlearn(
        *rows, world.retain, out=tmp_path / "a", adapter=world.adapter, overrides=settings
    )
    before, after = (
        llm_unlearn.measure(*rows, adapter=adapter, overrides=settings)["nll"]
        for adapter in (world.adapter, tmp_path / "a")
    )
    assert table["risk"].tolist() == pytest.approx((after - before).tolist(), abs=1e-4)


def test_no_scores_are_written_if_a_weight_is_not_finite(world, tmp_path):
    adapter = shutil.copytree(world.adapter, tmp_path / "adapter")
    weights = load_file(adapter / "adapter_model.safetensors")
    save_file({k: v * torch.nan for k, v in weights.items()}, adapter / "adapter_model.safetensors")
    with pytest.raises(InputError, match=r"q_proj.* are not finite"):
        rank(world, adapter=adapter, out=tmp_path / "ranking.csv")
    assert not [*tmp_path.glob("*.csv"), *tmp_path.glob("store/**/*.csv")]


def test_blame_equals_a_finite_difference():
    model, adapter = tiny.adapted(dtype=torch.float64)
    curvature = KINDS["kfac"].bind(model, adapter, KINDS["kfac"].fit(model, adapter, RETAIN, 64))
    moved = 0.01 * torch.randn_like(adapter.vector())
    found = responsibility(model, adapter, curvature, moved, RETAIN[:2], FORGET)

    adapter.add(moved)
    step = curvature.filter(tiny.plain_gradient(model.network, FORGET[3])[None], 5)[0]
    answer = Example(RETAIN[1].ids[:-1], RETAIN[1].start)

    def nll(size):
        with adapter.displaced(size * step):
            return -tiny.plain_logp(model.network, answer).mean().item()

    assert found[1, 3].item() == pytest.approx((nll(1e-4) - nll(-1e-4)) / 2e-4, rel=0.02)


@pytest.mark.parametrize("trained", [True, False], ids=["trained adapter", "plain checkpoint"])
@pytest.mark.parametrize("kind", KINDS)
def test_risk_foretells_a_real_unlearning(world, tmp_path, kind, trained):
    model, adapter, settings = world.model, world.adapter, [*world.overrides, *FORGETS, LENIENT]
    if not trained:
        model, adapter = llm_unlearn.export(model, tmp_path / "merged", adapter=adapter), None
    table = rank(world, f"curvature.kind={kind}", model=model, adapter=adapter)
    table, out = table.set_index(["split", "id"]), tmp_path / "out"
    llm_unlearn.unlearn(
        model, world.forget, world.retain, out=out, adapter=adapter, overrides=settings
    )
    before, after = (
        llm_unlearn.measure(base, world.everything, adapter=on_top, overrides=settings)["nll"]
        for base, on_top in ((model, adapter), (model, out) if trained else (out, None))
    )
    keys = [("retain", str(n)) for n in range(13)] + [("forget", str(n)) for n in range(5)]
    risk, shift = table["risk"][keys].to_numpy(), (after - before).to_numpy()
    assert spearmanr(risk[:13], shift[:13]).statistic > 0.5  # among the retain rows alone
    assert risk[13:].mean() == pytest.approx(shift[13:].mean(), rel=0.6)


def test_risk_follows_the_method_and_its_settings(world):
    def forget_risk(*overrides, **arguments):
        table = rank(world, "rank.explain=0", *overrides, **arguments)
        return table.query("split == 'forget'")["risk"].mean()

    usual = forget_risk()
    assert forget_risk("unlearn.lr=0.0002") < usual / 3
    assert forget_risk("unlearn.forget_weight=0") == pytest.approx(0, abs=1e-5)
    assert forget_risk(method="simnpo") != pytest.approx(usual)


def test_the_ranking_names_forget_rows_by_id_and_leaves_the_model_alone(world, tmp_path):
    files = {path: path.read_bytes() for path in world.adapter.iterdir()}
    rank(world, "rank.explain=4", "rank.blame=2", out=tmp_path / "ranking.csv")
    table = read_table(tmp_path / "ranking.csv")
    assert list(table) == ["id", "split", "rank", "risk", "loss", "blame", "question", "answer"]
    retain, forget = table[:13], table[13:]
    assert retain["rank"].tolist() == list(range(1, 14))
    assert retain["risk"].is_monotonic_decreasing
    assert retain["blame"].str.fullmatch("[0-4]; [0-4]").tolist() == [True] * 4 + [False] * 9
    assert retain["answer"].str.len().min() > 0
    assert set(forget["question"]) | set(forget["answer"]) == {""}
    assert files == {path: path.read_bytes() for path in world.adapter.iterdir()}
    shown = rank(world, "data.show_forget_text=true", out=tmp_path / "ranking.csv")
    assert tiny.records("forget_perturbed")[0]["answer"] in set(shown["answer"])


def test_curvature_is_stored_once_for_all_methods_and_requests(world, tmp_path):
    other = tiny.write_jsonl(tmp_path / "other.jsonl", tiny.records("forget_perturbed")[8:12])
    store = f"curvature.dir={tmp_path / 'store'}"
    rank(world, store)
    (factors,) = (tmp_path / "store").glob("curvature-*/factors-0.safetensors")
    written = factors.stat().st_mtime_ns
    reused = rank(world, store, method="graddiff", forget=other)
    assert list((tmp_path / "store").glob("curvature-*")) == [factors.parent]
    assert factors.stat().st_mtime_ns == written
    assert reused.equals(rank(world, method="graddiff", forget=other))
    rank(world, store, adapter=None)
    assert len(list((tmp_path / "store").glob("curvature-*"))) == 2


def test_kfac_of_an_8b_llama_takes_under_five_gigabytes():
    sizes = [(4096, 4096), (4096, 1024), (4096, 1024), (4096, 4096), *[(4096, 14336)] * 3]
    shapes = [Shape(inputs, outputs, 0) for inputs, outputs in sizes] * 32
    assert 4e9 < 4 * KINDS["kfac"].numbers(shapes, KINDS["kfac"].rank) < 5e9


def test_a_curvature_that_cannot_fit_is_refused_before_any_weight_is_read(world, tmp_path):
    model = tiny.save(tmp_path / "giant")
    config = tiny.AutoConfig.from_pretrained(model)
    config.update({"hidden_size": 2**17, "intermediate_size": 64})  # the weights no longer match
    config.save_pretrained(model)
    with pytest.raises(InputError, match=r"needs \d{4}\.\d GB .* Lower curvature\.rank"):
        llm_unlearn.rank(model, world.forget, world.retain, overrides=["curvature.rank=200000"])
