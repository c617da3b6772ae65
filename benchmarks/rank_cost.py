"""What `rank` costs, beside unlearning and measuring the retain and forget rows before and after.

    python benchmarks/rank_cost.py RUN_FOLDER --method npo

All three are the Python functions with default scores, timed in one process on the run's original
model. Run it on a quiet machine.
"""

import shutil
import tempfile
import time
from pathlib import Path

import click

import llm_unlearn
import llm_unlearn.commands.run  # so that no timing includes the imports
from llm_unlearn.recipe.reading import load_recipe


def timed(function, *arguments, **options):
    started = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - started


@click.command()
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.option("--method", default="npo")
def main(folder, method):
    recipe, original = folder / "recipe.yaml", folder / "original"
    data = load_recipe(recipe).data
    common = {"recipe": recipe, "overrides": ["rank.scores=[forecast,loss]"]}
    request = {"adapter": original, "method": method, **common}
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        cold = timed(llm_unlearn.rank, out=scratch / "ranking.csv", **request)
        (finished,) = (scratch / "store").glob("forecast-*")
        shutil.rmtree(finished)
        stored = timed(llm_unlearn.rank, out=scratch / "ranking.csv", **request)
        unlearn = timed(llm_unlearn.unlearn, out=scratch / "unlearned", strict=False, **request)
        before, after = (
            sum(
                timed(llm_unlearn.measure, None, rows, adapter=adapter, **common)
                for rows in (data.forget, data.retain)
            )
            for adapter in (original, scratch / "unlearned")
        )
    real = before + unlearn + after
    print(
        f"measure {before:.0f} s + unlearn {unlearn:.0f} s + measure {after:.0f} s = {real:.0f} s"
    )
    for label, seconds in (("empty store", cold), ("stored curvature", stored)):
        print(f"rank, {label}: {seconds:.0f} s = {seconds / real:.2f} of that")


if __name__ == "__main__":
    main()
