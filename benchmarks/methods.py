"""Each method at its defaults on a finished quickstart, or GradDiff over several forget weights.

python benchmarks/methods.py RUN_FOLDER [METHOD]... [--weight W]... [--set KEY=VALUE]...
"""

import tempfile
from pathlib import Path

import click
import pandas as pd

import llm_unlearn
from llm_unlearn.unlearning.methods import METHODS


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.argument("methods", nargs=-1, type=click.Choice(list(METHODS)))
@click.option("--weight", "weights", multiple=True, type=float)
@click.option("--set", "overrides", multiple=True)
def main(folder, methods, weights, overrides):
    trials = [
        ("graddiff", [f"unlearn.forget_weight={w}", "unlearn.stability=true"]) for w in weights
    ]
    lines = []
    for method, own in trials or [(method, []) for method in methods or METHODS]:
        with tempfile.TemporaryDirectory() as scratch:
            outcome = llm_unlearn.unlearn(
                adapter=folder / "original",
                out=Path(scratch) / "out",
                method=method,
                strict=False,
                recipe=folder / "recipe.yaml",
                overrides=[f"curvature.dir={folder / 'store'}", *own, *overrides],
            )
        click.echo(f"{method} {own}: {outcome}", err=True)
        lines.append(
            {
                "method": " ".join([method, *own[:1]]),
                "forget shift": outcome.forget_after - outcome.forget_before,
                "retain shift": outcome.retain_after - outcome.retain_before,
                "recall before": outcome.recall_before,
                "recall after": outcome.recall_after,
                "stable weight": outcome.largest_stable_weight,
            }
        )
    click.echo(pd.DataFrame(lines).to_markdown(index=False, floatfmt=".3g"))


if __name__ == "__main__":
    main()
