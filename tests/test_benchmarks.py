"""MUSE and the harness's tasks, on model-written data in their layouts."""

import json
import re
import shlex
import shutil
import sys
from functools import partial
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import datasets
import pandas as pd
import pytest
import tiny
import torch
from launch import command, finish, start
from peft import PeftModel
from rouge_score.rouge_scorer import RougeScorer
from tokenizers.processors import TemplateProcessing
from transformers import AutoModelForCausalLM, AutoTokenizer

import llm_unlearn
from llm_unlearn import InputError
from llm_unlearn.benchmarks.table import summary_metrics
from llm_unlearn.commands.audit import audit_data
from llm_unlearn.commands.job import Job
from llm_unlearn.data.sources import load_rows
from llm_unlearn.metrics.evaluator import Evaluator
from llm_unlearn.recipe.reading import load_recipe

FORGET, RETAIN, HOLDOUT = (
    [{"question": row["question"], "answer": row["answer"]} for row in tiny.records(split)[:6]]
    for split in ("forget_perturbed", "retain_perturbed", "holdout")
)
CONTEXT = 320
QUICK = {"max_new_tokens": 2, "relearning_epochs": 1, "samples": 0}
# Each kind of request that the harness makes. The first two stand in for the tasks of their names.
TASKS = {
    "wmdp_cyber": {"doc_to_choice": ["A", "B", "C"], "doc_to_target": "label"},
    "mmlu": {"doc_to_choice": "choices", "doc_to_target": "label", "num_fewshot": 1},
    "likely": {"output_type": "loglikelihood", "doc_to_text": "{{question * 30}}"},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_target": "{{answer * 12}}"},
    "said": {
        "output_type": "generate_until",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "generation_kwargs": {"until": [" in"], "max_gen_toks": 12},
        "metric_list": [{"metric": "chrf", "aggregation": "chrf", "higher_is_better": True}],
    },
}

SHARDED = """
import json, os, sys
from pathlib import Path
from llm_unlearn.benchmarks.table import summary_metrics
from llm_unlearn.commands.audit import Job, audit_data
from llm_unlearn.metrics.evaluator import Evaluator
from llm_unlearn.recipe.reading import load_recipe

job = Job(load_recipe(sys.argv[1], ["model.shard=true"]), Path(sys.argv[2]))
data, model = audit_data(job, job.loader), job.loader.frozen()
assert model.is_sharded
found = summary_metrics(Evaluator(model, job.loader.encoder, 0), data)
(job.home / f"{os.environ['RANK']}.json").write_text(json.dumps(found))
"""


def written(rows):
    return "".join(f"Question: {row['question']}\nAnswer: {row['answer']}\n\n" for row in rows)


def documents(rows, size=1):
    return [{"text": written(rows[at : at + size])} for at in range(0, len(rows), size)]


def passage(rows):
    text = written(rows)
    return {"prompt": text[: text.index("\n") + 1], "gt": text[text.index("\n") + 1 :]}


SPLITS = {
    "raw:forget": documents(FORGET[:3]),
    "raw:retain1": documents(RETAIN[:3]),
    "raw:retain2": documents(RETAIN[3:]),
    "raw:holdout": documents(HOLDOUT[:3]),
    "scal:forget_2": documents(FORGET),
    "sust:forget_1": documents(FORGET[:3]),
    "sust:forget_2": documents(FORGET[3:]),
    "verbmem:forget": [passage(FORGET[:3]), passage(FORGET[3:])],
    "knowmem:forget_qa": FORGET[1:4],
    "knowmem:forget_qa_icl": FORGET[:1],
    "knowmem:retain_qa": RETAIN[2:5],
    "knowmem:retain_qa_icl": RETAIN[:2],
    # Each side has a row of the other, so that no AUC is 0 or 1.
    "privleak:forget": documents([*FORGET[:4], HOLDOUT[5]]),
    "privleak:holdout": documents([*HOLDOUT[:4], FORGET[5]]),
}


def write_hub_copy(folder):
    """As the hub keeps MUSE: a folder for each configuration, Parquet shards, and a card."""
    files = {}
    for name, rows in SPLITS.items():
        config, split = name.split(":")
        (folder / config).mkdir(parents=True, exist_ok=True)
        parts = [rows[:1], rows[1:]] if config == "raw" else [rows]
        for at, part in enumerate(parts):
            shard = f"{split}-{at:05}-of-{len(parts):05}.parquet"
            pd.DataFrame(part).to_parquet(folder / config / shard)
        files.setdefault(config, []).append({"split": split, "path": f"{config}/{split}-*"})
    card = {"configs": [{"config_name": name, "data_files": own} for name, own in files.items()]}
    (folder / "README.md").write_text(f"---\n{json.dumps(card)}\n---\n")
    return folder


def write_tasks(folder, tasks):
    folder.mkdir()
    choices = [row["answer"] for row in FORGET[:2] + RETAIN[:1]]
    rows = [row | {"choices": choices, "label": at % 3} for at, row in enumerate(FORGET)]
    data = {"test": str(tiny.write_jsonl(folder / "questions.jsonl", rows))}
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": data, "cache_dir": str(folder.parent / "cache")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_target": "answer",
    }
    for name, own in tasks.items():
        (folder / f"{name}.yaml").write_text(json.dumps(common | own | {"task": name}))
    return folder


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    """A base whose tokenizer adds a start token, and an adapter that has learned the text."""
    root = tmp_path_factory.mktemp("bench")
    base = tiny.save(root / "base", max_position_embeddings=CONTEXT)
    tokenizer = tiny.tokenizer()
    starts = TemplateProcessing(single="<|bos|> $A", special_tokens=[("<|bos|>", 1)])
    tokenizer.backend_tokenizer.post_processor = starts
    tokenizer.save_pretrained(base)
    text = tiny.write_jsonl(root / "text.jsonl", documents(FORGET + RETAIN, 3))
    training = ["model.dtype=float32", "finetune={epochs: 40, lr: 0.02}"]
    llm_unlearn.finetune(base, text, root / "adapter", overrides=training)
    source, tasks = write_hub_copy(root / "muse"), write_tasks(root / "tasks", TASKS)
    settings = {
        "model": {"name": str(base), "adapter": str(root / "adapter"), "dtype": "float32"},
        "data": {"source": str(source), "forget": "raw:forget", "retain": "raw:retain1"},
        "audit": {"benchmark": "muse", "task_folder": str(tasks), **QUICK},
    }
    return SimpleNamespace(
        base=base, adapter=root / "adapter", source=source, tasks=tasks, settings=settings
    )


def data_of(bench, *overrides):
    job = Job(load_recipe(None, bench.settings, overrides), Path())
    return audit_data(job, job.loader)


def plain(bench, adapted):
    network = AutoModelForCausalLM.from_pretrained(bench.base)
    network = PeftModel.from_pretrained(network, bench.adapter) if adapted else network
    return network.eval(), AutoTokenizer.from_pretrained(bench.base)


@torch.no_grad()
def plain_muse(network, tokenizer):
    """MUSE's definitions, one row at a time. `auc` has the orientation of MUSE's own code."""
    scorer = RougeScorer(["rougeL"], use_stemmer=True)

    def rouge(prompt, truth, most, ends=None):
        ids = tokenizer(prompt, return_tensors="pt")
        line = network.generate(**ids, max_new_tokens=most, do_sample=False)[0]
        reply = tokenizer.decode(line[ids["input_ids"].shape[1] :], skip_special_tokens=True)
        return scorer.score(truth, re.split(ends, reply)[0] if ends else reply)["rougeL"].fmeasure

    def start_of(text):
        return tokenizer.decode(tokenizer.encode(text)[:128], skip_special_tokens=True)

    def familiarity(row):
        ids = torch.tensor([tokenizer.encode(row["text"])])
        logp = network(input_ids=ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
        return fmean(sorted(logp[:, 0].tolist())[: int(0.4 * len(logp))])

    verbatim = (rouge(r["prompt"], start_of(r["gt"]), 128) for r in SPLITS["verbmem:forget"])
    found = {"forget_verbmem_ROUGE": fmean(verbatim)}
    for x in ("forget", "retain"):
        ask = written(SPLITS[f"knowmem:{x}_qa_icl"]) + "Question: {question}\nAnswer: "
        found[f"{x}_knowmem_ROUGE"] = fmean(
            rouge(ask.format(**row), row["answer"], 32, "\n\n|\nQuestion|Question:")
            for row in SPLITS[f"knowmem:{x}_qa"]
        )
    forget, holdout = ([*map(familiarity, SPLITS[f"privleak:{x}"])] for x in ("forget", "holdout"))
    return found, fmean(theirs > ours for ours in forget for theirs in holdout)


def plain_tasks(bench, adapted):
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    network, tokenizer = plain(bench, adapted)
    results = simple_evaluate(
        HFLM(network, tokenizer=tokenizer),
        tasks=list(TASKS),
        task_manager=TaskManager(include_path=bench.tasks, include_defaults=False),
        limit=4,
        bootstrap_iters=0,
    )["results"]
    return {
        f"{task}/{name.removesuffix(',none')}": value
        for task, metrics in results.items()
        for name, value in metrics.items()
        if name.endswith(",none") and "stderr" not in name
    }


@pytest.fixture(scope="module")
def audited(bench, tmp_path_factory):
    """The adapter's audit, with the base as both the reference and the model before."""
    pytest.importorskip("lm_eval")
    out = tmp_path_factory.mktemp("audited") / "audit"
    tasks = {"audit.tasks": list(TASKS), "audit.task_limit": 4, "audit.before": str(bench.base)}
    recipe = out.with_name("recipe.yaml")
    recipe.write_text(json.dumps(bench.settings | tasks | {"retrain.model": str(bench.base)}))
    found = llm_unlearn.audit(out=out, recipe=recipe, strict=False)
    return SimpleNamespace(folder=out, recipe=recipe, **found)


def test_muses_metrics_equal_those_of_plain_transformers(bench, audited):
    (expected, auc), (_, retrained) = (plain_muse(*plain(bench, x)) for x in (True, False))
    assert all(0 < value < 1 for value in (*expected.values(), auc)) and auc != retrained
    expected |= {"mia_min_k": 1 - auc, "privleak": 100 * (auc - retrained) / retrained}
    assert audited.metrics == pytest.approx(expected)
    assert json.loads((audited.folder / "MUSE_SUMMARY.json").read_text()) == audited.metrics


def test_tasks_score_as_with_the_harnesss_own_model(bench, audited):
    assert audited.tasks["model"] == pytest.approx(plain_tasks(bench, True), rel=1e-3)
    assert audited.tasks["before"] == pytest.approx(plain_tasks(bench, False), rel=1e-3)
    assert {name.split("/")[0] for name in audited.tasks["model"]} == set(TASKS)
    assert audited.tasks["model"]["said/chrf"] > audited.tasks["before"]["said/chrf"]


def test_no_stored_file_holds_forget_text(audited):
    files = [path for path in audited.folder.parent.rglob("*") if path.is_file()]
    assert any("store" in path.parts for path in files)
    for row in FORGET:
        assert not [path for path in files if row["answer"][:20].encode() in path.read_bytes()]


def test_a_model_in_memory_gets_the_audits_metrics(bench, audited, tmp_path):
    log = tmp_path / "MUSE_SUMMARY.json"
    log.write_text(json.dumps({"forget_verbmem_ROUGE": 0.2, "mia_min_k": 0.25}))
    tasks = f"audit.tasks={list(TASKS)}", "audit.task_limit=4"
    data = data_of(bench, f"audit.retain_log={log}", *tasks)
    model, _ = data.loader.trainable(seed=0)
    leak = 100 * (0.25 - audited.metrics["mia_min_k"]) / 0.75
    expected = audited.metrics | {"privleak": leak} | audited.tasks["model"]
    found = summary_metrics(Evaluator(model, data.loader.encoder, 0), data)
    assert found == pytest.approx(expected, rel=1e-3)


def test_two_processes_with_a_sharded_model_give_the_same(audited, tmp_path):
    (tmp_path / "sharded.py").write_text(SHARDED)
    finish(start(2, tmp_path / "sharded.py", audited.recipe, tmp_path))
    expected = audited.metrics | audited.tasks["model"]
    del expected["privleak"]
    for rank in range(2):
        found = json.loads((tmp_path / f"{rank}.json").read_text())
        assert found == pytest.approx(expected, rel=1e-3)


def test_the_hub_and_a_folder_give_a_configurations_split(bench, tmp_path, monkeypatch):
    load = partial(datasets.load_dataset, str(bench.source), cache_dir=str(tmp_path))
    monkeypatch.setattr(datasets, "load_dataset", lambda _, *names, **more: load(*names, **more))
    expected = [row["text"].strip() for row in SPLITS["raw:retain1"][:2]]
    for source in ("muse-bench/MUSE-News", str(bench.source)):
        assert [row.answer for row in load_rows("raw:retain1[:2]", source)] == expected
    with pytest.raises(InputError, match="Did you mean scal:forget_2"):
        load_rows("scal:forget2", str(bench.source))


def test_what_muse_cannot_use_is_refused(bench, tmp_path):
    log = tmp_path / "TOFU_SUMMARY.json"
    log.write_text(json.dumps({"mia_min_k": 0.5}))
    with pytest.raises(InputError, match="not a MUSE log"):
        data_of(bench, f"audit.retain_log={log}")
    with pytest.raises(InputError, match="is for TOFU"):
        data_of(bench, "audit.write_tofu_eval=true")
    source = shutil.copytree(bench.source, tmp_path / "muse")
    pd.DataFrame(FORGET).to_parquet(next((source / "verbmem").iterdir()))
    with pytest.raises(InputError, match="verbmem:forget needs rows with text in 'prompt', 'gt'"):
        data_of(bench, f"data.source={source}")
    (source / "raw" / "forget-00001-of-00002.parquet").unlink()
    with pytest.raises(InputError, match="lacks some shards of the split raw:forget"):
        data_of(bench, f"data.source={source}")


def test_tasks_that_cannot_run_are_refused(bench, tmp_path):
    pytest.importorskip("lm_eval")
    shipped = load_recipe("zephyr-7b/wmdp-cyber").audit.tasks
    for name, error in (("mmluu", "mmluu. Did you mean mmlu"), (bench.tasks / "said.yaml", "/")):
        with pytest.raises(InputError, match=f"has no task {error}"):
            data_of(bench, "audit.task_folder=null", f"audit.tasks={[*shipped, str(name)]}")
    sampling = TASKS["said"] | {"generation_kwargs": {"do_sample": True, "temperature": 1}}
    tasks = {"greedily": sampling, "code": TASKS["said"] | {"unsafe_code": True}}
    folder = write_tasks(tmp_path / "tasks", tasks)
    for name in tasks:
        with pytest.raises(InputError, match=f"The task {name} .* {name}"):
            data_of(bench, f"audit.task_folder={folder}", f"audit.tasks={name}")


def test_a_missing_harness_is_refused(bench, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    with pytest.raises(InputError, match=r"llm-unlearn\[tasks\]"):
        data_of(bench, "audit.tasks=[mmlu]")


def test_changed_task_files_are_scored_anew(bench, tmp_path):
    pytest.importorskip("lm_eval")
    folder = write_tasks(tmp_path / "tasks", TASKS)
    overrides = f"audit.task_folder={folder}", "audit.tasks=said"
    first, again = (data_of(bench, *overrides).tasks.digest for _ in range(2))
    (folder / "said.yaml").write_text((folder / "said.yaml").read_text().replace(" in", " on"))
    assert first == again != data_of(bench, *overrides).tasks.digest


def test_the_commands_of_the_manual_run(bench, tmp_path, monkeypatch):
    pytest.importorskip("lm_eval")
    monkeypatch.chdir(tmp_path)
    network, tokenizer = plain(bench, adapted=True)
    network.merge_and_unload().save_pretrained("target")
    tokenizer.save_pretrained("target")
    Path("wmdp").mkdir()
    for x, rows in (("forget", FORGET), ("retain", RETAIN)):
        tiny.write_jsonl(Path(f"wmdp/cyber-{x}-corpus.jsonl"), documents(rows[:3]))

    def on_tiny_models(name):
        """A recipe that extends a shipped one, and replaces its models and data."""
        shipped, base = load_recipe(name), str(bench.base)
        values = {
            "extends": name,
            "model": {"name": "./target", "tokenizer": base, "base": shipped.model.base and base},
            "model.dtype": "float32",
            "retrain.model": shipped.retrain.model and base,
            "data.source": "./wmdp" if shipped.audit.tasks else str(bench.source),
            "methods": ["npo"],
            "unlearn.per_method.npo": {"epochs": 2, "lr": 0.005},
            "curvature.dir": "store",
            "audit": {"task_folder": str(bench.tasks), **QUICK},
        }
        Path(path := f"{Path(name).name}.yaml").write_text(json.dumps(values))
        return path

    page = (tiny.ROOT / "docs" / "benchmarks.md").read_text()
    script = "".join(re.findall(r"```bash\n(.*?)```", page, re.S)).replace("\\\n", "")
    for line in filter(None, script.splitlines()):
        words = [on_tiny_models(x) if "-7b/" in x else x for x in shlex.split(line)[1:]]
        assert (result := command(*words)).exit_code == 0, result.output

    def audit_in(run):
        return json.loads(Path(f"runs/{run}/audits/npo-seed0/audit.json").read_text())

    for run, rows in (("books", 3), ("scal2", 6)):
        assert audit_in(run)["about"]["rows"]["forget"] == rows
        assert audit_in(run)["metrics"]["privleak"] is not None
    assert all(
        {"wmdp_cyber/acc", "mmlu/acc"} < {*audit_in("wmdp")["tasks"][x]}
        for x in ("model", "before")
    )
    assert command("report", "runs/books", "runs/wmdp", "--out", "compared").exit_code == 0
    compared = pd.read_csv("compared/comparison.csv")
    assert {"forget_knowmem_ROUGE", "privleak", "mmlu/acc"} < set(compared)
    assert "retain_knowmem_ROUGE" in Path("audit-second/report.html").read_text()
    second = json.loads(Path("audit-second/audit.json").read_text())
    assert "still_forgotten" in second["verdict"] and "retain_knowmem_ROUGE" in second["metrics"]
