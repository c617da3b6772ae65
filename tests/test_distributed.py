"""The number of processes changes only the speed, in real processes over gloo."""

import json

import pandas as pd
import pytest
import tiny
from launch import assert_same_weights, finish, start

import llm_unlearn
from llm_unlearn.data.draws import epochs_of, partners_for
from llm_unlearn.data.tables import read_table

# The last unlearning batch has 1 + 1 rows, so with three processes one gets none.
SETTINGS = [
    "methods=[erase,gentle,npo]",
    "rank.scores=[forecast,pilot,leverage,grad_norm,loss]",
    "unlearn={batch_size: 4, lr: 0.002}",
    "finetune.lr=0.002",
    "curvature.rank=24",
    "unlearn.per_method.gentle={epochs: 2, pace: 0.2, damping: 1}",
    "unlearn.per_method.erase={epochs: 1, pace: 0.2}",
    "audit={enabled: true, methods: [npo], max_new_tokens: 4, relearning_epochs: 1}",
]


def same_table(first, second):
    pd.testing.assert_frame_equal(read_table(first), read_table(second), rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize(
    ("processes", "settings", "unseen"),
    [
        (2, ["curvature={kind: lowrank, rank: 6}"], ["model.gradient_checkpointing=true"]),
        (3, ["curvature.rows=2"], ["model.batch_tokens=100"]),
    ],
)
def test_a_run_gives_the_same_weights_and_tables(recipe, tmp_path, processes, settings, unseen):
    one, many = tmp_path / "one", tmp_path / "many"
    arguments = ["run", recipe, "--out", many, *SETTINGS, *settings, *unseen]
    launched = start(processes, "-m", "llm_unlearn", *arguments)
    llm_unlearn.run(recipe, one, overrides=[*SETTINGS, *settings])
    assert finish(launched).count("Run folder:") == 1

    unlearned = [f"unlearned/{method}-seed0" for method in ("erase", "gentle", "npo")]
    for name in ("original", "retrained/seed0", *unlearned):
        assert_same_weights(one / name, many / name)
        same_table(one / name / "history.csv", many / name / "history.csv")
    for name in ("scores.csv", "shifts.csv", "ranking.csv"):
        same_table(one / name, many / name)
    audits = [json.loads((out / "audits.json").read_text())["npo, seed 0"] for out in (one, many)]
    metrics = (pd.Series(audit["metrics"], dtype=float) for audit in audits)
    pd.testing.assert_series_equal(*metrics, rtol=1e-3, atol=1e-5)
    assert audits[1]["figures"]["model"] == pytest.approx(audits[0]["figures"]["model"], rel=1e-3)
    step = json.loads((many / "manifest.json").read_text())["steps"]["unlearned/npo-seed0"]
    assert (step["processes"], step["inputs"]["batch_size"]) == (processes, 4)


# Notes the rows that each process's network is given in one step, then measures seven rows.
WATCHED = """
import json, sys
sys.path.insert(0, sys.argv[1])
import tiny, torch, llm_unlearn
from llm_unlearn.runtime import distributed

model, adapter = tiny.adapted()
forget, retain = ([tiny.Example((n, 5, 6), 1) for n in ids] for ids in (range(8), range(100, 120)))
terms = tiny.training("graddiff", (model, adapter), forget, retain, epochs=1, batch_size=6).terms
seen = []
model.network.get_input_embeddings().register_forward_pre_hook(
    lambda _, ids: seen.extend(n - 100 for n in ids[0].flatten().tolist() if n >= 100)
)
tiny.first_step(model, adapter, terms[1:])
seen = distributed.all_gather([seen])
table = llm_unlearn.measure(*sys.argv[2:4], overrides=sys.argv[4:])
if distributed.rank() == 0:
    print("RESULT", json.dumps([seen, table.to_dict("list")]))
"""


def test_processes_split_the_draw_and_gather_each_row_once(world, tmp_path):
    seven = tiny.write_jsonl(tmp_path / "seven.jsonl", tiny.records("retain_perturbed")[:7])
    (tmp_path / "watched.py").write_text(WATCHED)
    settings = [*world.overrides, "model.batch_tokens=120"]
    arguments = [tmp_path / "watched.py", tiny.ROOT / "tests", world.model, seven, *settings]
    output = finish(start(2, *arguments))
    (first, second), table = json.loads(output.split("RESULT ")[1].splitlines()[0])

    assert (len(first), len(second)) == (3, 3)
    assert sorted(first + second) == sorted(partners_for(epochs_of(8, 1, 6, 0), 20, 0)[0])
    alone = llm_unlearn.measure(world.model, seven, overrides=world.overrides)
    assert table["id"] == list("0123456")
    assert table["nll"] == pytest.approx(alone["nll"].tolist(), abs=1e-5)


def test_when_one_process_fails_the_others_stop_and_its_error_is_shown(world, tmp_path):
    """Process 1 starts in a folder without the data, as on a node that lacks a mount."""
    (tmp_path / "uneven.py").write_text(
        "import os, sys\nfrom llm_unlearn.cli import main\n"
        "os.chdir(sys.argv[1 + int(os.environ['RANK'])])\nmain(sys.argv[3:])"
    )
    folders = [world.forget.parent, tmp_path]
    arguments = ["--model", world.model, "--data", world.forget.name, "--out", tmp_path / "nll.csv"]
    output = finish(start(2, tmp_path / "uneven.py", *folders, "measure", *arguments), False)
    assert "Error in process 1: There is no file forget.jsonl" in output
    assert not (tmp_path / "nll.csv").exists()
