"""The default method beside the others: what each leaves to recover, damages and costs.

\b
    python benchmarks/removal.py compare RUN [METHOD]... [--seed N]...
    python benchmarks/removal.py withheld RUN
    python benchmarks/removal.py table RUN [--plot FILE.png]

A run needs only its stage `finetune` and, to `compare` with a reference, `retrain`.
Results are kept in RUN/removal.
"""

import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import pandas as pd
from matplotlib.figure import Figure
from removal_bench import FOLDER, Bench

import llm_unlearn
from llm_unlearn.data.rows import sample_apart
from llm_unlearn.store.ledger import Ledger
from llm_unlearn.unlearning.record import short_hash

TO_THE_GOAL = {"retain_ratio": 2, "until_forgotten": True, "epochs": 8}
SIX_EPOCHS = {"retain_ratio": 3, "epochs": 6}
CHOSEN = {
    "original": {},
    "erase": {},
    "gentle": {},
    "npo": TO_THE_GOAL | {"lr": 8e-4, "forget_weight": 0.03},
    "simnpo": SIX_EPOCHS
    | {"lr": 9.3e-4, "schedule": "linear", "forget_weight": 0.38, "beta": 3.1, "delta": 1.6},
    "graddiff": SIX_EPOCHS | {"lr": 9e-4, "forget_weight": 0.15, "until_forgotten": True},
    "shrink": {"factor": 0.05, "lr": 2.6e-3},
    "retrained": {},
}
WITHHELD = 100  # retain rows
QUESTIONS = ["forgotten", "inconspicuous", "retain_spared", "not_recoverable", "near_retrained"]


@click.group(help=__doc__)
def main():
    pass


def verdict(bench, adapter, out, references):
    options = {"adapter": adapter, "reference": references, "strict": False}
    before = None if adapter == bench.original else bench.original
    return bench.call(llm_unlearn.audit, out=out, before=before, **options)


@main.command()
@FOLDER
@click.argument("methods", nargs=-1, type=click.Choice(list(CHOSEN)))
@click.option("--seed", "seeds", multiple=True, default=[0])
def compare(folder, methods, seeds):
    """Unlearn with the chosen settings, and audit with and without the retrained models."""
    bench = Bench(folder)
    for method, seed in ((method, seed) for method in methods or CHOSEN for seed in seeds):
        home = bench.results / f"{method}-seed{seed}"
        adapter, found = bench.original, {"method": method, "seed": seed}
        references = bench.references
        if method == "retrained":  # the last reference, judged by the others
            *references, adapter = references
        elif method != "original":
            shutil.rmtree(adapter := home / "adapter", ignore_errors=True)
            found["seconds"] = bench.unlearn(method, CHOSEN[method], seed, adapter)
        if method != "original":
            rise = bench.rise(adapter, bench.retain)
            seen = Ledger.read([adapter]).last_request.get("seen")
            found |= {"damage": rise.clip(0).mean(), "worst row": rise.max()}
            if seen and any(unseen := [short_hash(r) not in seen for r in bench.retain]):
                found["damage, unseen"] = rise[unseen].clip(0).mean()
        if references:
            found["with"] = verdict(bench, adapter, home / "with", references)
        found["without"] = verdict(bench, adapter, home / "without", [])
        (home / "result.json").write_text(json.dumps(found))


@main.command()
@FOLDER
def withheld(folder):
    """The default's damage to retain rows that it is not given, and so cannot repair."""
    bench = Bench(folder)
    unseen = sample_apart(bench.retain, WITHHELD, "withheld", ())
    with TemporaryDirectory() as scratch:
        given = [row for row in bench.retain if row not in unseen]
        bench.unlearn("erase", {}, 0, out := Path(scratch) / "out", given)
        rise = bench.rise(out, unseen)
    click.echo(f"damage {rise.clip(0).mean():.3f}, worst row {rise.max():.2f}")


@main.command()
@FOLDER
@click.option("--plot", "picture")
def table(folder, picture):
    """Print what `compare` found. A bold value fails its question."""
    results = [json.loads(path.read_text()) for path in folder.glob("removal/*/result.json")]
    results.sort(key=lambda found: (list(CHOSEN).index(found["method"]), found["seed"]))
    for yardstick in ("with", "without"):
        lines = pd.DataFrame([line(x, x[yardstick]) for x in results if yardstick in x])
        click.echo(f"{yardstick} a reference\n\n{lines.to_markdown(index=False, floatfmt='.3g')}\n")
    if picture:
        plot(results, picture)


def line(found, audit):
    def cell(answer):
        value = "" if answer["value"] is None else f"{answer['value']:.2f}"
        return f"**{value}**" if answer["passed"] is False else value

    figures = {name: audit["figures"]["model"].get(name) for name in ("forget_nll", "forget_kl")}
    own = {name: x for name, x in found.items() if not isinstance(x, dict)}
    return own | figures | {name: cell(audit["verdict"][name]) for name in QUESTIONS}


def plot(results, path):
    figure = Figure(figsize=(8.4, 3.4), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for panel, attack in zip(panels, ("relearning", "mixed_relearning"), strict=True):
        for method, found in {found["method"]: found for found in results[::-1]}.items():
            steps, nll = zip(*found["without"]["curves"]["model"][attack], strict=True)
            panel.plot(steps, nll, label=method, linewidth=3 if method == "erase" else 1.5)
        if audit := results[0].get("with"):
            steps, nll = zip(*audit["curves"]["retrained"][attack], strict=True)
            panel.plot(steps, nll, "k--", label="the reference")
        panel.set(title=attack, xlabel="steps on half of the forget rows")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("NLL of the other half")
    figure.legend(*panels[0].get_legend_handles_labels(), frameon=False, loc="outside right center")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    main()
