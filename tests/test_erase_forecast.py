"""The forecast for `erase`: its parts by hand, and the whole against real runs."""

import json
import math

import pandas as pd
import pytest
import tiny
import torch
from scipy.stats import spearmanr
from shop import FORGET, RETAIN, SETTINGS, customer, ticket

import llm_unlearn
from llm_unlearn import display
from llm_unlearn.data.tables import write_table
from llm_unlearn.data.tokens import Example
from llm_unlearn.metrics.at_risk import AT_RISK
from llm_unlearn.model.forward import row_nll
from llm_unlearn.scores.blame import edit_responsibility
from llm_unlearn.scores.erase_forecast import GAIN, SURVIVAL, after_repair
from llm_unlearn.unlearning.editor import Editor
from llm_unlearn.unlearning.inputs import MethodInputs
from llm_unlearn.unlearning.token_goals import token_goals


def test_the_repair_by_hand():
    """A token's odds fall from 9 to 1/9 under the edits."""
    start, edited = torch.tensor([0.9]).log(), torch.tensor([0.1]).log()

    def repaired(draws):
        return math.log1p(1 / (9 / 81**SURVIVAL * math.exp(GAIN * draws)))

    found = [after_repair(start, edited, draws).item() for draws in (1, 3)]
    assert found == pytest.approx([repaired(1), repaired(3)], rel=1e-5)


def test_blame_equals_a_finite_difference():
    forget, retain = tiny.examples(3, seed=1), tiny.examples(7, seed=2)
    model, adapter = tiny.adapted(dtype=torch.float64)
    goals = token_goals(model, adapter, forget, retain, [], [])
    rows = {"goals": goals, "curvature_rows": retain}
    editor = Editor.of(
        MethodInputs(model, adapter, forget, retain, row_nll(model, forget), **rows), 1
    )
    moved, step = editor.displacement([[0, 1, 2]]), editor.displacement([[2]])
    found = edit_responsibility(editor, moved, retain[:2], len(forget))
    answer = Example(retain[1].ids[:-1], retain[1].start)

    def nll(size):
        with adapter.displaced(moved + size * step):
            return -tiny.plain_logp(model.network, answer).mean().item()

    assert step.any()
    assert found[1, 2].item() == pytest.approx((nll(0.01) - nll(-0.01)) / 0.02, rel=0.02)


def test_risk_foretells_another_seed_and_needs_no_curvature(shop, tmp_path):
    ranking = shop.call(
        llm_unlearn.rank, shop.original, None, {"curvature.dir": tmp_path / "store"}
    ).set_index("id")
    outcome = shop.call(llm_unlearn.unlearn, shop.original, tmp_path / "out", {"seed": 1})
    before, after = (
        llm_unlearn.measure(shop.model, FORGET + RETAIN, adapter=x, overrides=SETTINGS)["nll"]
        for x in (shop.original, tmp_path / "out")
    )
    risk, shift = ranking["risk"][[row["id"] for row in FORGET + RETAIN]], after - before
    asked = len(FORGET)
    assert risk[:asked].mean() == pytest.approx(outcome.goal - outcome.forget_before, abs=0.01)
    assert risk[asked:].mean() == pytest.approx(shift[asked:].mean(), abs=AT_RISK)
    assert spearmanr(risk[asked:], shift[asked:]).statistic > 0.5
    assert not list((tmp_path / "store").glob("curvature-*"))


def test_only_rows_that_are_at_risk_are_shown():
    def summary(*risks, **columns):
        table = {"id": ["a", "b"], "split": "retain", "risk": risks, "blame": "", **columns}
        ranking = pd.DataFrame(table)
        return f"{display.at_risk(ranking)}\n{display.next_after_rank(ranking, 'r.csv')}"

    assert "No retain row is at risk" in summary(0.09, -0.2)
    assert "protect" not in summary(0.09, -0.2)
    assert "1 of 2" in summary(0.11, -0.2)
    assert "-0.2" not in summary(0.11, -0.2)
    assert "protect.ranking=r.csv" in summary(0.11, -0.2)
    assert "-0.2" in summary(0.09, -0.2, forecast=0)  # `risk` is another score, and not in nats


@pytest.mark.parametrize(
    ("risks", "rows", "expected"),
    [([0.09, -0.2, 0], 0, []), ([0.11, 0.09, 0.3], 0, [2, 0, 1]), ([0.01, -0.2, 0.09], 2, [2, 0])],
)
def test_a_ranking_protects_rows_if_any_is_at_risk_or_a_number_is_set(
    shop, tmp_path, risks, rows, expected
):
    table = {"id": [row["id"] for row in RETAIN[:3]], "split": "retain", "risk": risks, "blame": ""}
    write_table(pd.DataFrame(table), ranking := tmp_path / "ranking.csv")
    settings = {"protect": {"ranking": str(ranking), "rows": rows}, "unlearn.epochs": 1}
    shop.call(llm_unlearn.unlearn, shop.original, out := tmp_path / "out", settings, strict=False)
    assert json.loads((out / "manifest.json").read_text())["inputs"]["protected"] == expected


def test_the_report_says_for_each_method_how_many_rows_are_at_risk(tmp_path):
    table = {"method": ["erase", "npo"], "risk": [0.09, 0.11], "id": "a", "split": "retain"}
    write_table(pd.DataFrame(table | {"rank": 1, "blame": ""}), tmp_path / "ranking.csv")
    page = llm_unlearn.report(tmp_path).read_text()
    assert "No retain row is at risk under erase" in page
    assert "under npo: 1 of 1" in page


def test_a_row_that_holds_a_forgotten_secret_is_at_risk_and_gets_its_blame(shop):
    retain = [*RETAIN, ticket(50, order=customer(100)["order"])]
    adapter = shop.trained("holder", retain + FORGET)
    ranking = shop.call(llm_unlearn.rank, adapter, None, retain=retain)
    assert ranking["id"][0] == "t50"
    assert ranking["risk"][0] > AT_RISK > ranking["risk"][1]
    assert ranking["blame"][0].startswith("t100; ")
    assert set(ranking["blame"][1:]) == {""}


def test_a_repair_that_leaves_rows_out_is_rehearsed_whole(shop, tmp_path):
    settings = {"unlearn": {"epochs": 1, "repair_passes": 0.5}, "rank.explain": 0}
    ranking = shop.call(llm_unlearn.rank, shop.original, None, settings)
    outcome = shop.call(
        llm_unlearn.unlearn, shop.original, tmp_path / "out", settings, strict=False
    )
    risk = ranking.query("split == 'forget'")["risk"].mean()
    assert risk == pytest.approx(outcome.forget_after - outcome.forget_before, abs=1e-3)
