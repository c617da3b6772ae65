"""Do the forget rows named in `blame` cause the damage?

    python benchmarks/blame.py RUN_FOLDER --method npo --rows 4 --controls 4

For each of the retain rows most at risk, unlearn without the forget rows named for it, and
without as many random ones. All runs take the same batches, less the rows left out.
"""

from dataclasses import replace
from pathlib import Path

import click
import numpy as np
import pandas as pd

from llm_unlearn.commands.job import Job
from llm_unlearn.commands.methods import runner_for
from llm_unlearn.data.tables import read_table
from llm_unlearn.model.forward import row_nll
from llm_unlearn.recipe.reading import load_recipe
from llm_unlearn.scores.forecast import rehearse
from llm_unlearn.unlearning.methods import configure


@click.command()
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.option("--method", default="npo", type=click.Choice(["graddiff", "npo", "simnpo"]))
@click.option("--rows", default=4, help="How many of the rows most at risk to check.")
@click.option("--controls", default=4, help="How many runs leave out random rows.")
def main(folder, method, rows, controls):
    job = Job(load_recipe(folder / "recipe.yaml"), folder)
    runner = runner_for(job, job.trained(folder / "original"))
    forget_at, retain_at = (
        {row.id: at for at, row in enumerate(split)} for split in job.request.splits.values()
    )
    top = read_table(folder / "ranking.csv").query("method == @method and split == 'retain'")[:rows]
    watched = [runner.retain[retain_at[name]] for name in top["id"]]
    named = [frozenset(forget_at[name] for name in cell.split("; ")) for cell in top["blame"]]

    _, seed = job.recipe.trials[0]
    model, adapter = runner.load()
    before = row_nll(model, watched)
    config = configure(method, job.recipe.unlearn)
    with runner.inputs(config, seed, "unlearn") as inputs:
        (whole,) = config.phases(inputs)

    def shifts_without(left_out):
        term = whole.term("forget")
        batches = [[row for row in batch if row not in left_out] for batch in term.batches]
        phase = replace(whole, terms=[replace(term, batches=batches), whole.term("retain")])
        moved = rehearse(model, adapter, [phase], f"without {sorted(left_out)}")
        with adapter.displaced(moved):
            return (row_nll(model, watched) - before).numpy()

    generator = np.random.default_rng(0)
    drawn = [
        generator.choice(len(forget_at), len(named[0]), replace=False) for _ in range(controls)
    ]
    random = np.stack([shifts_without(set(choice.tolist())) for choice in drawn])
    without = {left_out: shifts_without(left_out) for left_out in set(named)}
    measured = read_table(folder / "shifts.csv").query(
        "method == @method and seed == @seed and split == 'retain'"
    )
    table = pd.DataFrame(
        {
            "id": top["id"].tolist(),
            "blame": top["blame"].tolist(),
            "all_rows": measured.set_index("id")["shift"][top["id"]].tolist(),
            "without_named": [without[left_out][at] for at, left_out in enumerate(named)],
            "without_random": random.mean(axis=0),
            "best_random": random.min(axis=0),
        }
    )
    print(table.to_string(index=False, float_format="%.3f"))
    print(table.mean(numeric_only=True).to_string(float_format="%.3f"))


if __name__ == "__main__":
    main()
