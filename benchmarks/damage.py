"""The default method's damage beside the others', from a finished run of tofu-small.

    python benchmarks/damage.py RUN_FOLDER [--extra NAME]... [--plot FILE.png]

Each extra is one more unlearning, with seed 0, whose shifts are kept in RUN_FOLDER/extras.
"""

from dataclasses import replace
from pathlib import Path

import click
import pandas as pd
from matplotlib.figure import Figure

from llm_unlearn.data.rows import sample
from llm_unlearn.data.tables import read_table, write_table
from llm_unlearn.model.forward import row_nll
from llm_unlearn.recipe.reading import load_recipe
from llm_unlearn.commands.job import Job
from llm_unlearn.commands.measure import row_keys, stored_scores
from llm_unlearn.unlearning.runner import Planner
from llm_unlearn.model.loader import ModelLoader
from llm_unlearn.training.loop import train
from llm_unlearn.unlearning.config import Unlearning

# As many rows a step as the default, its goals and stop rule, and as many steps as it may take.
MATCHED = {"retain_ratio": 2, "until_forgotten": True, "epochs": 6}
EXTRAS = {
    "control": Unlearning.of("gentle", epochs=5),
    "withheld": Unlearning.of("gentle"),
    "graddiff-matched": Unlearning.of("graddiff", **MATCHED, lr=4e-4, forget_weight=0.3),
    "npo-matched": Unlearning.of("npo", **MATCHED, lr=4e-4, forget_weight=0.05),
    "simnpo-matched": Unlearning.of("simnpo", **MATCHED, lr=4e-4, forget_weight=0.2),
}
WITHHELD = 100


def withheld_rows(job):
    """The last in the order from which the curvature takes the first."""
    return sample(job.request.retain, len(job.request.retain))[-WITHHELD:]


def extra(job, name):
    """`control` trains on retain rows only, and `withheld` never sees `withheld_rows`."""
    loader = ModelLoader(job.recipe, replace(job.source, adapter=str(job.home / "original")))
    planner = Planner(job, loader, "unlearn")
    table, cut = row_keys(job), len(planner.forget)
    rows = planner.forget + planner.retain
    before = stored_scores(job, loader, "measure", loader.frozen).nll
    if name == "withheld":
        gone = set(withheld_rows(job))
        planner.retain = loader.examples([r for r in job.request.retain if r not in gone])
        table = table[
            [r in gone or r in job.request.forget for r in job.request.forget + job.request.retain]
        ]
    objective = planner.objective(EXTRAS[name], 0, before[:cut])
    if name == "control":
        update = replace(objective.update, aims=objective.update.aims[1:])
        objective = replace(objective, terms=objective.terms[1:], update=update, stops={})
    steps = len(train(*planner.loaded, objective, name))
    after = row_nll(planner.loaded[0], [rows[at] for at in table.index], "measure")
    return table.assign(method=name, seed=0, steps=steps, shift=after - before[list(table.index)])


def undrawn_by_npo(job, shifts):
    """The withheld rows that a seed's NPO batches happened not to draw."""
    plan, request = job.unlearning("npo"), job.request
    planner = Planner(job, ModelLoader(job.recipe, job.source), "unlearn")
    for seed, rows in shifts[shifts["method"] == "npo"].groupby("seed"):
        batches = planner.objective(plan, seed, None).terms[1].batches
        drawn = {request.retain[row].id for batch in batches for row in batch}
        ids = {row.id for row in withheld_rows(job)} - drawn
        yield rows[(rows["split"] == "forget") | rows["id"].isin(ids)].assign(method="npo-withheld")


def summary(rows):
    forget, retain = (rows.loc[rows["split"] == x, "shift"] for x in ("forget", "retain"))
    return pd.Series(
        {
            "forgetting": forget.mean(),
            "damage": retain.clip(lower=0).mean(),
            "worst 5%": retain.nlargest(max(1, len(retain) // 20)).mean(),
            "mean shift": retain.mean(),
        }
    )


def plot(runs, path):
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    panel = figure.subplots()
    for method, rows in runs.groupby("method", sort=False):
        if not ("withheld" in method or method == "control"):
            marker = "x" if "matched" in method else "o"
            panel.scatter(rows["forgetting"], rows["damage"], label=method, marker=marker)
    panel.set(xlabel="forgetting: mean rise in forget NLL", ylabel="damage", yscale="log")
    panel.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside right center")
    figure.savefig(path, dpi=120)


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.option("--extra", "extras", multiple=True, type=click.Choice(list(EXTRAS)))
@click.option("--plot", "picture")
def main(folder, extras, picture):
    job = Job(load_recipe(folder / "recipe.yaml"), folder)
    for name in extras:
        write_table(extra(job, name), folder / "extras" / f"{name}.csv")
    shifts = read_table(folder / "shifts.csv")
    more = map(read_table, sorted(folder.glob("extras/*.csv")))
    shifts = pd.concat([shifts, *more, *undrawn_by_npo(job, shifts)], ignore_index=True)
    runs = shifts.groupby(["method", "seed"], sort=False).apply(summary).reset_index()
    click.echo(runs.to_markdown(index=False, floatfmt=".4g"), err=True)
    means = runs.drop(columns="seed").groupby("method", sort=False).mean()
    click.echo(means.to_markdown(floatfmt=".3g"))
    if picture:
        plot(runs, picture)


if __name__ == "__main__":
    main()
