"""Whole runs: what they write, what they skip, and what they refuse."""

import json
import shutil
import weakref

import pandas as pd
import pytest
import tiny
import torch
from scipy.stats import spearmanr

import llm_unlearn
from llm_unlearn import InputError, OutcomeError
from llm_unlearn.data.tables import read_table
from llm_unlearn.model.loader import ModelLoader
from llm_unlearn.model.loading import choose_dtype
from llm_unlearn.model.source import Source
from llm_unlearn.recipe.reading import load_recipe

EVERY_SCORE = "rank.scores=[leverage,grad_norm,loss]"


def built(out):
    """When each step's folder was written."""
    return {
        path.parent.relative_to(out).as_posix(): path.stat().st_mtime_ns
        for path in out.rglob("*/manifest.json")
    }


def rebuilt(before, out):
    return {name for name, when in built(out).items() if before.get(name) != when}


def test_a_run_writes_tables_that_agree_with_the_commands(world, recipe, tmp_path):
    out = tmp_path / "run"
    overrides = ["methods=[graddiff,npo,simnpo]", "seeds=[0,1]", EVERY_SCORE]
    result = llm_unlearn.run(recipe, out, overrides=overrides)

    shifts, scores = read_table(out / "shifts.csv"), read_table(out / "scores.csv")
    assert len(shifts) == 3 * 2 * 18
    rows = shifts.query("method == 'npo' and seed == 1 and split == 'retain'")

    def nll(adapter):
        return llm_unlearn.measure(None, world.retain, adapter=out / adapter, recipe=recipe)["nll"]

    before, after, retrained = map(nll, ["original", "unlearned/npo-seed1", "retrained/seed0"])
    assert rows["shift"].tolist() == pytest.approx((after - before).tolist(), abs=1e-5)
    assert rows["gap"].tolist() == pytest.approx((after - retrained).abs().tolist(), abs=1e-5)

    line = result.correlations.query(
        "method == 'npo' and seed == '1' and split == 'retain' and target == 'gap' "
        "and score == 'leverage'"
    )
    leverage = scores.query("method == 'npo' and split == 'retain'")["leverage"]
    assert line["spearman"].item() == pytest.approx(spearmanr(leverage, rows["gap"]).statistic)
    again = llm_unlearn.correlate(out / "scores.csv", out / "shifts.csv")
    pd.testing.assert_frame_equal(again, result.correlations)

    manifest = json.loads((out / "manifest.json").read_text())
    step = manifest["steps"]["unlearned/npo-seed1"]
    assert (step["inputs"]["batch_size"], step["inputs"]["model"]["dtype"]) == (3, "float32")
    assert step["seconds"] > 0
    assert step["peak_memory_bytes"] > 1e6
    assert len(manifest["data"]["forget"]) == len(manifest["weights"]["model"]["model"]) == 64
    assert "torch" in manifest["versions"]
    assert load_recipe(out / "recipe.yaml") == load_recipe(recipe, overrides)

    secret = tiny.records("forget_perturbed")[0]
    for path in filter(lambda path: path.is_file(), out.rglob("*")):
        assert secret["answer"].encode() not in path.read_bytes()
        assert secret["question"].encode() not in path.read_bytes()


def test_a_rerun_rebuilds_only_what_a_change_reaches(recipe, tmp_path):
    out = tmp_path / "run"
    first = llm_unlearn.run(recipe, out)
    before = built(out)

    llm_unlearn.run(recipe, out, overrides=["model.batch_tokens=200"])
    assert rebuilt(before, out) == set()

    second = llm_unlearn.run(recipe, out, overrides=["unlearn.lr=0.02"])
    changed = rebuilt(before, out)
    assert "unlearned/npo-seed0" in changed
    assert not [name for name in changed if name.startswith(("orig", "retrained", "store/curv"))]
    assert not second.shifts["after"].equals(first.shifts["after"])


def test_new_weights_or_rows_at_the_same_path_give_new_numbers(world, recipe, tmp_path):
    model, retain = tiny.save(tmp_path / "model"), shutil.copy(world.retain, tmp_path)
    overrides = {"model.name": model, "data.retain": retain}

    def before():
        run = llm_unlearn.run(recipe, tmp_path / "run", overrides=overrides)
        return run.shifts.query("split == 'forget'")["before"].tolist()

    first = before()
    tiny.save(model, seed=1)
    second = before()
    tiny.write_jsonl(tmp_path / "retain.jsonl", tiny.records("retain_perturbed")[20:33])
    assert len({tuple(first), tuple(second), tuple(before())}) == 3


def test_a_damaged_result_is_rebuilt(recipe, tmp_path):
    llm_unlearn.run(recipe, tmp_path / "run", ["finetune"])
    weights = tmp_path / "run" / "original" / "adapter_model.safetensors"
    whole = weights.read_bytes()
    weights.write_bytes(whole[:100])
    llm_unlearn.run(recipe, tmp_path / "run", ["finetune"])
    assert weights.read_bytes() == whole


def test_stages_refuse_stale_inputs_and_stale_tables_go(recipe, tmp_path):
    out = tmp_path / "run"
    llm_unlearn.run(recipe, out)
    tables = {path: path.read_text() for path in [*out.glob("*.csv"), out / "recipe.yaml"]}
    with pytest.raises(InputError, match=r"another epochs\. Add unlearn to --stages"):
        llm_unlearn.run(recipe, out, ["measure"], overrides=["unlearn.epochs=1"])
    assert tables == {path: path.read_text() for path in tables}
    llm_unlearn.run(recipe, out, ["unlearn"], overrides=["unlearn.epochs=1"])
    assert not list(out.glob("*.csv"))


def test_another_machines_choice_of_dtype_redoes_nothing(recipe, tmp_path):
    other = "float32" if choose_dtype("auto") == torch.bfloat16 else "bfloat16"
    llm_unlearn.run(recipe, tmp_path / "run", ["data"], overrides={"model.dtype": other})
    with pytest.raises(InputError, match=f"model.dtype={other} to keep its results"):
        llm_unlearn.run(recipe, tmp_path / "run", overrides={"model.dtype": "auto"})


def test_a_model_is_freed_before_the_next_is_loaded(world, recipe):
    loader = ModelLoader(
        load_recipe(recipe, ["model.gradient_checkpointing=true"]), Source(str(world.model))
    )
    layer = weakref.ref(loader.frozen().network.model.layers[0])
    loader.frozen()
    assert layer() is None


def test_trials_run_apart_give_the_whole_run(recipe, tmp_path):
    overrides = ["seeds=[0,1]"]
    whole = llm_unlearn.run(recipe, tmp_path / "whole", overrides=overrides)
    out = tmp_path / "apart"
    llm_unlearn.run(recipe, out, ["finetune", "retrain", "rank"], overrides=overrides)
    for trial in (1, 0):
        llm_unlearn.run(recipe, out, ["unlearn", "measure"], trial=trial, overrides=overrides)
    assert not (out / "shifts.csv").exists()
    apart = llm_unlearn.run(recipe, out, ["measure", "correlate"], overrides=overrides)
    pd.testing.assert_frame_equal(apart.correlations, whole.correlations)


def test_a_strict_run_fails_after_it_has_written_everything(recipe, tmp_path):
    with pytest.raises(OutcomeError, match="npo, seed 0: FORGOT NOTHING"):
        llm_unlearn.run(recipe, tmp_path / "run", strict=True, overrides=["unlearn.lr=1e-7"])
    assert (tmp_path / "run" / "correlations.csv").exists()


def test_a_folder_that_holds_something_else_is_left_alone(recipe, tmp_path):
    out = tmp_path / "thesis"
    out.mkdir()
    (out / "recipe.yaml").write_text("mine")
    with pytest.raises(InputError, match="not a run folder"):
        llm_unlearn.run(recipe, out)
    assert [path.read_text() for path in out.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.max_length=20", "over 20 tokens"),
        ("lora.targets=[q_proj,w_proj]", "no layer 'w_proj'"),
        ("retrain.model=./nowhere", "no model folder"),
        ("data.forget=nothing.jsonl", "no file"),
        ("audit={enabled: true, methods: [rmu]}", "match none of the run's"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(recipe, tmp_path, override, message):
    with pytest.raises(InputError, match=message):
        llm_unlearn.run(recipe, tmp_path / "run", overrides=[override])
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("name", "splits"),
    [
        ("tofu-forget01", ("forget01", "retain99")),
        ("tofu-forget05", ("forget05", "retain95")),
        ("tofu-forget10", ("forget10", "retain90")),
        ("tofu-published", ("forget10", "retain90")),
    ],
)
def test_the_llama_recipes_run_on_a_tiny_llama(world, tmp_path, name, splits):
    source = tmp_path / "tofu"
    source.mkdir()
    for split, rows in zip(splits, (world.forget, world.retain), strict=True):
        shutil.copy(rows, source / f"{split}.json")
    overrides = {"model.name": world.model, "data.source": source, "seeds": [0]}
    overrides |= {"finetune.epochs": 1, "unlearn.epochs": 2, "lora.rank": 2}
    overrides |= {"audit.enabled": False}
    if name == "tofu-published":
        retrained = tiny.save(tmp_path / "retrained", seed=1)
        full = llm_unlearn.export(world.model, tmp_path / "full", adapter=world.adapter)
        overrides |= {"model.name": full, "model.base": world.model}
        overrides |= {"model.tokenizer": world.model, "retrain.model": retrained}

    result = llm_unlearn.run(f"llama-3.2-1b/{name}", tmp_path / "run", overrides=overrides)

    assert (result.folder / "original").exists() == (name != "tofu-published")
    assert set(result.correlations["target"]) == {"shift", "gap"}
    forgetting = result.shifts.query("split == 'forget'").groupby("method")["shift"].mean()
    assert forgetting[["graddiff", "npo"]].min() > 0
    assert len(forgetting) == 4
