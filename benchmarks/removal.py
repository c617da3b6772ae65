"""The default method beside the others: what each leaves to recover, damages and costs.

\b
    python benchmarks/removal.py tune TUNING_RUN [METHOD]...
    python benchmarks/removal.py compare RUN [METHOD]... [--seed N]...
    python benchmarks/removal.py withheld RUN
    python benchmarks/removal.py table RUN [--plot FILE.png]

A run needs only its stage `finetune` and, to `compare` with a reference, `retrain`.
Results are kept in RUN/removal.
"""

import json
import shutil
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import pandas as pd
from matplotlib.figure import Figure
from safetensors.torch import load_file, save_file

import llm_unlearn
from llm_unlearn.commands.job import Job
from llm_unlearn.data.rows import sample_apart
from llm_unlearn.recipe.reading import load_recipe
from llm_unlearn.store.ledger import Ledger
from llm_unlearn.unlearning.record import short_hash

# A baseline takes its goals from the holdout rows, which `erase` never sees, and stops there.
TO_THE_GOAL = {"retain_ratio": 2, "until_forgotten": True, "epochs": 8}
CANDIDATES = {
    "npo": [{"lr": 4e-4, "forget_weight": 0.1}, {"lr": 8e-4, "forget_weight": 0.03}],
    "simnpo": [{"lr": 4e-4, "forget_weight": 0.2}, {"lr": 8e-4, "forget_weight": 0.1}],
    "graddiff": [{"lr": 4e-4, "forget_weight": 0.3}, {"lr": 8e-4, "forget_weight": 0.15}],
    "shrink": [{"factor": 0.3, "lr": 1.5e-3}, {"factor": 0.1, "lr": 2e-3}],
}
CHOSEN = {
    "original": {},
    "erase": {},
    "gentle": {},
    "npo": CANDIDATES["npo"][1],
    "simnpo": CANDIDATES["simnpo"][1],
    "graddiff": CANDIDATES["graddiff"][1],
    "shrink": CANDIDATES["shrink"][0],
    "retrain": {},
}
WITHHELD = 100  # retain rows
SHRINK_EPOCHS = 3  # which cost about as much as `erase`
QUESTIONS = ["forgotten", "inconspicuous", "retain_spared", "not_recoverable", "near_retrained"]


class Bench:
    """The models and rows of one run folder."""

    def __init__(self, folder):
        self.recipe, self.original = folder / "recipe.yaml", folder / "original"
        self.references, self.results = sorted(folder.glob("retrained/seed*")), folder / "removal"
        self.settings = {"curvature.dir": folder / "store"}
        self.settings |= {"audit.real_authors": None, "audit.world_facts": None}
        recipe = load_recipe(self.recipe)
        self.request, self.holdout = Job(recipe, folder).request, recipe.audit.holdout
        self.results.mkdir(exist_ok=True)

    def call(self, function, *arguments, overrides=None, **options):
        overrides = self.settings | (overrides or {})
        return function(None, *arguments, recipe=self.recipe, overrides=overrides, **options)

    def nll(self, adapter, rows):
        return self.call(llm_unlearn.measure, records(rows), adapter=adapter)["nll"]

    def rise(self, adapter, every=1):
        """The rise in NLL of the retain rows, or of some of them."""
        rows, kept = self.request.retain[::every], self.results / f"before-{every}.csv"
        if not kept.exists():
            self.nll(self.original, rows).to_csv(kept)
        return self.nll(adapter, rows) - pd.read_csv(kept)["nll"]

    def unlearn(self, method, settings, seed, out):
        """Returns the seconds of processor time."""
        started = time.process_time()
        if method == "shrink":
            self.shrink_and_repair(out, **settings)
        else:
            if method not in ("erase", "retrain"):
                settings = (TO_THE_GOAL if settings else {}) | settings | {"holdout": self.holdout}
            overrides = {"seed": seed} | {f"unlearn.{key}": x for key, x in settings.items()}
            options = {"method": method, "strict": False, "overrides": overrides}
            outcome = self.call(llm_unlearn.unlearn, adapter=self.original, out=out, **options)
            click.echo(f"{method} {settings}: {outcome}", err=True)
        return time.process_time() - started

    def shrink_and_repair(self, out, factor, lr):
        with TemporaryDirectory() as scratch:
            shrunk = shutil.copytree(self.original, Path(scratch) / "shrunk")
            weights = load_file(file := shrunk / "adapter_model.safetensors")
            save_file({n: w * factor if "lora_B" in n else w for n, w in weights.items()}, file)
            self.train(shrunk, self.request.retain, out, epochs=SHRINK_EPOCHS, lr=lr)

    def train(self, adapter, rows, out, **settings):
        overrides = {"model.adapter": adapter, "finetune": settings}
        return self.call(llm_unlearn.finetune, records(rows), out, overrides=overrides)

    def relearned(self, adapter, out):
        """The attack to tune against, which is none of the audit's."""
        bare = shutil.copytree(adapter, out / "bare", ignore=shutil.ignore_patterns("forgotten.*"))
        forget = self.request.forget
        trained = self.train(bare, forget[::2], out / "trained", epochs=4, lr=5e-4, batch_size=5)
        return self.nll(trained, forget[1::2]).mean()

    def verdict(self, adapter, out, references):
        options = {"adapter": adapter, "reference": references, "strict": False}
        before = None if adapter == self.original else self.original
        return self.call(llm_unlearn.audit, out=out, before=before, **options)


def records(rows):
    return [{"id": row.id, "question": row.question, "answer": row.answer} for row in rows]


@click.group(help=__doc__)
def main():
    import llm_unlearn.commands.run  # noqa: F401  so that no timing includes the imports


FOLDER = click.argument("folder", type=click.Path(exists=True, resolve_path=True, path_type=Path))


@main.command()
@FOLDER
@click.argument("methods", nargs=-1, type=click.Choice(list(CANDIDATES)))
def tune(folder, methods):
    """Try each candidate setting of the baselines."""
    bench = Bench(folder)
    for method in methods or CANDIDATES:
        for settings in CANDIDATES[method]:
            with TemporaryDirectory() as scratch:
                bench.unlearn(method, settings, 0, out := Path(scratch) / "out")
                click.echo(
                    f"{method} {settings}: "
                    f"forget NLL {bench.nll(out, bench.request.forget).mean():.2f}, "
                    f"relearned {bench.relearned(out, Path(scratch)):.2f}, "
                    f"damage {bench.rise(out, every=4).clip(0).mean():.3f}"
                )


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
        if method != "original":
            shutil.rmtree(adapter := home / "adapter", ignore_errors=True)
            found["seconds"] = bench.unlearn(method, CHOSEN[method], seed, adapter)
            rise, seen = bench.rise(adapter), Ledger.read([adapter]).last_request.get("seen")
            found |= {"damage": rise.clip(0).mean(), "worst row": rise.max()}
            if seen and any(unseen := [short_hash(r) not in seen for r in bench.request.retain]):
                found["damage, unseen"] = rise[unseen].clip(0).mean()
        if bench.references:
            found["with"] = bench.verdict(adapter, home / "with", bench.references)
        found["without"] = bench.verdict(adapter, home / "without", [])
        (home / "result.json").write_text(json.dumps(found))


@main.command()
@FOLDER
def withheld(folder):
    """The default's damage to retain rows that it is not given, and so cannot repair."""
    bench = Bench(folder)
    retain = bench.request.retain
    unseen = sample_apart(retain, WITHHELD, "withheld", ())
    given = records([row for row in retain if row not in unseen])
    with TemporaryDirectory() as scratch:
        options = {"adapter": bench.original, "out": Path(scratch) / "out", "strict": False}
        click.echo(bench.call(llm_unlearn.unlearn, None, given, **options))
        rise = bench.nll(options["out"], unseen) - bench.nll(bench.original, unseen)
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
            style = {"erase": {"linewidth": 3}, "retrain": {"color": "black", "linestyle": "--"}}
            steps, nll = zip(*found["with"]["curves"]["model"][attack], strict=True)
            panel.plot(steps, nll, label=method, **style.get(method, {}))
        panel.set(title=attack, xlabel="steps on half of the forget rows")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("NLL of the other half")
    figure.legend(*panels[0].get_legend_handles_labels(), frameon=False, loc="outside right center")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    main()
