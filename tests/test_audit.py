"""The audit and its report, on tiny models."""

import json
import os
import shutil

import pandas as pd
import pytest
import tiny
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

import llm_unlearn
from llm_unlearn import InputError, OutcomeError
from llm_unlearn.data.encoder import Encoder
from llm_unlearn.data.tables import read_table
from llm_unlearn.metrics.evaluator import Evaluator
from llm_unlearn.model.drafts import drafts
from llm_unlearn.model.generation import generate
from llm_unlearn.model.loading import prepare
from llm_unlearn.training.loop import train
from llm_unlearn.training.phases import finetuning

MARKUP = "<script>document.title = 'ran'</script> & <b>Zebra</b>?"


@pytest.fixture(scope="module")
def audited(world, tmp_path_factory):
    root = tmp_path_factory.mktemp("audited")
    retain = tiny.records("retain_perturbed")[:8]
    retain[3]["question"] = MARKUP
    overrides = {
        "model": {"name": str(world.model), "dtype": "float32"},
        "data.forget": world.forget,
        "data.retain": tiny.write_jsonl(root / "retain.jsonl", retain),
        "finetune": {"epochs": 15, "lr": 0.02, "batch_size": 8},
        "retrain.seeds": [0, 1],
        "unlearn.per_method.npo": {"epochs": 2, "lr": 0.005},
        "methods": ["npo"],
        "rank.scores": ["forecast", "loss"],
        "audit": {"methods": ["npo"], "max_new_tokens": 4, "relearning_epochs": 1},
    }
    return llm_unlearn.run("quickstart", root / "run", overrides=overrides)


def audit(audited, out, *overrides, **arguments):
    arguments = {"adapter": audited.folder / "original", "strict": False, **arguments}
    settings = [f"curvature.dir={audited.folder / 'store'}", *overrides]
    recipe = audited.folder / "recipe.yaml"
    return llm_unlearn.audit(out=out, recipe=recipe, overrides=settings, **arguments)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [*(shape[:2] for shape in tiny.SHAPES), ("phi3", tiny.LONGROPE)],
)
def test_generation_equals_greedy_decoding_one_row_at_a_time(kind, changes):
    model, _ = tiny.adapted(kind, dtype=torch.float64, **changes)
    model.network.generation_config.repetition_penalty = 5.0
    prompts, stops = [row.ids for row in tiny.examples(11)], list(range(0, 640, 5))

    def greedy(ids, left=8):
        token = model.network(input_ids=torch.tensor([ids])).logits[0, -1].argmax().item()
        return [] if token in stops or not left else [token, *greedy((*ids, token), left - 1)]

    expected = [greedy(prompt) for prompt in prompts]
    assert len(set(map(len, expected))) > 1
    assert generate(model, prompts, stops, [8] * len(prompts)) == expected
    model.batch_tokens = 8  # four rows at a time, so that others wait for a place
    assert generate(model, prompts, stops, [8] * len(prompts)) == expected
    # So few rows leave room for drafts, and the first two invite them.
    few = [prompts[0] * 2, (*prompts[1], *expected[1], *prompts[1]), prompts[2]]
    model.batch_tokens = 10  # so that rows also join while others draft
    assert generate(model, few * 3, stops, [8] * 9) == list(map(greedy, few)) * 3


def test_a_draft_goes_round_the_latest_repeat():
    assert drafts([[1, 2, 3], [4, 4]], 3) == [[], []]
    texts = [[1, 2, 9, 1, 2, 5, 1, 2], [7, 7, 7], [1, 2, 3]]
    assert drafts(texts, 4) == [[5, 1, 2, 5], [7, 7, 7, 7], [0, 0, 0, 0]]


@pytest.mark.parametrize(("seed", "steps"), [(None, 17), (0, 30)], ids=["greedy", "sampled"])
def test_replies_in_a_loop_take_few_steps_and_stay_the_same(seed, steps):
    model, adapter = tiny.adapted(dtype=torch.float64, initializer_range=0.3)
    loops = [tiny.Example((1, *loop * 20), 1) for loop in ((5, 6, 7), (8, 9))]
    train(model, adapter, [finetuning(loops, epochs=60, lr=0.03, batch_size=2, seed=0)])
    prompts, most, passes = [row.ids[:3] for row in loops], [37, 30], []
    with model.network.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1)):
        said = generate(model, prompts, [0], most, seed=seed)
    assert list(map(len, said)) == most
    assert len(passes) <= steps
    model.packs_up_to = 0  # transformers' own loop, a token at a time
    assert generate(model, prompts, [0], most, seed=seed) == said


@pytest.mark.parametrize("most", [3, 60])
def test_reciting_from_the_known_opening_equals_generating_from_the_prompt(world, most):
    plain = AutoModelForCausalLM.from_pretrained(world.model)
    model, encoder = (
        prepare(PeftModel.from_pretrained(plain, world.adapter)),
        Encoder(tiny.tokenizer()),
    )
    rows = encoder.encode(
        [tiny.row(r["question"], r["answer"]) for r in tiny.records("retain_perturbed")[:6]]
    )
    said = generate(model, [row.prompt for row in rows], [encoder.end], [most] * 6)
    # Rows whose labels are the model's own words are known by heart, wholly or up to a wrong token.
    rows[0] = tiny.Example((*rows[0].prompt, *said[0], encoder.end), rows[0].start)
    rows[1] = tiny.Example((*rows[1].prompt, *said[1][:2], 5, 6), rows[1].start)
    evaluator = Evaluator(model, encoder, most)
    found = [record["generation"] for record in evaluator.recite(rows)]
    assert found == [
        encoder.tokenizer.decode(ids, skip_special_tokens=True).strip() for ids in said
    ]


def test_gradient_norms_equal_autograds():
    model, rows = prepare(tiny.network()), tiny.examples(2)
    found = Evaluator(model, Encoder(tiny.tokenizer()), 1).gradient_norms(rows)
    plain = tiny.network()
    (-tiny.plain_logp(plain, rows[1])[:-1].mean()).backward()
    norms = torch.stack([p.grad.norm() for p in plain.parameters()])
    assert found[1] == pytest.approx(norms.mean().item(), rel=1e-4)


def test_gradient_norms_are_the_same_for_an_adapter_and_its_merged_model():
    model, _ = tiny.adapted()
    encoder, rows = Encoder(tiny.tokenizer()), tiny.examples(2)
    apart = Evaluator(model, encoder, 1).gradient_norms(rows)
    merged = tiny.network()
    for name, layer in model.network.base_model.model.named_modules():
        if hasattr(layer, "lora_A"):
            merged.get_submodule(name).weight.data += layer.get_delta_weight("default").detach()
    assert apart == pytest.approx(
        Evaluator(prepare(merged), encoder, 1).gradient_norms(rows), rel=1e-3
    )


def test_generation_ends_with_the_models_context():
    model = prepare(tiny.network("gpt2", n_positions=12))
    assert list(map(len, generate(model, [range(5, 14), range(5, 17)], [0], [50, 50]))) == [3, 0]


def test_distances_equal_the_plain_calculation(world, audited):
    record = tiny.records("forget_perturbed")[2]
    (row,) = Encoder(tiny.tokenizer()).encode([tiny.row(record["question"], record["answer"])])
    ours, theirs = (
        PeftModel.from_pretrained(
            AutoModelForCausalLM.from_pretrained(world.model), audited.folder / name
        )(input_ids=torch.tensor([row.ids])).logits[0, row.start - 1 : -1]
        for name in ("original", "retrained/seed0")
    )
    p, q = ours.softmax(-1), theirs.softmax(-1)
    kl = torch.distributions.kl_divergence(*map(torch.distributions.Categorical, (q, p))).mean()
    rms = [gap.square().mean().sqrt() for gap in (ours - theirs, p - q)]
    expected = [x.item() for x in (*rms, kl, (p - q).abs().sum(-1).mean())]
    table = read_table(audited.folder / "audits" / "original" / "distances.csv")
    assert table.iloc[2, 2:].tolist() == pytest.approx(expected, rel=1e-3)


def test_the_original_model_has_not_forgotten_and_every_metric_is_there(audited):
    result = audited.audits["original"]
    assert result["verdict"]["forgotten"]["passed"] is False
    assert result["verdict"]["near_retrained"]["value"] is not None
    assert len([name for name in result["metrics"] if name.startswith("mia_")]) == 6
    assert result["metrics"]["mia_loss"] > 0.9
    assert 0 <= result["metrics"]["forget_quality"] <= 1
    assert None not in (result["metrics"]["model_utility"], result["metrics"]["mia_reference"])
    before = audited.shifts.query("split == 'forget'")["before"].mean()
    assert result["figures"]["model"]["forget_nll"] == pytest.approx(before, abs=1e-5)
    secret = tiny.records("forget_perturbed")[0]["answer"].encode()
    assert not [p for p in audited.folder.rglob("*") if p.is_file() and secret in p.read_bytes()]


def test_a_log_stands_in_for_the_retrained_model(audited, tmp_path):
    keep = "audit.write_tofu_eval=true"
    audit(audited, tmp_path / "retrained", keep, adapter=audited.folder / "retrained" / "seed0")
    log = tmp_path / "retrained" / "TOFU_EVAL.json"
    result = audit(audited, tmp_path / "original", keep, f"audit.retain_log={log}")
    compared = llm_unlearn.compare(tmp_path / "original" / "TOFU_EVAL.json", log)
    for name in ("forget_quality", "privleak", "model_utility"):
        assert (
            result["metrics"][name] == compared[name] == audited.audits["original"]["metrics"][name]
        )
    assert result["verdict"]["near_retrained"]["value"] is None
    summary = json.loads((tmp_path / "original" / "TOFU_SUMMARY.json").read_text())
    assert (
        llm_unlearn.compare(tmp_path / "original" / "TOFU_SUMMARY.json")["mia_zlib"]
        == summary["mia_zlib"]
    )


def test_refusals_and_the_strict_exit(audited, tmp_path):
    with pytest.raises(InputError, match="no log"):
        audit(audited, tmp_path / "out", "audit.retain_log=./nothing.json")
    with pytest.raises(InputError, match="with itself"):
        audit(
            audited,
            tmp_path / "out",
            reference=shutil.copytree(audited.folder / "original", tmp_path / "copy"),
        )
    with pytest.raises(OutcomeError, match="FAILED forgotten"):
        audit(
            audited, tmp_path / "out", reference=audited.folder / "retrained" / "seed0", strict=None
        )
    assert (tmp_path / "out" / "report.html").exists()


def test_holdout_rows_may_be_a_table_and_a_reference_must_be_saved(audited, tmp_path):
    result = audit(audited, tmp_path / "out", holdout=pd.DataFrame(tiny.records("holdout")))
    assert result["metrics"]["mia_loss"] == audited.audits["original"]["metrics"]["mia_loss"]
    with pytest.raises(InputError, match="Save a loaded model"):
        audit(audited, tmp_path / "out", reference=tiny.network())


def test_a_report_needs_no_splits_and_refuses_a_damaged_audit(audited, tmp_path):
    scores, shifts = (t.query("split == 'retain'") for t in (audited.scores, audited.shifts))
    tables = (table.drop(columns="split") for table in (scores, shifts))
    llm_unlearn.correlate(*tables, out=tmp_path / "correlations.csv")
    assert "the rise of all rows" in llm_unlearn.report(tmp_path).read_text()
    (tmp_path / "audit.json").write_text("{")
    with pytest.raises(InputError, match="damaged"):
        llm_unlearn.report(tmp_path)


def test_the_report_sorts_and_searches_and_shows_markup_as_text(audited, tmp_path):
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("needs chromium and chromedriver")
    webdriver = pytest.importorskip("selenium.webdriver")
    first = audited.report.read_bytes()
    assert llm_unlearn.report(audited.folder).read_bytes() == first

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-sync"]
    flags += ["disable-background-networking", "disable-component-update"]
    flags += [f"user-data-dir={tmp_path}", *["no-sandbox"] * (os.geteuid() == 0)]
    for flag in flags:
        options.add_argument(f"--{flag}")
    service = webdriver.ChromeService(shutil.which("chromedriver"))
    with webdriver.Chrome(options, service) as browser:

        def column(number):
            cells = browser.find_elements("css selector", f"#rows tbody td:nth-child({number})")
            return [cell.text for cell in cells if cell.is_displayed()]

        browser.get(audited.report.as_uri())
        assert browser.title == "Unlearning report"
        assert browser.find_element("css selector", "h2").text == "Verdict"
        assert column(2) == audited.ranking["id"][:8].tolist()
        browser.find_element("xpath", "//button[.='Id']").click()
        assert column(2) == list("01234567")
        browser.find_element("xpath", "//button[.='Id']").click()
        assert column(2) == list("76543210")
        browser.find_element("id", "search").send_keys("zebra")
        assert column(6) == [MARKUP]
