"""Folders in format 1 still open, and the same recipe still gives their weights.

`released/format-1.tar.xz` was written by commit ec1f5ee. It has a tiny random model, some of the
quickstart's rows, a recipe, its finished `run` less the store and the report, and a run that was
`stopped` after ten steps of fine-tuning.
"""

import json
import shutil
import tarfile

import pandas as pd
import pytest
import tiny
from launch import assert_same_weights

import llm_unlearn
from llm_unlearn import InputError, OutcomeError
from llm_unlearn.data.tables import read_table

TRAINED = ["original", "retrained/seed0", "unlearned/npo-seed0", "unlearned/gentle-seed0"]


@pytest.fixture(autouse=True)
def released(tmp_path, monkeypatch):
    with tarfile.open(tiny.ROOT / "tests" / "released" / "format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    saved = tmp_path / "run" / "recipe.yaml"
    saved.write_text(saved.read_text().replace("/tmp/released-run", str(tmp_path)))
    monkeypatch.chdir(tmp_path)


def test_todays_code_gives_the_released_weights_and_tables(tmp_path):
    llm_unlearn.run("recipe.yaml", "again")
    for name in TRAINED:
        assert_same_weights(tmp_path / "run" / name, tmp_path / "again" / name, 2e-4)
    for name in ("scores.csv", "shifts.csv"):
        tables = (read_table(tmp_path / folder / name) for folder in ("run", "again"))
        pd.testing.assert_frame_equal(*tables, atol=1e-3)


def test_a_released_run_gives_its_report_and_keeps_its_fine_tuned_models(tmp_path):
    page = llm_unlearn.run("run/recipe.yaml", "run", ["report"]).report.read_text()
    assert "Retain rows most at risk" in page
    assert "npo, seed 0" in page
    assert "Verdict" in llm_unlearn.report("run/audits/npo-seed0").read_text()

    manifests = [tmp_path / "run" / name / "manifest.json" for name in TRAINED]
    result = llm_unlearn.run("run/recipe.yaml", "run")
    assert [json.loads(path.read_text())["llm_unlearn_format"] for path in manifests] == [
        1,
        1,
        2,
        2,
    ]
    assert "inconspicuous" in result.audits["npo, seed 0"]["verdict"]


def test_a_released_checkpoint_resumes(tmp_path, logged):
    llm_unlearn.run("recipe.yaml", "stopped", ["finetune"])
    assert "resuming after step 10" in logged()
    assert_same_weights(tmp_path / "stopped" / "original", tmp_path / "run" / "original", 2e-4)


def test_a_released_record_is_recognised_after_an_edit_and_is_exported_encrypted(tmp_path, logged):
    adapter = tmp_path / "run" / "unlearned" / "npo-seed0"
    llm_unlearn.export("model", "exported", adapter=adapter, overrides=["outcome.strict=false"])
    plain = json.loads((adapter / "forgotten.json").read_text())["rows"]
    assert [
        row for row in plain if row in (tmp_path / "exported" / "forgotten.json").read_text()
    ] == []

    rows = pd.concat(pd.read_json(f"{name}.jsonl", lines=True) for name in ("retain", "forget"))
    rows["answer"] = rows["answer"].str.rstrip(".")
    llm_unlearn.rank("exported", rows[:1], rows[1:], overrides=["rank.scores=[loss]"])
    assert "3 of the rows to keep were forgotten earlier" in logged()


def test_a_released_failure_is_not_exported_and_a_wrong_base_is_refused(tmp_path):
    with pytest.raises(OutcomeError, match="failed unlearning"):
        llm_unlearn.export("model", "exported", adapter="run/unlearned/gentle-seed0")
    twin = shutil.copytree("model", "twin")
    config = tiny.AutoConfig.from_pretrained(twin)
    tiny.AutoModelForCausalLM.from_config(config).save_pretrained(twin)
    with pytest.raises(InputError, match="made for other weights"):
        llm_unlearn.measure(twin, "forget.jsonl", adapter="run/original")
