"""All weights in training, and sharding: against plain torch, and against one process."""

import json
import re
from dataclasses import replace

import pandas as pd
import psutil
import pytest
import tiny
import torch
from launch import assert_same_weights, finish, start, wait_for
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from stand_ins import LLAMA_8B, LLAMA_70B
from transformers import AutoModelForCausalLM, LlamaConfig, get_linear_schedule_with_warmup

import llm_unlearn
from llm_unlearn import InputError
from llm_unlearn.data.draws import epochs_of
from llm_unlearn.data.encoder import Encoder
from llm_unlearn.data.records import to_rows
from llm_unlearn.data.tables import read_table
from llm_unlearn.model.loader import ModelLoader
from llm_unlearn.model.memory_plan import Plan
from llm_unlearn.model.source import Source
from llm_unlearn.recipe.reading import load_recipe
from llm_unlearn.unlearning.methods import configure

ALL = "lora.enabled=false"
RUN = [
    "rank.scores=[forecast,loss]",
    "unlearn.batch_size=4",
    "retrain.seeds=[]",
    "finetune={epochs: 2, lr: 0.001, warmup_epochs: 1, weight_decay: 0.1}",
    "unlearn.per_method.erase={epochs: 1, pace: 0.2}",
]
AUDIT = ["audit={enabled: true, max_new_tokens: 6, relearning_epochs: 1}", "retrain.seeds=[0]"]
OF_LORA = ["rank.scores=[forecast,leverage]", "curvature.rank=24"]
WITH_OTHERS = ["methods=[erase,dpo,gentle]", "unlearn.epochs=2"]
WITH_OTHERS += ["unlearn.per_method.gentle={pace: 0.2, damping: 1}"]
OF_ALL = [ALL, "rank.explain=0"]


@pytest.mark.parametrize(
    ("processes", "settings", "unseen"),
    [
        (2, [*OF_LORA, "methods=[erase]", *AUDIT], "model.batch_tokens=100"),
        (3, [*OF_LORA, *WITH_OTHERS], "model.gradient_checkpointing=true"),
        (2, [*OF_ALL, "methods=[erase]", AUDIT[0]], "model.gradient_checkpointing=true"),
        (
            3,
            [*OF_ALL, "methods=[erase,graddiff_kl]", "unlearn={epochs: 2, lr: 0.001}"],
            "model.batch_tokens=100",
        ),
    ],
    ids=["lora-2", "lora-3", "all-2", "all-3"],
)
def test_a_sharded_run_equals_one_process(workers, recipe, tmp_path, processes, settings, unseen):
    one, many = tmp_path / "one", tmp_path / "many"
    arguments = ["run", recipe, "--out", many, *RUN, *settings, unseen, "model.shard=true"]
    workers[processes].start(*arguments)
    llm_unlearn.run(recipe, one, overrides=[*RUN, *settings])
    workers[processes].finish()

    for folder in [one / "original", *one.glob("unlearned/[!.]*")]:
        assert_same_weights(folder, many / folder.relative_to(one), 1e-4)
    for name in ("scores.csv", "shifts.csv"):
        tables = (read_table(out / name) for out in (one, many))
        pd.testing.assert_frame_equal(*tables, rtol=1e-2, atol=1e-4)
    if AUDIT[0] not in settings:
        return
    audits = [json.loads((out / "audits.json").read_text())["erase, seed 0"] for out in (one, many)]
    metrics = (pd.Series(audit["metrics"], dtype=float) for audit in audits)
    pd.testing.assert_series_equal(*metrics, rtol=1e-3, atol=1e-4)
    assert audits[1]["figures"]["model"] == pytest.approx(audits[0]["figures"]["model"], rel=1e-2)


def test_a_model_that_cannot_pack_generates_unevenly_without_a_hang(workers, world, tmp_path):
    model = tiny.save(tmp_path / "model", "mistral", sliding_window=6)
    rows = ["--forget", world.forget, "--retain", world.retain, "--no-strict"]
    settings = ["audit={max_new_tokens: 3, relearning_epochs: 1}", *world.overrides]
    words = ["audit", "--model", model, *rows, "--out", tmp_path / "many", *settings]
    workers[2].start(*words, "model.shard=true")
    options = {"out": tmp_path / "one" / "audit", "strict": False, "overrides": settings}
    alone = llm_unlearn.audit(model, world.forget, world.retain, **options)
    workers[2].finish()
    sharded = json.loads((tmp_path / "many" / "audit.json").read_text())
    assert sharded["figures"]["model"] == pytest.approx(alone["figures"]["model"], rel=1e-3)


@pytest.mark.parametrize(("setting", "before", "after"), [(ALL, 3, 2), ("lora.rank=2", 2, 1)])
def test_a_killed_sharded_run_resumes_on_other_processes(world, tmp_path, setting, before, after):
    settings = ["model.dtype=float32", "finetune={epochs: 12, lr: 0.0002}", setting]
    words = ["-m", "llm_unlearn", "finetune", "--model", world.model, "--data", world.everything]
    words += ["--out", tmp_path / "out", *settings, "model.shard=true"]
    job = start(before, *words, "checkpoint_seconds=0")
    whole = "*.checkpoint/history.json" if setting == ALL else "*.checkpoint"
    wait_for(lambda: any(tmp_path.glob(f".out.partial/{whole}")), job)
    for worker in psutil.Process(job.pid).children():
        worker.kill()
    finish(job, succeeds=False)

    assert "resuming after step" in finish(start(after, *words))
    unbroken = llm_unlearn.finetune(
        world.model, world.everything, tmp_path / "unbroken", overrides=settings
    )
    assert_same_weights(tmp_path / "out", unbroken)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_all_weights_train_as_under_plain_adamw_with_warm_up_and_decay(world, tmp_path, kind):
    model, records = tiny.save(tmp_path / "model", kind), tiny.records("retain_perturbed")[:4]
    training = {"epochs": 3, "lr": 1e-3, "batch_size": 2, "warmup_epochs": 1, "weight_decay": 5}
    settings = {"model.dtype": "float32", "lora.enabled": False, "finetune": training}
    out = llm_unlearn.finetune(model, records, tmp_path / "out", overrides=settings)

    plain, rows = tiny.network(kind), Encoder(tiny.tokenizer()).encode(to_rows(records, ""))
    groups = [{"params": [p], "weight_decay": 5 * (p.ndim > 1)} for p in plain.parameters()]
    optimizer = torch.optim.AdamW(groups, lr=1e-3)
    scheduler = get_linear_schedule_with_warmup(optimizer, 2, 6)
    for batch in epochs_of(4, 3, 2, seed=0):
        optimizer.zero_grad()
        (-torch.cat([tiny.plain_logp(plain, rows[at]) for at in batch]).mean()).backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1)
        optimizer.step()
        scheduler.step()
    found = AutoModelForCausalLM.from_pretrained(out)
    # AdamW magnifies the rounding of a gradient that should be zero, such as a key's bias has.
    for name, weight in plain.named_parameters():
        assert (found.get_parameter(name) - weight).abs().median() < 1e-6, name
        assert weight.ndim == 1 or torch.allclose(found.get_parameter(name), weight, atol=1e-4)


def test_a_bfloat16_model_has_float32_master_weights(world, tmp_path):
    tiny.network().bfloat16().save_pretrained(model := tiny.save(tmp_path / "model"))
    settings = [ALL, "model.dtype=bfloat16", "finetune={epochs: 1, batch_size: 18}"]
    out = llm_unlearn.finetune(model, world.everything, tmp_path / "out", overrides=settings)
    name = "model.layers.0.mlp.up_proj.weight"
    before, after = (load_file(folder / "model.safetensors")[name] for folder in (model, out))
    assert (after - before).abs().median().item() == pytest.approx(1e-5, rel=0.02)


def test_a_result_in_the_checkpoints_precision_is_judged_as_it_is_written(world, tmp_path):
    tiny.network().bfloat16().save_pretrained(model := tiny.save(tmp_path / "model"))
    settings = [ALL, "model.dtype=float32", "model.export_dtype=checkpoint", "unlearn.lr=1e-4"]
    options = {"method": "npo", "strict": False, "overrides": settings, "out": tmp_path / "out"}
    outcome = llm_unlearn.unlearn(model, world.forget, world.retain, **options)
    written = llm_unlearn.measure(tmp_path / "out", world.forget, overrides=settings[:2])["nll"]
    assert written.mean() == pytest.approx(outcome.forget_after, abs=1e-5)


def test_trained_biases_and_saved_modules_can_be_sharded_in_bfloat16(workers, world, tmp_path):
    model = tiny.save(tmp_path / "model", "qwen2")
    config = LoraConfig(r=2, target_modules=["up_proj"], bias="all", modules_to_save=["lm_head"])
    get_peft_model(tiny.network("qwen2"), config).save_pretrained(tmp_path / "adapter")
    one = tiny.write_jsonl(tmp_path / "one.jsonl", tiny.records("retain_perturbed")[:1])
    words = ["unlearn", "--model", model, "--adapter", tmp_path / "adapter", "--method", "npo"]
    words += ["--forget", world.forget, "--retain", one, "--out", tmp_path / "out", "--no-strict"]
    settings = ["model={shard: true, dtype: bfloat16}", "unlearn.epochs=1"]
    workers[2].start(*words, *settings)
    workers[2].finish()
    weights = load_file(tmp_path / "out" / "adapter_model.safetensors")
    assert next(weight for name, weight in weights.items() if "q_proj.bias" in name).any()


def test_default_rates_are_lower_for_all_weights():
    recipe = load_recipe(None, [ALL])
    assert recipe.finetune.lr == 1e-5
    assert configure("npo", recipe.unlearn, trains_all=True).lr == pytest.approx(1e-5)
    assert load_recipe(None, [ALL, "finetune.lr=0.1"]).finetune.lr == 0.1


@pytest.fixture(scope="module")
def tuned(world, tmp_path_factory):
    """A model whose own weights have learned all of `world`'s rows."""
    settings = [ALL, "model.dtype=float32", "finetune={epochs: 30, lr: 0.01, batch_size: 9}"]
    out = tmp_path_factory.mktemp("tuned") / "model"
    return llm_unlearn.finetune(world.model, world.everything, out, overrides=settings)


@pytest.mark.parametrize("method", ["erase", "retrain", "gentle", "npo", "newton", "rmu"])
def test_methods_unlearn_all_weights_as_forecast(world, tuned, tmp_path, method):
    settings = [ALL, "model.dtype=float32"] + ["unlearn.lr=0.003"] * (method in ("npo", "rmu"))
    request = tuned, world.forget, world.retain
    options = {"base": world.model, "method": method, "overrides": settings}
    risk = llm_unlearn.rank(*request, **options).query("split == 'forget'")["risk"].mean()
    outcome = llm_unlearn.unlearn(*request, out=tmp_path / "out", strict=False, **options)

    written = llm_unlearn.measure(tmp_path / "out", world.forget, overrides=settings[:2])["nll"]
    assert written.mean() == pytest.approx(outcome.forget_after, abs=1e-4)
    assert outcome.forget_after - outcome.forget_before == pytest.approx(risk, abs=1e-3)
    assert risk > (2 if method in ("erase", "retrain") else 0.1)
    assert method not in ("erase", "retrain") or outcome.retain_after < outcome.retain_before + 0.3


def test_a_wrong_base_and_an_adapter_are_refused_for_all_weights(world, tuned, tmp_path):
    request = {"forget": world.forget, "retain": world.retain, "out": tmp_path / "out"}
    with pytest.raises(InputError, match="nothing in common"):
        other = tiny.save(tmp_path / "other", seed=1)
        llm_unlearn.unlearn(tuned, **request, base=other, overrides=[ALL])
    with pytest.raises(InputError, match="under an adapter"):
        llm_unlearn.unlearn(world.model, **request, adapter=world.adapter, overrides=[ALL])


@pytest.mark.parametrize("setting", ["model.shard=true", "model.export_dtype=checkpoint"])
def test_export_through_files_or_in_the_checkpoints_precision(world, tmp_path, setting):
    tiny.network().bfloat16().save_pretrained(model := tiny.save(tmp_path / "model"))
    outs = [
        llm_unlearn.export(model, tmp_path / name, adapter=world.adapter, overrides=settings)
        for name, settings in (("plain", []), ("other", [setting]))
    ]
    plain, other = (load_file(out / "model.safetensors") for out in outs)
    dtype = torch.float32 if "shard" in setting else torch.bfloat16
    torch.testing.assert_close(other, {n: w.to(dtype) for n, w in plain.items()}, atol=0, rtol=0)


def without_weights(folder, shape):
    LlamaConfig(**shape).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def test_the_memory_plan_of_an_8b_llama(tmp_path):
    source = Source(str(without_weights(tmp_path, LLAMA_8B)))
    plan = Plan.of(ModelLoader(load_recipe(None, ["model.dtype=bfloat16"]), source))
    assert (plan.parameters, plan.adapter) == (8_030_261_248, 41_943_040)
    assert plan.weights() == 2 * plan.parameters
    assert 17e9 < plan.needs("training") < 22e9
    assert 128e9 < replace(plan, trains_all=True).needs("training") < 134e9
    assert 5e9 < replace(plan, is_quantized=True).weights() < 6.5e9


def test_a_model_that_cannot_fit_is_refused_with_settings_that_would(world, tmp_path):
    model = without_weights(tmp_path / "model", LLAMA_70B | {"num_hidden_layers": 800})
    with pytest.raises(InputError, match=r"Training would take about \d{4}\.\d GB") as caught:
        settings = ["model.dtype=bfloat16", "lora.rank=1"]
        llm_unlearn.finetune(model, world.everything, tmp_path / "out", overrides=settings)
    assert re.search(r"model.shard=true, on \d+ processes|larger device", str(caught.value))


def test_a_revision_is_read_from_the_hubs_cache_and_named_in_the_adapter(world, tmp_path):
    home, commit = tmp_path / "hub" / "models--someone--tiny", "ab" * 20
    tiny.save(home / "snapshots" / commit)
    (home / "refs").mkdir()
    (home / "refs" / "v2").write_text(commit)
    words = [
        "finetune",
        "--model",
        "someone/tiny",
        "--data",
        world.forget,
        "--out",
        tmp_path / "out",
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_CACHE", str(home.parent))
        patch.setenv("HF_HUB_OFFLINE", "1")
        finish(start(1, "-m", "llm_unlearn", *words, "model.revision=v2", "finetune.epochs=1"))
    config = json.loads((tmp_path / "out" / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("someone/tiny", "v2")
    with pytest.raises(InputError, match="no revisions"):
        llm_unlearn.measure(world.model, world.forget, overrides=["model.revision=v2"])
