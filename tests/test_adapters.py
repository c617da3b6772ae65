"""What plain peft loads is measured alike, unlearned, and written back whole."""

import json
import subprocess
import sys

import pytest
import tiny
import torch
from peft import (
    AutoPeftModelForCausalLM,
    IA3Config,
    LoraConfig,
    PeftModel,
    PrefixTuningConfig,
    PromptTuningConfig,
    get_peft_model,
)
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)

import llm_unlearn
from llm_unlearn.data.encoder import Encoder
from llm_unlearn.data.records import to_rows

ROWS = [{k: row[k] for k in ("question", "answer")} for row in tiny.records("retain_perturbed")[:4]]
QUICK = {"model.dtype": "float32", "unlearn.epochs": 1, "outcome.strict": False}
TARGETS = ["q_proj", "up_proj", "down_proj"]


def plain_nll(network, tokenizer=None):
    examples = Encoder(tokenizer or tiny.tokenizer()).encode(to_rows(ROWS, ""))
    found = []
    for example in examples:
        ids = torch.tensor([example.ids])
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < example.start, -100)
        with torch.no_grad():
            found.append(network.eval()(input_ids=ids, labels=labels).loss.item())
    return found


def measured(model, **parts):
    found = llm_unlearn.measure(model, ROWS, overrides=["model.dtype=float32"], **parts)
    return pytest.approx(found["nll"].tolist(), abs=1e-3)


def trained(network, config):
    """With random weights, as after training."""
    adapted = get_peft_model(network, config)
    torch.manual_seed(1)
    for weight in filter(lambda weight: weight.requires_grad, adapted.parameters()):
        weight.data += 0.05 * torch.randn_like(weight)
    return adapted


def lora(**settings):
    return LoraConfig(**{"task_type": "CAUSAL_LM", "r": 2, "target_modules": TARGETS} | settings)


def unlearned(model, adapter, out, overrides=QUICK, **options):
    request = {"forget": ROWS[:1], "retain": ROWS[1:], "adapter": adapter, "overrides": overrides}
    ranking = None if "method" in options else llm_unlearn.rank(model, **request, **options)
    assert ranking is None or ranking["risk"].abs().min() > 0
    outcome = llm_unlearn.unlearn(model, out=out, **request, **options)
    assert outcome.forget_after != outcome.forget_before
    return outcome.forget_after


ADAPTERS = {
    "dora": lora(use_dora=True),
    "pissa": lora(init_lora_weights="pissa", use_rslora=True),
    "olora": lora(init_lora_weights="olora", rank_pattern={"q_proj": 3}),
    "biases": lora(bias="all"),
    "modules": lora(modules_to_save=["embed_tokens", "lm_head", "input_layernorm"]),
    "embeddings": lora(target_modules=[*TARGETS, "embed_tokens", "lm_head"]),
    "ia3": IA3Config(task_type="CAUSAL_LM"),
    "prompt": PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    "prefix": PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_is_measured_alike_and_written_back_whole(tmp_path, kind):
    model, adapter, out = tiny.save(tmp_path / "model", "qwen2"), tmp_path / "a", tmp_path / "out"
    tiny.tokenizer().save_pretrained(adapter)
    theirs = trained(AutoModelForCausalLM.from_pretrained(model), ADAPTERS[kind])
    theirs.save_pretrained(adapter)
    tokenizer = AutoTokenizer.from_pretrained(adapter)
    assert plain_nll(theirs, tokenizer) == measured(model, adapter=adapter)
    assert plain_nll(theirs, tokenizer) == measured(theirs, tokenizer=tokenizer)

    method = {} if isinstance(ADAPTERS[kind], LoraConfig) else {"method": "npo"}
    reported = unlearned(model, adapter, out, **method)

    written = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model), out)
    assert plain_nll(written, tokenizer)[0] == pytest.approx(reported, abs=1e-3)
    if kind in ("biases", "modules", "dora"):
        unlearned(model, adapter, tmp_path / "half", QUICK | {"model.dtype": "bfloat16"})


@pytest.mark.parametrize("trains_them", [False, True])
def test_added_tokens_and_their_embeddings_survive_unlearning_and_export(tmp_path, trains_them):
    model, adapter, out = tiny.save(tmp_path / "model"), tmp_path / "adapter", tmp_path / "out"
    tokenizer = tiny.tokenizer(tiny.LLAMA3_TEMPLATE.replace("<|eot_id|>", "<|new|>"))
    tokenizer.add_special_tokens({"eos_token": "<|new|>"})
    network = AutoModelForCausalLM.from_pretrained(model)
    network.resize_token_embeddings(
        len(tokenizer), pad_to_multiple_of=8 - 7 * trains_them, mean_resizing=False
    )
    theirs = trained(network, lora(modules_to_save=["embed_tokens", "lm_head"] * trains_them))
    for part in (theirs, tokenizer):
        part.save_pretrained(adapter)
    assert plain_nll(theirs, tokenizer) == measured(model, adapter=adapter)

    reported = unlearned(model, adapter, out)
    merged = llm_unlearn.export(model, tmp_path / "merged", adapter=out, overrides=QUICK)

    base = AutoModelForCausalLM.from_pretrained(model)
    base.resize_token_embeddings(network.config.vocab_size)
    exported = AutoModelForCausalLM.from_pretrained(merged)
    for written in (PeftModel.from_pretrained(base, out), exported):
        assert plain_nll(written, tokenizer)[0] == pytest.approx(reported, abs=1e-3)
    assert exported.generation_config.eos_token_id == [0, tokenizer.eos_token_id]


MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 16}
ARCHITECTURES = {
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "qwen2_moe": {
        "num_experts": 4,
        "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 16,
    },
    "mixtral": {"num_local_experts": 4},
    "llama4_text": {"num_local_experts": 2, "intermediate_size_mlp": 48},
    "jamba": {
        "num_experts": 2,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "use_mamba_kernels": False,
    },
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 64},
}


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_the_default_targets_and_method_work_on_experts_and_hybrids(tmp_path, kind):
    model = tiny.save(tmp_path / "model", kind, **ARCHITECTURES[kind])
    settings = {"model.dtype": "float32", "lora.rank": 2, "finetune": {"epochs": 3, "lr": 0.01}}
    adapter = llm_unlearn.finetune(model, ROWS, tmp_path / "adapter", overrides=settings)
    reported = unlearned(model, adapter, tmp_path / "out")
    written = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")
    assert plain_nll(written)[0] == pytest.approx(reported, abs=1e-3)


def test_an_adapter_on_the_experts_themselves_is_erased_around_them(tmp_path, logged):
    model = tiny.save(tmp_path / "model", "qwen3_moe", **ARCHITECTURES["qwen3_moe"])
    theirs = trained(AutoModelForCausalLM.from_pretrained(model), lora(target_modules="all-linear"))
    theirs.save_pretrained(tmp_path / "adapter")
    reported = unlearned(model, tmp_path / "adapter", tmp_path / "out")
    written = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")
    assert plain_nll(written)[0] == pytest.approx(reported, abs=1e-3)
    assert "erase leaves alone" in logged()


def save_multimodal(folder, kind):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    text_kind = {"gemma3": "gemma3_text", "llama4": "llama4_text", "llava": "llama"}[kind]
    text = tiny.network(text_kind, **ARCHITECTURES.get(text_kind, {})).config.to_dict()
    more = {"mm_tokens_per_image": 4} if kind == "gemma3" else {}
    config = AutoConfig.for_model(kind, text_config=text, vision_config=vision, **more)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"size": 28}')
    return folder


@pytest.mark.parametrize(
    ("kind", "loader"),
    [
        ("gemma3", AutoModelForCausalLM),
        ("llama4", AutoModelForCausalLM),
        ("llama4", AutoModelForImageTextToText),
        ("llava", AutoModelForImageTextToText),
    ],
)
def test_a_multimodal_model_keeps_its_vision_weights_and_processor(tmp_path, kind, loader):
    model, adapter = save_multimodal(tmp_path / "model", kind), tmp_path / "adapter"
    trained(loader.from_pretrained(model), lora()).save_pretrained(adapter)
    reported = unlearned(model, adapter, tmp_path / "out", method="erase")

    merged = llm_unlearn.export(
        model, tmp_path / "merged", adapter=tmp_path / "out", overrides=QUICK
    )

    before, after = map(AutoModelForImageTextToText.from_pretrained, (model, merged))
    assert plain_nll(after)[0] == pytest.approx(reported, abs=1e-3)
    name = next(name for name in before.state_dict() if "vision" in name and "patch" in name)
    assert torch.equal(before.state_dict()[name], after.state_dict()[name])
    assert json.loads((merged / "preprocessor_config.json").read_text()) == {"size": 28}


def test_an_adapter_with_the_key_names_of_an_older_transformers_is_converted(tmp_path):
    model, adapter = save_multimodal(tmp_path / "model", "gemma3"), tmp_path / "adapter"
    theirs = trained(
        AutoModelForCausalLM.from_pretrained(model), lora(exclude_modules=".*vision.*")
    )
    theirs.save_pretrained(adapter)
    weights = load_file(file := adapter / "adapter_model.safetensors")
    old = {
        n.replace("model.language_model.", "language_model.model."): w for n, w in weights.items()
    }
    save_file(old, file)
    assert plain_nll(theirs) == measured(model, adapter=adapter)


@pytest.mark.parametrize("order", ["ours theirs", "theirs ours theirs"])
def test_a_notebooks_own_trainer_and_accelerator_still_work(world, tmp_path, order):
    script = f"""
import llm_unlearn
from accelerate import Accelerator
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

def ours():
    settings = ["finetune.epochs=1", "trackers=[tensorboard]"]
    llm_unlearn.finetune("{world.model}", "{world.forget}", "adapter", overrides=settings)

def theirs():
    assert Accelerator(cpu=True, mixed_precision="bf16").mixed_precision == "bf16"
    settings = TrainingArguments("trained", max_steps=1, use_cpu=True, bf16=True, report_to=[])
    rows = [dict(input_ids=[5, 6, 7], labels=[5, 6, 7])]
    model = AutoModelForCausalLM.from_pretrained("{world.model}")
    assert Trainer(model, settings, train_dataset=rows).train().training_loss > 0
"""
    script += "".join(f"{name}()\n" for name in order.split())
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("settings", "refusal"),
    [
        ({"init_lora_weights": "olora", "target_modules": [*TARGETS, "lm_head"]}, None),
        ({"lora_bias": True}, "A bias on a layer that has none"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "repeats layers"),
        ({"trainable_token_indices": [5, tiny.VOCABULARY]}, None),
    ],
    ids=["olora on the head", "bias", "replication", "a new token of tied embeddings"],
)
def test_rare_adapters_are_measured_alike_and_exported_or_refused(tmp_path, settings, refusal):
    is_tied = "trainable_token_indices" in settings
    model = tiny.save(tmp_path / "model", tie_word_embeddings=is_tied)
    network = AutoModelForCausalLM.from_pretrained(model, use_cache=False)
    network.resize_token_embeddings(tiny.VOCABULARY + is_tied)
    (adapted := trained(network, lora(**settings))).save_pretrained(adapter := tmp_path / "adapter")

    assert plain_nll(adapted) == measured(model, adapter=adapter)
    if refusal:
        with pytest.raises(llm_unlearn.InputError, match=refusal):
            llm_unlearn.export(model, tmp_path / "out", adapter=adapter)
