"""A GPU gives the CPU's numbers. These tests need no download and no `datasets`."""

import json
from copy import deepcopy

import pandas as pd
import pytest
import tiny
import torch
from launch import assert_same_weights, finish, start
from stand_ins import LLAMA_1B
from transformers import AutoModelForCausalLM, LlamaConfig

from llm_unlearn.curvature.fitting import KINDS
from llm_unlearn.data.tables import read_table
from llm_unlearn.model.adapter import Adapter, add_lora
from llm_unlearn.model.forward import row_nll
from llm_unlearn.model.generation import generate
from llm_unlearn.model.loading import prepare
from llm_unlearn.training.loop import train
from llm_unlearn.training.phases import finetuning

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("gpus", [1, 2])
def test_a_run_on_gpus_equals_one_on_the_cpu(recipe, tmp_path, gpus):
    if torch.cuda.device_count() < gpus:
        pytest.skip(f"needs {gpus} GPUs")
    settings = ["rank.scores=[forecast,leverage]", "finetune.lr=0.002", "unlearn.lr=0.002"]
    settings += ["methods=[erase,npo]", "audit={enabled: true, max_new_tokens: 4}"]
    run = ["-m", "llm_unlearn", "run", recipe, *settings, "--out"]
    cpu, gpu = tmp_path / "cpu", tmp_path / "gpu"
    for process in [start(1, *run, cpu), start(gpus, *run, gpu, on_gpu=True)]:
        finish(process)
    assert '"device": "cuda"' in (gpu / "manifest.json").read_text()
    for stage in ("original", "retrained/seed0", "unlearned/erase-seed0", "unlearned/npo-seed0"):
        assert_same_weights(cpu / stage, gpu / stage, 1e-3)
    for name in ("scores.csv", "shifts.csv"):
        tables = [
            read_table(out / name).drop(columns="blame", errors="ignore") for out in (cpu, gpu)
        ]
        pd.testing.assert_frame_equal(*tables, rtol=1e-2, atol=1e-3)
    ours, theirs = (json.loads((out / "audits.json").read_text()) for out in (gpu, cpu))
    for name, audit in theirs.items():
        assert ours[name]["figures"]["model"] == pytest.approx(audit["figures"]["model"], abs=0.02)


# With a process group of one, FSDP still gathers, frees and reduces every layer.
IN_A_GROUP = """
import sys, torch, llm_unlearn
torch.distributed.init_process_group("nccl", f"file://{sys.argv[2]}.group", world_size=1, rank=0)
llm_unlearn.run(*sys.argv[1:3], overrides=sys.argv[3:])
torch.distributed.destroy_process_group()
"""


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("lora", ["true", "false"])
def test_sharding_on_a_gpu_changes_nothing(recipe, tmp_path, lora, dtype):
    settings = [f"lora.enabled={lora}", f"model.dtype={dtype}", "methods=[erase,graddiff_kl]"]
    settings += ["finetune.lr=0.001", "unlearn.lr=0.001", "checkpoint_seconds=1"]
    settings += ["unlearn.per_method.erase={epochs: 1, pace: 0.2}"]
    settings += ["audit={enabled: true, methods: [erase], max_new_tokens: 4, relearning_epochs: 1}"]
    outs = {shard: tmp_path / shard for shard in ("false", "true")}
    for process in [
        start(1, "-c", IN_A_GROUP, recipe, out, *settings, f"model.shard={shard}", on_gpu=True)
        for shard, out in outs.items()
    ]:
        finish(process)
    tables = [read_table(out / "shifts.csv") for out in outs.values()]
    pd.testing.assert_frame_equal(*tables, rtol=0, atol=1e-3 if dtype == "float32" else 0.1)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(("kind", "changes"), [shape[:2] for shape in tiny.SHAPES])
def test_replayed_graphs_train_as_plain_passes_do(kind, changes, recompute):
    # Batches of several lengths, some in two parts, and some too long for a graph.
    rows, ends = tiny.examples(400, longest=40), []
    for uses_graphs in (False, True):
        network = add_lora(tiny.network(kind, **changes).cuda(), 2, 4, "all-linear", seed=0)
        adapter, model = Adapter(network), prepare(network, 1700, recompute)
        model.uses_graphs = uses_graphs
        sizes = (8, 30, 100)
        train(model, adapter, [finetuning(rows[: 3 * n], 1, 1e-3, n, seed=0) for n in sizes])
        ends.append(adapter.gradient())
    assert (ends[0] - ends[1]).norm() < 1e-2 * ends[0].norm()


@pytest.mark.parametrize(("kind", "changes"), [shape[:2] for shape in tiny.SHAPES])
def test_replies_on_a_gpu_are_those_on_the_cpu(kind, changes):
    network, prompts = tiny.network(kind, **changes), [row.ids * 2 for row in tiny.examples(3)]
    cpu, gpu = (
        generate(prepare(deepcopy(network).to(device)), prompts, [0], [12] * 3)
        for device in ("cpu", "cuda")
    )
    assert gpu == cpu


def test_a_1b_llama_in_bfloat16_packs_trains_and_gives_curvature():
    with torch.device("cuda"):
        network = AutoModelForCausalLM.from_config(LlamaConfig(**LLAMA_1B), dtype=torch.bfloat16)
    network = add_lora(network, 16, 32, "all-linear", seed=0)
    adapter, model = Adapter(network), prepare(network, recompute=True)
    model.uses_graphs = True
    rows = tiny.examples(32, longest=200)
    assert model.packs_up_to > 200
    before = row_nll(model, rows)
    with torch.no_grad():  # a live autograd graph from another stream would break the capture
        plain = torch.stack([-tiny.plain_logp(network, row).mean() for row in rows[:4]])
    torch.testing.assert_close(before[:4], plain.cpu(), atol=0.05, rtol=0)

    train(model, adapter, [finetuning(rows, epochs=3, lr=1e-3, batch_size=8, seed=0)])
    assert row_nll(model, rows).mean() < before.mean() - 1
    curvature = KINDS["kfac"].bind(model, adapter, KINDS["kfac"].fit(model, adapter, rows, 256))
    filtered = curvature.filter(adapter.gradient()[None], 10)
    assert 0 < filtered.norm() < adapter.gradient().norm()
