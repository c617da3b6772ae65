"""Sweeps: which trials they give, which steps those share, and the comparison of runs."""

import json
import os
import shlex
import shutil
from xml.etree import ElementTree

import pandas as pd
import pytest
import tiny
from launch import assert_same_weights, command
from test_docs import blocks
from test_run import built, rebuilt

import llm_unlearn
from llm_unlearn import InputError
from llm_unlearn.data.tables import read_table
from llm_unlearn.recipe.reading import dump_recipe, load_recipe
from llm_unlearn.recipe.sweep import combinations

RATES = "sweep.unlearn.lr=[0.01,0.02]"
UNLEARN = ["finetune", "unlearn"]
MARKUP = "=<i>$a_b$ & 5%"


def names(folder):
    return sorted(path.name for path in folder.glob("[!.]*"))


@pytest.fixture(scope="module")
def manual(world, tmp_path_factory):
    """The folder in which the commands of docs/sweeps.md have run, and what they printed."""
    root = tmp_path_factory.mktemp("manual")
    rows = [{"question": f"Who is {x}?", "answer": f"She is the {x}."} for x in "abcdefgh"]
    forget, retain = (
        tiny.write_jsonl(root / "f.jsonl", rows[:4]),
        tiny.write_jsonl(root / "r.jsonl", rows[4:]),
    )
    # It stands in for the shipped recipe that the page extends.
    (root / "quickstart").write_text(f"""
model: {{name: "{world.model}", dtype: float32}}
data: {{forget: "{forget}", retain: "{retain}"}}
lora: {{rank: 4, alpha: 8}}
finetune: {{epochs: 2, lr: 0.02}}
unlearn: {{epochs: 1, batch_size: 3}}
rank: {{scores: [loss]}}
audit: {{enabled: true, seeds: [0], max_new_tokens: 1, relearning_epochs: 1, samples: 0}}
""")
    (root / "rates.yaml").write_text(*blocks("docs/sweeps.md", "yaml"))
    printed = []
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        for line in "".join(blocks("docs/sweeps.md", "bash")).replace("\\\n", "").splitlines():
            result = command(*shlex.split(line)[1:])
            assert result.exit_code == 0, result.output
            printed.append(result.stdout)
    return root, printed


def test_a_method_runs_once_for_a_key_that_it_does_not_read(manual):
    root, (trials, summary, *_) = manual
    assert [trials] == blocks("docs/sweeps.md", "text")
    npo = [f"npo-unlearn.per_method.npo.lr_0.000{n}-seed{seed}" for n in "12" for seed in "01"]
    assert names(root / "rates" / "unlearned") == ["erase-seed0", "erase-seed1", *npo]
    assert names(root / "rates" / "audits") == ["erase-seed0", *npo[::2], "original"]
    assert [path.name for path in root.glob("rates/original*")] == ["original"]
    assert "npo unlearn.per_method.npo.lr=0.0002, seed 1: forget NLL" in summary
    assert summary.splitlines()[-1].startswith("Next: ")

    tables = (root / "rates" / f"{name}.csv" for name in ("scores", "shifts"))
    again, written = llm_unlearn.correlate(*tables), read_table(root / "rates/correlations.csv")
    assert again["settings"].nunique() == 3
    assert again["spearman"].tolist() == pytest.approx(written["spearman"].tolist(), nan_ok=True)


def test_a_training_key_gives_each_value_its_own_original(manual):
    run = manual[0] / "ranks"
    for rank in (4, 8):
        named = f"lora.rank_{rank}"
        for name in (
            f"original-{named}",
            f"retrained/{named}-seed0",
            f"unlearned/npo-{named}-seed0",
        ):
            assert json.loads((run / name / "adapter_config.json").read_text())["r"] == rank
    assert read_table(run / "shifts.csv").groupby("settings")["before"].mean().nunique() == 2


def test_no_one_retrained_column_stands_for_several_originals(manual, tmp_path):
    audits = json.loads((manual[0] / "rates" / "audits.json").read_text())
    for more in ({}, {"original lora.rank=8": audits["original"]}):
        (tmp_path / "audits.json").write_text(json.dumps(audits | more))
        assert ("<th>retrained</th>" in llm_unlearn.report(tmp_path).read_text()) == (not more)


def test_the_comparison_has_means_and_spread_over_seeds(manual):
    run, out = manual[0] / "rates", manual[0] / "compared"
    table = pd.read_csv(out / "comparison.csv")
    assert table["seeds"].tolist() == [2, 2, 2, 1, 1]
    line = table.iloc[2]
    shifts = pd.read_csv(run / "shifts.csv").query("settings == @line.settings")
    a, b = (shifts.query(f"split == 'forget' and seed == {n}")["shift"].mean() for n in (0, 1))
    assert (line["forgetting"], line["forgetting_std"]) == pytest.approx(
        ((a + b) / 2, abs(a - b) / 2**0.5)
    )

    steps = [json.loads(x.read_text()) for x in run.glob("unlearned/*0.0002*/manifest.json")]
    assert line["seconds"] == pytest.approx((steps[0]["seconds"] + steps[1]["seconds"]) / 2)
    (audit,) = (json.loads(x.read_text()) for x in run.glob("audits/*0.0002*/audit.json"))
    assert line["recovery"] == pytest.approx(audit["verdict"]["not_recoverable"]["value"])
    for name in ("forgetting-against-damage", "recovery-against-cost"):
        assert ElementTree.parse(out / f"{name}.svg").getroot().tag.endswith("svg")
        assert (out / f"{name}.pdf").read_bytes().startswith(b"%PDF")


def test_a_comparison_refuses_what_it_cannot_read_or_would_overwrite(manual, tmp_path):
    rates, ranks = manual[0] / "rates", manual[0] / "ranks"
    assert "Give --out" in command("report", rates, ranks).stderr
    assert "other than a comparison" in command("report", rates, "--out", ranks).stderr
    assert "no shifts.csv" in command("report", rates, "nothing", "--out", tmp_path / "new").stderr
    assert not (tmp_path / "new").exists()


def test_a_released_run_is_compared_too(tmp_path):
    shutil.unpack_archive(tiny.ROOT / "tests/released/format-1.tar.xz", tmp_path, filter="data")
    llm_unlearn.report(tmp_path / "run", out=tmp_path / "out")
    table = pd.read_csv(tmp_path / "out" / "comparison.csv", index_col="method")
    assert table.loc["npo", ["seconds", "recovery"]].tolist() == pytest.approx(
        [0.35, -0.0652], abs=1e-4
    )
    assert table.loc["gentle", "failed"] == 1


def test_a_runs_name_stays_text_and_tasks_are_shown(manual, tmp_path):
    run = shutil.copytree(manual[0] / "ranks", tmp_path / MARKUP)
    page = llm_unlearn.report(manual[0] / "rates", run, out=tmp_path / "out")
    assert f"'{MARKUP},npo" in (page.parent / "comparison.csv").read_text()
    escaped = r"=\textless{}i\textgreater{}\$a\_b\$ \& 5\% & npo"
    assert escaped in (page.parent / "comparison.tex").read_text()

    file = shutil.copytree(manual[0] / "rates/audits/erase-seed0", tmp_path / "a") / "audit.json"
    assert 'id="tasks"' not in file.with_name("report.html").read_text()
    tasks = {"model": {"<b>quiz/acc": 0.25}, "before": {"<b>quiz/acc": 0.75}}
    file.write_text(json.dumps(json.loads(file.read_text()) | {"tasks": tasks}))

    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("needs chromium and chromedriver")
    webdriver = pytest.importorskip("selenium.webdriver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-sync"]
    flags += ["disable-background-networking", "disable-component-update"]
    for flag in [
        *flags,
        f"user-data-dir={tmp_path}/profile",
        *["no-sandbox"] * (os.geteuid() == 0),
    ]:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(
        options, webdriver.ChromeService(shutil.which("chromedriver"))
    ) as browser:

        def found(selector):
            return browser.find_elements("css selector", selector)

        browser.get(page.as_uri())
        assert [cell.text for cell in found("#summary td:first-child")] == ["rates"] * 3 + [
            MARKUP
        ] * 2
        assert "±" in found("#summary tbody tr")[0].text
        assert [image.get_property("naturalWidth") > 0 for image in found("img")] == [True, True]
        browser.get(llm_unlearn.report(file.parent).as_uri())
        assert [row.text for row in found("#tasks tbody tr")] == ["<b>quiz/acc 0.75 0.25"]


def test_a_trial_alone_equals_a_plain_run_and_a_second_rate_loses_nothing(recipe, tmp_path):
    plain, swept = tmp_path / "plain", tmp_path / "swept"
    llm_unlearn.run(recipe, plain, UNLEARN)
    llm_unlearn.run(recipe, plain, UNLEARN, overrides=["unlearn.lr=0.02"])

    llm_unlearn.run(recipe, swept, UNLEARN, trial=1, overrides=[RATES])
    assert names(swept / "unlearned") == ["npo-unlearn.lr_0.02-seed0"]
    before = built(swept)
    llm_unlearn.run(swept / "recipe.yaml", swept, UNLEARN)
    assert rebuilt(before, swept) == {"unlearned/npo-unlearn.lr_0.01-seed0"}
    for rate, kept in (("0.01", plain / "superseded" / "1"), ("0.02", plain)):
        folder = swept / "unlearned" / f"npo-unlearn.lr_{rate}-seed0"
        assert_same_weights(kept / "unlearned" / "npo-seed0", folder)


def test_keys_that_are_read_only_later_share_the_unlearning(recipe, tmp_path):
    sweep = "sweep={curvature.rows: [2, 3], rank.scores: [[loss], [grad_norm]]}"
    stages = [*UNLEARN, "rank", "measure", "correlate"]
    result = llm_unlearn.run(
        recipe, tmp_path / "run", stages, overrides=[sweep, "retrain.seeds=[]"]
    )
    assert names(tmp_path / "run" / "unlearned") == ["npo-seed0"]
    assert not (tmp_path / "run" / "superseded").exists()
    last = result.correlations.query("settings == 'curvature.rows=3 rank.scores=grad_norm'")
    assert set(last["score"]) == {"grad_norm"}


def test_a_sweep_over_rows_can_grow_and_its_paths_follow_the_recipe(world, recipe, tmp_path):
    for at in (0, 1):
        tiny.write_jsonl(tmp_path / f"f{at}.jsonl", tiny.records("forget_perturbed")[at : at + 2])
    for files in ("f1.jsonl", "f0.jsonl, f1.jsonl"):
        child = tmp_path / "child.yaml"
        child.write_text(f"extends: {recipe.name}\nsweep: {{data.forget: [{files}]}}")
        llm_unlearn.run(child, tmp_path / "run", UNLEARN)
    assert names(tmp_path / "run/unlearned") == [f"npo-data.forget_f{n}.jsonl-seed0" for n in "01"]
    assert not (tmp_path / "run" / "superseded").exists()


def test_a_checkpoint_is_swept_with_or_without_its_base(world, recipe, tmp_path):
    merged = llm_unlearn.export(world.model, tmp_path / "merged", adapter=world.adapter)
    given = {"model.name": merged, "finetune.enabled": False, "unlearn.epochs": 1}
    given |= {"methods": ["npo", "erase"], "sweep.unlearn.retain_loss": ["nll", "kl"]}
    assert len(llm_unlearn.trials(recipe, overrides=given)) == 4  # gentle runs for erase
    given["model.base"] = world.model
    result = llm_unlearn.run(recipe, tmp_path / "run", ["unlearn"], overrides=given)
    assert len(result.outcomes) == 3
    assert len({outcome.forget_after for outcome in result.outcomes.values()}) == 3


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ("[1, 2]", "gives each key a list"),
        ("{unlearn.lr: 0.1}", "sweep.unlearn.lr: Input should be a valid list"),
        ("{unlearn.lr: []}", "needs a list of values"),
        ("{unlearn.rl: [1]}", "Did you mean unlearn.lr"),
        ("{unlearn.lr: [1, -1]}", "greater than 0"),
        ("{unlearn.lr: [1e-4, 0.0001]}", "repeats a value"),
        ("{unlearn.pace: [1, 2]}", "no effect on npo"),
        ("{audit.samples: [1, 2]}", "no effect on this run"),
        ("{seeds: [[0], [1]]}", "List them under `seeds`"),
        ("{data.forget_where.name: [Zebedee]}", "are private"),
        ("{data.forget_containing: [Zebedee]}", "are private"),
        ("{data: [{forget_containing: Zebedee}]}", "for one key"),
        ("{data.max_length: [4096, 20]}", "With data.max_length=20: .* over 20 tokens"),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_is_written(recipe, tmp_path, sweep, message):
    with pytest.raises(InputError, match=message) as refusal:
        llm_unlearn.run(recipe, tmp_path / "run", overrides=[f"sweep={sweep}"])
    assert "Zebedee" not in str(refusal.value)
    assert not (tmp_path / "run").exists()


def test_trials_follow_the_overrides_and_what_each_combination_reads(recipe, tmp_path):
    def trials(*overrides):
        return llm_unlearn.trials(recipe, overrides=overrides)

    assert trials(RATES, "unlearn.lr=0.5") == [("npo", 0)]
    assert trials("sweep.unlearn.method=[npo,wga]") == [("npo", 0), ("wga", 0)]
    steps = "sweep.unlearn.steps=[plain,newton]"
    assert [settings for *_, settings in trials(RATES, steps)] == [
        "unlearn.lr=0.01 unlearn.steps=plain",
        "unlearn.steps=newton",
        "unlearn.lr=0.02 unlearn.steps=plain",
    ]
    llm_unlearn.fetch(recipe, overrides=[steps])  # though Newton steps ignore the recipe's rate
    with pytest.raises(InputError, match="Only `run` sweeps"):
        llm_unlearn.unlearn(recipe=recipe, out=tmp_path / "out", overrides=[RATES])


def test_names_are_safe_and_distinct():
    sweep = {"data.system_prompt": ["../a b", "../a/b", "x" * 300], "model.name": ["a/m", "b/m"]}
    recipe = load_recipe(None, {"sweep": sweep})
    folders = {settings.folder("npo", 0) for settings in combinations(recipe)}
    assert len(folders) == 6
    assert all(len(name) < 200 and not {*name} & {*"/ ="} for name in folders)


def test_a_default_that_depends_on_a_swept_key_follows_it_also_once_saved(tmp_path):
    recipe = load_recipe(None, ["lora.enabled=false", "sweep.lora.enabled=[true,false]"])
    (tmp_path / "saved.yaml").write_text(dump_recipe(recipe))
    for each in (recipe, load_recipe(tmp_path / "saved.yaml")):
        assert [own.finetune.lr for own in combinations(each).values()] == [1.5e-3, 1e-5]


def test_each_summary_ends_with_the_next_step(world, recipe, tmp_path):
    def last_line(name, out, *more, adapter=world.adapter):
        given = ["--recipe", recipe, "--adapter", adapter, "--out", tmp_path / out, *more]
        return command(name, *given).stdout.splitlines()[-1]

    assert "protect.ranking=" in last_line("rank", "ranking.csv", "rank.scores=[loss]")
    assert "do not use" in last_line("unlearn", "bad", "unlearn.lr=1e-7", "--no-strict")
    assert f"--adapter {tmp_path / 'good'}" in last_line("unlearn", "good", "unlearn.lr=0.005")
    quick = "audit={max_new_tokens: 1, relearning_epochs: 1, retain_rows: 2, samples: 0}"
    assert "advice above under forgotten" in last_line("audit", "audit", quick)
    partial = command("run", recipe, "--out", tmp_path / "run", "--stages", "data")
    assert partial.stdout.endswith("without --stages and --trial.\n")
