"""How near the goals of `erase` are to the NLL that a model gives to rows that it never saw.

\b
    python benchmarks/goals.py RECIPE ADAPTER NAIVE_ADAPTER [KEY=VALUE]...

The goals are those of unlearning the recipe's forget rows from ADAPTER. NAIVE_ADAPTER was trained
in the same way without these rows. For holdout rows, that is ADAPTER itself.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import click

from llm_unlearn.commands.job import Job
from llm_unlearn.commands.methods import checked_configs, runner_for
from llm_unlearn.model.forward import row_nll
from llm_unlearn.recipe.reading import load_recipe

NEAR = 0.2


@click.command(help=__doc__)
@click.argument("recipe")
@click.argument("adapter")
@click.argument("naive_adapter")
@click.argument("overrides", nargs=-1)
@click.option("--prompts", is_flag=True, help="Score what users typed, though it is not known.")
def main(recipe, adapter, naive_adapter, overrides, prompts):
    with TemporaryDirectory() as scratch:
        job = Job(load_recipe(recipe, [f"model.adapter={adapter}", *overrides]), Path(scratch))
        (config,), asked = checked_configs(job, ["erase"]), slice(len(job.request.forget))
        runner = runner_for(job, job.loader)
        if prompts:
            runner._knows_prompts = True
        with runner.inputs(config, 0, "unlearn") as inputs:
            goals = inputs.goals.nll[asked]
            real = row_nll(job.loader.reference(naive_adapter).frozen(), inputs.forget[asked])
    errors = (goals / real - 1).abs()
    click.echo(f"mean goal {goals.mean():.2f}, mean NLL {real.mean():.2f}")
    click.echo(f"{(errors <= NEAR).sum()} of {len(errors)} rows are within {NEAR:.0%}")
    click.echo(f"median error {errors.median():.0%}, worst {errors.max():.0%}")


if __name__ == "__main__":
    main()
