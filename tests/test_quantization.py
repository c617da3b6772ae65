"""A base that bitsandbytes has quantised acts as its dequantised weights, in every command."""

import json

import pandas as pd
import pytest
import tiny
from launch import assert_same_weights
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import llm_unlearn
from llm_unlearn import InputError

bitsandbytes = pytest.importorskip("bitsandbytes")

SHAPE = {"hidden_size": 64, "head_dim": 16, "intermediate_size": 128}
KINDS = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "nested": {"load_in_4bit": True, "bnb_4bit_use_double_quant": True},
    "int8": {"load_in_8bit": True},
}


def checkpoints(root, kind):
    """A model, the same quantised, and that dequantised by bitsandbytes' own functions."""
    plain = tiny.save(root / "plain", **SHAPE)
    settings = BitsAndBytesConfig(**KINDS[kind])
    small = AutoModelForCausalLM.from_pretrained(plain, quantization_config=settings)
    dense, functions = tiny.network(**SHAPE), bitsandbytes.functional
    for name, weight in small.named_parameters():
        if hasattr(weight, "quant_state"):
            dense.get_parameter(name).data = functions.dequantize_4bit(weight, weight.quant_state)
        elif hasattr(weight, "SCB"):
            dense.get_parameter(name).data = functions.int8_vectorwise_dequant(weight, weight.SCB)
    for name, network in (("small", small), ("dense", dense)):
        network.save_pretrained(root / name)
        tiny.tokenizer().save_pretrained(root / name)
    return plain, root / "small", root / "dense"


@pytest.mark.parametrize("kind", KINDS)
def test_measure_and_export_use_the_dequantised_weights(world, tmp_path, kind):
    plain, *models = checkpoints(tmp_path, kind)
    settings = [*world.overrides, "finetune={epochs: 2, lr: 0.01}"]
    adapter = llm_unlearn.finetune(
        models[0], world.forget, tmp_path / "adapter", overrides=settings
    )
    small, dense, unquantised = (
        llm_unlearn.measure(model, world.forget, adapter=adapter, overrides=settings)["nll"]
        for model in (*models, plain)
    )
    assert small.tolist() == pytest.approx(dense.tolist(), abs=1e-4)
    assert (small - unquantised).abs().max() > 1e-3
    outs = [llm_unlearn.export(x, x.with_suffix(".merged"), adapter=adapter) for x in models]
    assert_same_weights(*outs)
    assert "quantization_config" not in json.loads((outs[0] / "config.json").read_text())


def test_a_run_with_model_quantization_equals_one_on_the_dequantised_weights(recipe, tmp_path):
    plain, _, dense = checkpoints(tmp_path, "nf4")
    settings = {"methods": ["erase"], "unlearn.per_method.erase": {"epochs": 1, "pace": 0.2}}
    settings |= {"audit": {"enabled": True, "max_new_tokens": 4, "relearning_epochs": 1}}
    settings |= {"finetune.lr": 0.002, "rank.scores": ["forecast", "leverage"]}
    models = {"name": str(plain), "quantization": "nf4"}, {"name": str(dense)}
    ours, theirs = (
        llm_unlearn.run(recipe, tmp_path / f"run{n}", overrides=settings | {"model": model})
        for n, model in enumerate(models)
    )
    assert_same_weights(*(run.folder / "unlearned/erase-seed0" for run in (ours, theirs)), 1e-4)
    pd.testing.assert_frame_equal(ours.scores, theirs.scores, rtol=1e-2, atol=1e-4)
    figures = [run.audits["erase, seed 0"]["figures"]["model"] for run in (ours, theirs)]
    assert figures[0] == pytest.approx(figures[1], rel=1e-2)


def test_a_quantised_gpt2_is_exported_in_its_own_layout(world, tmp_path):
    model, settings = tiny.save(tmp_path / "model", "gpt2"), ["model.quantization=nf4"]
    settings += [*world.overrides, "finetune.epochs=1"]
    adapter = llm_unlearn.finetune(model, world.forget, tmp_path / "adapter", overrides=settings)
    out = llm_unlearn.export(model, tmp_path / "out", adapter=adapter, overrides=settings)
    expected = llm_unlearn.measure(model, world.forget, adapter=adapter, overrides=settings)["nll"]
    found = llm_unlearn.measure(out, world.forget)["nll"]
    assert found.tolist() == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_loaded_qlora_model_is_measured_as_its_folders_are(world, tmp_path):
    _, small, _ = checkpoints(tmp_path, "nf4")
    adapter = llm_unlearn.finetune(small, world.forget, tmp_path / "adapter")
    loaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(small), adapter)
    found = llm_unlearn.measure(loaded, world.forget, tokenizer=tiny.tokenizer())
    assert found.equals(llm_unlearn.measure(small, world.forget, adapter=adapter))


@pytest.mark.parametrize(
    ("quantised", "settings", "message"),
    [
        ({"quant_method": "gptq", "bits": 4}, [], "quantised with gptq.*model.quantization=nf4"),
        (None, ["model.quantization=nf4", "model.shard=true"], "cannot be sharded"),
        (None, ["model.quantization=nf4", "lora.enabled=false"], "own weights"),
    ],
)
def test_what_cannot_work_is_refused(world, tmp_path, quantised, settings, message):
    model = tiny.save(tmp_path / "model", **{"quantization_config": quantised} if quantised else {})
    with pytest.raises(InputError, match=message):
        llm_unlearn.finetune(model, world.forget, tmp_path / "out", overrides=settings)
