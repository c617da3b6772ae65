"""Unlearning and measuring on the models and rows of one run folder."""

import shutil
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import pandas as pd
from safetensors.torch import load_file, save_file

import llm_unlearn
import llm_unlearn.commands.run  # so that no timing includes the imports
from llm_unlearn.commands.job import Job
from llm_unlearn.data.rows import rows_digest
from llm_unlearn.recipe.reading import load_recipe

FOLDER = click.argument("folder", type=click.Path(exists=True, resolve_path=True, path_type=Path))
SHRINK_EPOCHS = 3  # which cost about as much as `erase`


class Bench:
    """The run's original adapter, and `every` so many of its forget, retain and holdout rows."""

    def __init__(self, folder, every=1):
        self.recipe, self.original = folder / "recipe.yaml", folder / "original"
        self.references, self.results = sorted(folder.glob("retrained/seed*")), folder / "removal"
        self.settings = {"curvature.dir": folder / "store"}
        self.settings |= {"audit.real_authors": None, "audit.world_facts": None}
        job = Job(load_recipe(self.recipe), folder)
        self.forget, self.retain = job.request.forget[::every], job.request.retain[::every]
        self.holdout = job.holdout(job.recipe.audit.holdout)[::every]
        self.results.mkdir(exist_ok=True)

    def call(self, function, *arguments, overrides=None, **options):
        overrides = self.settings | (overrides or {})
        return function(None, *arguments, recipe=self.recipe, overrides=overrides, **options)

    def nll(self, adapter, rows):
        return self.call(llm_unlearn.measure, records(rows), adapter=adapter)["nll"]

    def original_nll(self, rows):
        if not (kept := self.results / f"original-{rows_digest(rows)[:16]}.csv").exists():
            self.nll(self.original, rows).to_csv(kept)
        return pd.read_csv(kept)["nll"]

    def rise(self, adapter, rows):
        return self.nll(adapter, rows) - self.original_nll(rows)

    def unlearn(self, method, settings, seed, out, retain=None):
        """Returns the seconds of processor time.

        A method with a loss takes its goals from the holdout rows, which `erase` never sees.
        """
        started, retain = time.process_time(), retain or self.retain
        if method == "shrink":
            self.shrink_and_repair(out, retain, seed, **settings)
            return time.process_time() - started
        with TemporaryDirectory() as scratch:
            if method == "gentle" or settings.get("until_forgotten"):
                settings = settings | {"holdout": Path(scratch) / "holdout.json"}
                pd.DataFrame(records(self.holdout)).to_json(settings["holdout"], orient="records")
            overrides = {"seed": seed} | {f"unlearn.{key}": x for key, x in settings.items()}
            options = {"method": method, "strict": False, "overrides": overrides}
            rows = records(self.forget), records(retain)
            outcome = self.call(
                llm_unlearn.unlearn, *rows, adapter=self.original, out=out, **options
            )
        click.echo(f"{method} {settings}: {outcome}", err=True)
        return time.process_time() - started

    def shrink_and_repair(self, out, retain, seed, factor, **settings):
        with TemporaryDirectory() as scratch:
            shrunk = shutil.copytree(self.original, Path(scratch) / "shrunk")
            weights = load_file(file := shrunk / "adapter_model.safetensors")
            save_file({n: w * factor if "lora_B" in n else w for n, w in weights.items()}, file)
            self.train(shrunk, retain, out, seed, epochs=SHRINK_EPOCHS, **settings)

    def train(self, adapter, rows, out, seed=0, **settings):
        overrides = {"model.adapter": adapter, "seed": seed, "finetune": settings}
        return self.call(llm_unlearn.finetune, records(rows), out, overrides=overrides)


def records(rows):
    return [{"question": row.question, "answer": row.answer} for row in rows]
