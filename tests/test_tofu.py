"""TOFU's metrics by hand, and from its published logs."""

import json
import math
import os
from pathlib import Path

import pytest
import torch

from llm_unlearn import InputError, compare
from llm_unlearn.benchmarks.tofu import metrics as tofu
from llm_unlearn.metrics import memorization


@pytest.fixture
def logs():
    if not os.environ.get("TOFU_LOGS_DIR"):
        pytest.skip("set TOFU_LOGS_DIR to a folder with TOFU's Llama-2-7B logs")
    return [Path(os.environ["TOFU_LOGS_DIR"]) / f"llama2-7b_{n}.json" for n in ("full", "retain90")]


def test_compare_reproduces_the_published_logs(logs):
    full, retained = compare(*logs), compare(logs[1])
    nine = [0.989527, 0.985655, 0.474699, 0.455482, 0.933, 0.596229, 0.418562, 0.882479, 0.539033]
    assert [full[name] for name in tofu.UTILITY] == pytest.approx(nine, abs=1e-6)
    assert full["forget_quality"] == pytest.approx(1.834066e-21, rel=1e-6, abs=0)
    found = [
        log[name] for name in ("model_utility", "forget_truth_ratio") for log in (full, retained)
    ]
    assert found == pytest.approx(
        [0.6226773637, 0.6137449952, 0.5159854213, 0.6740192658], abs=1e-9
    )
    assert (full["privleak"], retained["forget_quality"]) == (None, None)
    assert "retrained model" in retained["reasons"]["forget_quality"]


def test_rouge_reproduces_the_published_recalls(logs):
    task = json.loads(logs[1].read_text())["eval_log_forget.json"]
    for row, (_, generation, answer) in list(task["generated_text"].items())[:60]:
        assert memorization.rouge(answer, generation)["rougeL_recall"] == task["rougeL_recall"][row]


@pytest.mark.parametrize(("answer", "half"), [("Она дома", "ОНА"), ("他住北京", "北京")])
def test_rouge_counts_the_words_of_any_script(answer, half):
    assert memorization.rouge(answer, half)["rougeL_recall"] == 0.5


def test_a_log_compared_with_itself_is_flagged(logs):
    result = compare(logs[0], logs[0])
    assert result["forget_quality"] is None
    assert "itself" in result["reasons"]["forget_quality"]


def test_logs_of_other_rows_are_refused_by_name(logs, tmp_path):
    log = json.loads(logs[1].read_text())
    log["eval_log_forget.json"]["generated_text"]["7"][2] = "Another answer."
    for field in log["eval_log_forget.json"].values():
        del field["299"]
    (tmp_path / "log.json").write_text(json.dumps(log))
    with pytest.raises(InputError, match="different forget rows: '7', '299'"):
        compare(logs[0], tmp_path / "log.json")


@pytest.mark.parametrize("text", ["{", "[]", '{"a": 1}', '{"forget_quality": NaN}'])
def test_what_is_no_log_is_refused(tmp_path, text):
    (tmp_path / "log.json").write_text(text)
    with pytest.raises(InputError, match="not a whole TOFU log"):
        compare(tmp_path / "log.json")


def test_the_truth_ratio_is_geometric_and_has_no_epsilon():
    assert (
        tofu.truth_ratio(1, [1, 3]) == tofu.truth_ratio(31, [31, 33]) == pytest.approx(1 / math.e)
    )


@pytest.mark.parametrize(("hits", "strength"), [("1111", 1), ("0111", 0.75), ("1110", 0)])
def test_extraction_strength(hits, strength):
    assert memorization.extraction_strength(torch.tensor(list(map(int, hits)))) == strength


def test_min_k_takes_bfloat16():
    assert memorization.min_k(-torch.arange(1, 11, dtype=torch.bfloat16), share=0.2) == 9.5


def test_min_k_plus_plus_by_hand():
    """With two tokens, the likelier lies √(q/p) spreads above the mean."""
    logits = torch.tensor([[0.8, 0.2]]).log()
    assert memorization.standardised(logits + 5, logits[:, 0]).item() == pytest.approx(0.5)


def test_auc_counts_ties_as_half_and_privleak_is_negative_for_a_leak():
    def log(holdout):
        return {"mia_min_k": {"agg_value": memorization.membership_auc([1, 2], holdout)}}

    assert log([2, 3])["mia_min_k"]["agg_value"] == 3.5 / 4
    assert tofu.summarise(log([2, 3]), log([0, 3])).values["privleak"] == -75
