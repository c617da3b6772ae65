"""By default nothing is lost, no failure passes for a success, and no setting is ignored."""

import json
import shutil
import subprocess
import sys

import pytest
import tiny
import torch
from launch import command
from safetensors.torch import load_file, save_file
from shop import FORGET, RETAIN
from transformers import AutoModelForCausalLM

import llm_unlearn
from llm_unlearn import InputError, OutcomeError
from llm_unlearn.commands.arguments import read_arguments
from llm_unlearn.commands.audit import audit_data
from llm_unlearn.commands.job import open_job
from llm_unlearn.data.rows import sample
from llm_unlearn.store.ledger import Ledger

GOOD = {"unlearn": {"method": "npo", "lr": 0.003}}
FEEBLE = {"unlearn": {"method": "npo", "lr": 1e-7}}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_failed_unlearning_replaces_nothing_is_not_recorded_and_is_not_exported(shop, tmp_path):
    out, failed = tmp_path / "out", tmp_path / "out.failed"
    shop.call(llm_unlearn.unlearn, shop.original, out, GOOD)
    good = contents(out)
    with pytest.raises(OutcomeError, match=r"(?s)FORGOT NOTHING.*out\.failed") as raised:
        shop.call(llm_unlearn.unlearn, shop.original, out, FEEBLE)
    assert raised.value.result.steps == 6
    assert contents(out) == good
    assert [len(Ledger.read([folder]).signatures) for folder in (out, failed)] == [8, 0]
    result = command("export", "--model", shop.model, "--adapter", failed, "--out", tmp_path / "m")
    assert (result.exit_code, (tmp_path / "m").exists()) == (3, False)


def test_a_second_request_into_the_same_folder_never_undoes_the_first(shop, tmp_path):
    def unlearn(start, out, rows):
        kept = RETAIN + [row for row in FORGET if row not in rows]
        shop.call(llm_unlearn.unlearn, start, tmp_path / out, GOOD, forget=rows, retain=kept)

    unlearn(shop.original, "out", FORGET[:2])
    llm_unlearn.export(shop.model, tmp_path / "model", adapter=tmp_path / "out")
    first = contents(tmp_path / "out")
    with pytest.raises(InputError, match="has forgotten other rows"):
        unlearn(shop.original, "out", FORGET[2:4])
    with pytest.raises(InputError, match="has forgotten other rows"):
        llm_unlearn.export(shop.model, tmp_path / "model", adapter=shop.original)
    assert contents(tmp_path / "out") == first

    unlearn(tmp_path / "out", "second", FORGET[2:4])
    llm_unlearn.export(shop.model, tmp_path / "model", adapter=tmp_path / "second")
    unlearn(shop.original, "out", FORGET[:4])  # which covers the first request


@pytest.mark.parametrize("name", ["measure", "rank"])
def test_only_a_commands_own_table_is_overwritten(world, tmp_path, name):
    rows = {
        "measure": ["--data"],
        "rank": ["--retain", world.retain, "rank.scores=[loss]", "--forget"],
    }
    out = tmp_path / "table.csv"
    arguments = [name, "--model", world.model, *rows[name], world.forget, "--out", out]
    assert [command(*arguments).exit_code for _ in range(2)] == [0, 0]
    for mine in ("id,salary\n1,2\n", out.read_text().replace("\n", ",my note\n")):
        out.write_text(mine)
        assert (command(*arguments).exit_code, out.read_text()) == (2, mine)


def test_a_run_sets_aside_what_belongs_to_another_request_or_is_better(recipe, tmp_path):
    out, audit = tmp_path / "run", "audit={enabled: true, max_new_tokens: 2, relearning_epochs: 1}"
    stages = ["finetune", "retrain", "unlearn", "audit"]
    learned = ["finetune.epochs=20", "unlearn.epochs=1"]
    llm_unlearn.run(
        recipe, out, stages, overrides=["seeds=[0,1]", "audit.seeds=[1]", audit, *learned]
    )
    good = contents(out / "unlearned" / "npo-seed1")
    assert json.loads(good["outcome.json"])["fault"] is None
    llm_unlearn.run(recipe, out, ["unlearn"], overrides=["seeds=[1]", "unlearn.lr=1e-7", *learned])
    assert contents(out / "superseded" / "1" / "unlearned" / "npo-seed1") == good
    assert [path.name for path in out.glob("audits/[!.]*")] == ["original"]

    other = tiny.write_jsonl(tmp_path / "other.jsonl", tiny.records("forget_perturbed")[8:12])
    llm_unlearn.run(recipe, out, ["data"], overrides={"data.forget": other})
    assert [*out.glob("unlearned/[!.]*"), *out.glob("audits/[!.]*")] == []
    assert len(list(out.glob("superseded/2/*/*"))) == 3


@pytest.mark.parametrize("part", ["embed_tokens", "lm_head", "layers.1.mlp.up_proj", "model.norm"])
def test_a_base_that_differs_in_any_one_tensor_is_refused(world, tmp_path, part):
    file = shutil.copytree(world.model, tmp_path / "model") / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    weights[next(name for name in weights if part in name)][-1] += 0.05
    save_file(weights, file)
    with pytest.raises(InputError, match="made for other weights"):
        llm_unlearn.measure(file.parent, world.forget, adapter=world.adapter)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_same_base_in_another_precision_is_accepted(world, tmp_path, dtype):
    AutoModelForCausalLM.from_pretrained(world.model, dtype=dtype).save_pretrained(tmp_path)
    assert len(llm_unlearn.measure(tmp_path, world.forget, adapter=world.adapter)) == 5


@pytest.mark.parametrize(
    ("recipe", "overrides", "message"),
    [
        (None, ["unlearn.lr=1e-4"], "unlearn.lr has no effect on"),
        (None, ["unlearn={method: gentle, forget_weight: 0.1}"], "forget_weight has no effect"),
        (None, ["unlearn={method: graddiff, beta: 1}"], "beta has no effect on graddiff"),
        (None, ["unlearn={method: npo, damping: 1}"], "damping has no effect"),
        (None, ["unlearn={method: npo, forget_rise: 1}"], "forget_rise has no effect"),
        (None, ["unlearn.per_method.npo.lr=1"], "npo does not run"),
        (None, ["unlearn.per_method.nop.lr=1"], "no method nop"),
        ("unlearn: {lr: 0.1}", [], "unlearn.lr has no effect on"),
        ("extends: quickstart", ["unlearn={method: npo, lr: 1}"], "per_method.npo.lr wins"),
        ("extends: quickstart\nunlearn: {lr: 0.1}", [], r"per_method\.\w+\.lr wins"),
        ("extends: quickstart\nunlearn: {method: npo}", [], r"Write `methods: \[npo\]`"),
    ],
)
def test_a_setting_without_effect_is_refused(world, tmp_path, recipe, overrides, message):
    (tmp_path / "r.yaml").write_text(recipe or "")
    given = [
        f"model.name={world.model}",
        f"data.forget={world.forget}",
        f"data.retain={world.retain}",
    ]
    with pytest.raises(InputError, match=message):
        llm_unlearn.run(
            tmp_path / "r.yaml", tmp_path / "run", ["data"], overrides=given + overrides
        )


def test_a_saved_recipe_and_inherited_settings_are_not_refused(world, tmp_path):
    settings = {"model.name": world.model, "methods": ["newton"]}
    llm_unlearn.run("quickstart", tmp_path / "run", ["data"], overrides=settings)
    llm_unlearn.run(tmp_path / "run" / "recipe.yaml", tmp_path / "run", ["data"])
    assert "lr: 0.0003" in (tmp_path / "run" / "recipe.yaml").read_text()


def test_a_result_is_redone_when_the_code_that_made_it_changes(recipe, tmp_path):
    package = shutil.copytree(tiny.ROOT / "llm_unlearn", tmp_path / "llm_unlearn")

    def run():
        stages = ["--stages", "finetune,unlearn"]
        arguments = [sys.executable, "-m", "llm_unlearn", "run", recipe, "--out", "run", *stages]
        done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, check=True)
        return done.stderr

    run()
    methods = package / "unlearning" / "methods.py"
    methods.write_text(methods.read_text().replace(":npo", ":simnpo"))
    said = run()
    assert "original is up to date" in said
    assert "npo-seed0 took" in said
    manifest = json.loads(
        (tmp_path / "run" / "unlearned" / "npo-seed0" / "manifest.json").read_text()
    )
    assert "delta" in manifest["inputs"]["loss_args"]


def test_the_audit_measures_damage_on_other_rows_than_the_curvatures(shop):
    settings = {"curvature.rows": 8, "audit.retain_rows": 16}
    given = read_arguments(None, settings, model=shop.model, forget=FORGET, retain=RETAIN)
    with open_job(given, None) as job:
        audited = audit_data(job, job.loader).rows["retain"]
    assert set(audited) == set(job.request.retain) - set(sample(job.request.retain, 8))
