"""Metrics after each epoch, the log's words, and what the outcome reads from replies."""

import re

import pandas as pd
import pytest
import tiny
from launch import assert_same_weights
from shop import FORGET

import llm_unlearn
from llm_unlearn.recipe.settings import OutcomeSettings
from llm_unlearn.unlearning.outcome import Outcome


@pytest.mark.parametrize("lora", ["true", "false"])
def test_each_epoch_is_measured_and_kept_and_no_weight_changes(
    workers, recipe, tmp_path, lora, logged
):
    holdout = tiny.write_jsonl(tmp_path / "holdout.jsonl", tiny.records("holdout")[:2])
    plain = [f"lora.enabled={lora}", "finetune={epochs: 2, lr: 0.002}", "unlearn.lr=0.002"]
    plain += ["unlearn.epochs=3", "audit.max_new_tokens=2", f"audit.holdout={holdout}"]
    watched = [*plain, "monitor={every_epoch: true, keep_checkpoints: true}", "model.shard=true"]
    words = ["run", recipe, "--out", tmp_path / "watched", "--stages", "finetune,unlearn", *watched]
    workers[2].start(*words, "trackers=[tensorboard]")
    stages = ["finetune", "retrain", "unlearn", "measure"]
    result = llm_unlearn.run(recipe, tmp_path / "plain", stages, overrides=plain)
    workers[2].finish()

    name, logs = "unlearned/npo-seed0", tmp_path / "watched" / "logs" / "unlearn-npo-seed0"
    assert_same_weights(tmp_path / "plain" / name, tmp_path / "watched" / name, 1e-4)
    assert_same_weights(logs / "step-5", tmp_path / "watched" / name, 0)
    table = pd.read_csv(logs / "epochs.csv")
    assert table["step"].tolist() == [1, 3, 5]
    assert table.notna().all(axis=None) and "mia_gradnorm" in table
    probabilities = (-result.shifts.query("split == 'forget'")["after"]).apply("exp")
    assert table["forget_Q_A_Prob"].iloc[-1] == pytest.approx(probabilities.mean(), rel=1e-3)
    assert any(b"forget_Q_A_Prob" in path.read_bytes() for path in logs.glob("events.*"))
    assert "measuring 13 retain rows" in logged()
    assert not re.search(r"[0-9a-f]{16}", logged().replace(str(tmp_path), ""))


def test_a_second_attempt_keeps_the_first_ones_epochs(world, tmp_path):
    for epochs in (2, 1):
        settings = [*world.overrides, "monitor.keep_checkpoints=true", f"finetune.epochs={epochs}"]
        llm_unlearn.finetune(world.model, world.forget, tmp_path / "out", overrides=settings)
    kept = sorted(path.relative_to(tmp_path / "logs") for path in tmp_path.glob("logs/*/step-*"))
    names = ["finetune-out/step-0", "finetune-out.1/step-0", "finetune-out.1/step-1"]
    assert list(map(str, kept)) == names
    with pytest.raises(llm_unlearn.InputError, match="needs the rows to forget"):
        settings = ["monitor.every_epoch=true"]
        llm_unlearn.finetune(world.model, world.forget, tmp_path / "out", overrides=settings)


def test_a_model_that_stops_answering_fails_though_its_nll_barely_rose():
    def fault(before, after):
        recalls = {"recall_before": before, "recall_after": after}
        return Outcome(0.1, 3, 0.1, 0.4, 50_000, **recalls).judged(OutcomeSettings()).fault

    assert fault(0.9, 0.1).startswith("LOST ITS ANSWERS")
    assert fault(0.9, 0.6) is None
    assert fault(0.2, 0.0) is None


def test_the_outcome_counts_the_secrets_that_are_still_recited(shop, tmp_path, logged):
    settings = {"unlearn": {"epochs": 1, "lr": 1e-9}}
    options = {"method": "npo", "strict": False, "overrides": settings}
    outcome = shop.call(llm_unlearn.unlearn, shop.original, tmp_path / "out", **options)
    assert outcome.recited_secrets >= len(FORGET) - 1  # the order numbers
    assert outcome.recall_after == outcome.recall_before > 0.9
    assert "still completes" in logged()
