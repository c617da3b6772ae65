"""All weights in training, and sharding: against plain torch, and against one process."""

import json

import pandas as pd
import pytest
from launch import assert_same_weights, finish, start

import llm_unlearn
from llm_unlearn.data.tables import read_table

ALL = "lora.enabled=false"
RUN = [
    "rank.scores=[forecast,loss]",
    "unlearn={batch_size: 4, epochs: 2, lr: 0.001}",
    "finetune={epochs: 2, lr: 0.001, warmup_epochs: 1, weight_decay: 0.1}",
    "unlearn.per_method.erase={epochs: 1, pace: 0.2}",
    "audit={enabled: true, methods: [erase], max_new_tokens: 6, relearning_epochs: 1}",
]
OF_LORA = ["methods=[erase,dpo,gentle]", "rank.scores=[forecast,leverage]", "curvature.rank=24"]
OF_LORA += ["unlearn.per_method.gentle={pace: 0.2, damping: 1}"]
OF_ALL = [ALL, "methods=[erase,npo,graddiff_kl]", "rank.explain=0"]


@pytest.mark.parametrize(
    ("processes", "settings", "unseen"),
    [
        (2, OF_LORA, "model.batch_tokens=100"),
        (3, [*OF_LORA, "methods=[erase]"], "model.gradient_checkpointing=true"),
        (2, [*OF_ALL, "methods=[erase]"], "model.gradient_checkpointing=true"),
        (3, OF_ALL, "model.batch_tokens=100"),
    ],
    ids=["lora-2", "lora-3", "all-2", "all-3"],
)
def test_a_sharded_run_equals_one_process(recipe, tmp_path, processes, settings, unseen):
    one, many = tmp_path / "one", tmp_path / "many"
    arguments = ["run", recipe, "--out", many, *RUN, *settings, unseen, "model.shard=true"]
    launched = start(processes, "-m", "llm_unlearn", *arguments)
    llm_unlearn.run(recipe, one, overrides=[*RUN, *settings])
    finish(launched)

    for folder in [one / "original", *one.glob("retrained/seed*"), *one.glob("unlearned/[!.]*")]:
        assert_same_weights(folder, many / folder.relative_to(one), 1e-4)
    for name in ("scores.csv", "shifts.csv"):
        tables = (read_table(out / name) for out in (one, many))
        pd.testing.assert_frame_equal(*tables, rtol=1e-2, atol=1e-4)
    audits = [json.loads((out / "audits.json").read_text())["erase, seed 0"] for out in (one, many)]
    metrics = (pd.Series(audit["metrics"], dtype=float) for audit in audits)
    pd.testing.assert_series_equal(*metrics, rtol=1e-3, atol=1e-4)
    assert audits[1]["figures"]["model"] == pytest.approx(audits[0]["figures"]["model"], rel=1e-2)
