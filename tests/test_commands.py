"""The single commands, and what they write, as plain transformers and peft see it."""

import shutil
import socket
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
import tiny
import torch
from launch import command, finish, start
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import llm_unlearn
from llm_unlearn import InputError
from llm_unlearn.data.tables import read_table

FORGETS = ["unlearn.lr=0.005", "unlearn.epochs=3"]


def request(world):
    return ["--model", world.model, "--forget", world.forget, "--retain", world.retain]


def plain_nll(model, tokenizer, record):
    chat = [{"role": "user", "content": record["question"]}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    today = prompt.split("Today Date: ")[1][:11]
    prompt = tokenizer.encode(prompt.replace(today, "10 Apr 2025"))
    answer = tokenizer.encode(record["answer"] + "<|eot_id|>")
    labels = torch.tensor([[-100] * len(prompt) + answer])
    return model(input_ids=torch.tensor([prompt + answer]), labels=labels).loss.item(), len(answer)


def test_measure_equals_transformers_loss_on_the_finetuned_adapter(world, tmp_path):
    out = tmp_path / "nll.csv"
    arguments = ["--model", world.model, "--adapter", world.adapter, "--data", world.forget]
    assert command("measure", *arguments, "--out", out, *world.overrides).exit_code == 0

    plain = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(world.model), world.adapter
    )
    tokenizer = AutoTokenizer.from_pretrained(world.adapter)
    nll, tokens = zip(
        *(plain_nll(plain, tokenizer, row) for row in tiny.records("forget_perturbed")[:5]),
        strict=True,
    )
    table = read_table(out)
    assert table.to_dict("list") == {
        "id": list("01234"),
        "nll": pytest.approx(nll, abs=1e-4),
        "tokens": list(tokens),
    }
    untrained = llm_unlearn.measure(world.model, world.forget, overrides=world.overrides)
    assert table["nll"].mean() < untrained["nll"].mean() - 2


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_without_an_adapter_the_result_is_a_merged_model_that_keeps_small_updates(
    world, tmp_path, monkeypatch, dtype
):
    """The same training from an equal, saved, fresh adapter must give the same logits."""
    settings = [*world.overrides, f"model.dtype={dtype}", "unlearn={method: npo, lr: 1e-4}"]
    tied = tiny.save(tmp_path / "tied", tie_word_embeddings=True)
    rounded = AutoModelForCausalLM.from_pretrained(tied, dtype=dtype)
    fresh = tiny.add_lora(rounded, 4, 8, "all-linear", seed=0)
    fresh.save_pretrained(tmp_path / "fresh")
    for out, adapter in (("merged", None), ("apart", tmp_path / "fresh")):
        llm_unlearn.unlearn(
            tied,
            world.forget,
            world.retain,
            out=tmp_path / out,
            adapter=adapter,
            strict=False,
            overrides=settings,
        )
    assert not (tmp_path / "merged" / "adapter_config.json").exists()
    ids = torch.arange(5, 30)[None]
    base = AutoModelForCausalLM.from_pretrained(tied)
    before = base(ids).logits
    apart = PeftModel.from_pretrained(base, tmp_path / "apart")(ids).logits
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")(ids).logits
    torch.testing.assert_close(merged, apart, atol=1e-4, rtol=0)
    assert (merged - before).abs().max() > 1e-3

    monkeypatch.setattr(torch.cpu, "get_capabilities", {"avx512_bf16": True}.copy)
    auto, exact = (
        llm_unlearn.measure(tmp_path / "merged", world.forget, overrides={"model.dtype": name})
        for name in ("auto", "float32")
    )
    assert auto.equals(exact)


@pytest.mark.parametrize(
    ("settings", "status", "said"),
    [
        (FORGETS, 0, "forget NLL"),
        (["unlearn.lr=1e-7", "--no-strict"], 0, "FORGOT NOTHING"),
        (["unlearn.lr=1e-7", "--strict"], 3, "FORGOT NOTHING"),
        (["unlearn.lr=1e-7"], 3, "FORGOT NOTHING"),
        (["unlearn.lr=0.3"], 3, "COLLAPSED"),
        (["unlearn.lr=1e30"], 1, "not finite"),
    ],
)
def test_unlearn_says_how_it_went(world, tmp_path, settings, status, said):
    arguments = [*request(world), "--adapter", world.adapter, "--out", tmp_path / "out"]
    result = command("unlearn", *arguments, "--method", "graddiff", *world.overrides, *settings)
    assert (result.exit_code, said in result.output) == (status, True)
    assert ("WARNING" in result.stderr) == (said.isupper() and status == 0)
    assert (tmp_path / "out").exists() == (status != 1)


def test_an_adapters_own_template_wins(world, tmp_path):
    adapter = shutil.copytree(world.adapter, tmp_path / "adapter")
    (adapter / "chat_template.jinja").write_text("{{ raise_exception('the own one') }}")
    with pytest.raises(InputError, match="the own one"):
        llm_unlearn.measure(world.model, world.forget, adapter=adapter)


def test_an_adapter_on_a_tied_head_is_refused_or_left_unmerged(world, tmp_path):
    tied = tiny.save(tmp_path / "tied", tie_word_embeddings=True)
    with pytest.raises(InputError, match="output head"):
        llm_unlearn.finetune(
            tied, world.forget, tmp_path / "a", overrides=["lora.targets=[lm_head]"]
        )

    config = LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    theirs = get_peft_model(AutoModelForCausalLM.from_pretrained(tied), config)
    theirs.save_pretrained(tmp_path / "theirs")
    found = llm_unlearn.measure(
        tied, world.forget, adapter=tmp_path / "theirs", overrides=world.overrides
    )
    expected, _ = plain_nll(theirs, tiny.tokenizer(), tiny.records("forget_perturbed")[0])
    assert found["nll"][0] == pytest.approx(expected, abs=1e-4)


def test_nothing_touches_the_network(world, tmp_path, monkeypatch):
    attempts = []

    def refuse(*arguments):
        attempts.append(arguments)
        raise OSError("offline")

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    adapter = llm_unlearn.finetune(world.model, world.forget, tmp_path / "adapter")
    assert len(llm_unlearn.measure(world.model, world.forget, adapter=adapter)) == 5
    assert attempts == []


def test_a_gated_model_is_explained(world, tmp_path, monkeypatch):
    class Gate(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Gate) as hub:
        Thread(target=hub.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        given = ["--model", "some/model", "--data", world.forget, "--out", tmp_path / "nll.csv"]
        said = finish(start(1, "-m", "llm_unlearn", "measure", *given), succeeds=False)
        hub.shutdown()
    assert "401" in said
    assert "accept its licence" in said
    assert "Traceback" not in said


def test_models_that_would_give_wrong_numbers_are_refused(world, tmp_path):
    def refused(message, model, adapter=None):
        with pytest.raises(InputError, match=message):
            llm_unlearn.measure(model, world.forget, adapter=adapter)

    refused("is an adapter", world.adapter)
    refused("no adapter_config.json", world.model, world.model)
    refused("does not fit", tiny.save(tmp_path / "flat", num_hidden_layers=1), world.adapter)
    refused("was trained on", tiny.save(tmp_path / "wide", hidden_size=64), world.adapter)
    refused("tokens that the model lacks", tiny.save(tmp_path / "mute", vocab_size=300))
    refused("made for other weights", tiny.save(tmp_path / "twin", seed=1), world.adapter)
    refused("looks at later tokens", tiny.save(tmp_path / "bert", "bert"))
    config = tiny.AutoConfig.from_pretrained(tiny.save(tmp_path / "cut"), num_hidden_layers=1)
    config.save_pretrained(tmp_path / "cut")
    refused("configuration leaves out", tmp_path / "cut")
    (tmp_path / "cut" / "config.json").write_text("{")
    refused("Could not (read the configuration|load the tokenizer)", tmp_path / "cut")
    tiny.network().save_pretrained(tmp_path / "bare")
    refused("tokenizer", tmp_path / "bare")
    weights = tiny.save(tmp_path / "torn") / "model.safetensors"
    save_file({k: v.clone() for k, v in load_file(weights).items() if "head" not in k}, weights)
    refused("lacks the weights 'lm_head.weight'", tmp_path / "torn")


def test_inputs_and_strangers_files_are_never_overwritten(world, tmp_path):
    common = ["unlearn", *request(world), "--adapter", world.adapter, *world.overrides, "--out"]
    assert "would overwrite the input" in command(*common, world.adapter).stderr
    assert command(*common, tmp_path / "out").exit_code == 0
    (tmp_path / "out" / "notes.txt").write_text("mine")
    result = command(*common, tmp_path / "out", "seed=1")
    assert (result.exit_code, "'notes.txt'" in result.stderr) == (2, True)
    assert (tmp_path / "out" / "notes.txt").read_text() == "mine"

    finetuned = shutil.copytree(world.adapter, tmp_path / "finetuned")
    assert "the result of finetune" in command(*common, finetuned).stderr
    (tmp_path / "split.csv").write_text("question,answer\na,b\n")
    arguments = ["--model", world.model, "--data", "split", f"data.source={tmp_path}"]
    assert (
        "would overwrite" in command("measure", *arguments, "--out", tmp_path / "split.csv").stderr
    )


def test_run_prints_the_correlations_and_the_rows_at_risk(recipe, tmp_path):
    result = command("run", recipe, "--out", tmp_path / "run")
    top = read_table(tmp_path / "run" / "ranking.csv").iloc[0]
    line = read_table(tmp_path / "run" / "correlations.csv").iloc[0]
    assert f"{line.spearman:.2f} [{line.ci_low:.2f}, {line.ci_high:.2f}]" in result.stdout
    assert top["question"][:60] in result.stdout
    assert "took" in result.stderr


def test_help_and_recipe_errors_load_no_heavy_library():
    script = """
import sys
from llm_unlearn.cli import main
for arguments in (["--help"], ["run", "quickstart", "--out", "unused", "sed=1"]):
    try:
        main(arguments)
    except SystemExit as stop:
        print("status", stop.code)
print("loaded", sorted({"torch", "pandas", "datasets", "transformers"} & set(sys.modules)))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.endswith("status 0\nstatus 2\nloaded []\n")
    assert result.stderr == "Error: Unknown key sed. Did you mean seed?\n"
